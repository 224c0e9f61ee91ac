"""Optimize a small model, and have the runtime judge the result."""

from collections import Counter

import graphopt
from graphopt.mnn.scope import scopes
from tests.support.mnn import relative_error


def image(b):
    return b.input(2, 8, 5, 6)


def optimized(b, run, folder, *outputs, tolerance=1e-5, samples=(), expected=None, **options):
    """Returns the report, and how many ops of each type remain, inputs and constants aside."""
    original, result = b.write(folder / "original.mnn", *outputs), folder / "optimized.mnn"
    model = graphopt.load(original)
    report = model.optimize(**options)
    model.save(result)
    assert [finding for finding in graphopt.check(result).findings if finding.severity == "error"] == []
    before, after = graphopt.inspect(original), graphopt.inspect(result)
    assert before.outputs == after.outputs
    assert [(port.name, port.dtype, port.layout) for port in before.inputs] == [
        (p.name, p.dtype, p.layout) for p in after.inputs
    ]
    for sample in (b.sample, *samples):
        wanted = expected or run(original, sample)
        for api in ["module"] if b.subgraphs else ["module", "session"]:
            got = run(result, sample, api)
            for name in wanted:
                assert wanted[name].dtype == got[name].dtype and wanted[name].shape == got[name].shape
                assert (wanted[name] == got[name]).all() or relative_error(wanted[name], got[name]) <= tolerance
    ops = Counter(op.type.name for scope in scopes(model.net) for op in scope.ops)
    return report, {name: count for name, count in ops.items() if name not in ("Input", "Const")}
