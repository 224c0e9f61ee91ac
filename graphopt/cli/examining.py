"""The commands that change nothing: `inspect`, `check`, `diff` and `verify`."""

import sys
import textwrap
from typing import Any

import click

from graphopt.analysis.inspect import InspectReport
from graphopt.api import examining as api
from graphopt.cli import options
from graphopt.cli.display import count, progress_bar, say, say_json, say_table, shape, size
from graphopt.cli.summaries import say_min_runtime, say_verified
from graphopt.runtime.options import Verify

_MAX_LINES = 50


@click.command()
@options.model
@options.as_json
def inspect(model: str, as_json: bool) -> None:
    """Show MODEL's inputs, outputs, ops and weight sizes.

    The weight file is not read, and need not be there. Of an .onnx file, it also says whether `convert` takes it.
    """
    (say_json if as_json else _say_inspection)(api.inspect(model))


@click.command()
@options.model
@options.min_runtime
@options.loading
@options.as_json
def check(as_json: bool, **arguments: Any) -> None:
    """Look for what would crash MNN or mislead it.

    Needs no runtime. Exits 0 if MODEL is sound, 1 if it is not, and 2 if it is no model at all.
    """
    report = api.check(**arguments)
    if as_json:
        say_json(report)
    else:
        _say_some([f"{finding.severity}: {finding.message} [{finding.code}]" for finding in report.findings])
        say_min_runtime(report)
        errors = sum(finding.severity == "error" for finding in report.findings)
        matches = "; the weight file matches its fingerprint" if report.fingerprint == "matches" else ""
        say(f"{report.model} is sound{matches}." if report.ok else f"{report.model} has {count(errors, 'error')}.")
    sys.exit(0 if report.ok else 1)


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@options.html
@options.force
@options.trust
@options.as_json
def diff(as_json: bool, **arguments: Any) -> None:
    """Compare the ops and weights of A and B.

    How each is stored makes no difference. Exits 0 if they are the same, and 1 if not.
    """
    report = api.diff(**arguments)
    if as_json:
        say_json(report)
    elif report.same:
        say(f"{report.a} and {report.b} have the same {count(report.ops_a, 'op')} and the same weights.")
    else:
        marks = {"added": "+", "removed": "-"}
        _say_some([f"{marks.get(item.kind, '~')} {item.message}" for item in report.differences])
        total = count(len(report.differences), "difference")
        say(f"{total} between {report.a} ({count(report.ops_a, 'op')}) and {report.b} ({count(report.ops_b, 'op')}).")
    sys.exit(0 if report.same else 1)


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH, required=False)
@options.comparison
@options.html
@options.force
@options.trust
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Run A and B on MNN, and compare their outputs.

    A is the reference, and runs here in float32. B runs where --python, --precision and --backend say; without B, A is
    compared with itself there. Without --inputs, the inputs are seeded. Exits 0 within the tolerance, 1 outside it, and
    2 if the two could not be compared as asked.
    """
    settings = Verify(**options.take_comparison(arguments))
    with progress_bar() as progress:
        report = api.verify(settings=settings, progress=progress, **arguments)
    (say_json if as_json else say_verified)(report)
    sys.exit(0 if report.ok else 1)


def _say_some(lines: list[str]) -> None:
    for line in lines[:_MAX_LINES]:
        say(line)
    if len(lines) > _MAX_LINES:
        say(f"... and {len(lines) - _MAX_LINES:,} more; --json lists them all.")


def _say_inspection(report: InspectReport) -> None:
    version = f", in the format of MNN {report.mnn_version}" if report.mnn_version else ""
    if onnx := report.onnx:
        version = f", ONNX opset {onnx.opset}" + (f", from {onnx.producer}" if onnx.producer else "")
    say(f"{report.model}: {size(report.model_bytes or 0)}{version}")
    if report.weights:
        state = "missing" if report.weight_bytes is None else size(report.weight_bytes)
        say(f"{report.weights}: {state}, {'with a' if report.fingerprinted else 'no'} fingerprint")
    if onnx and not onnx.converts:
        say(f"It cannot be converted. {onnx.advice}".strip())
        _section("Refused", [(reason,) for reason in onnx.refusals], "<")
    elif onnx:
        say(f"It converts, for MNN {report.min_runtime} or later.")
    else:
        say_min_runtime(report)
    _section("Metadata", [(key, textwrap.shorten(text, 100)) for key, text in report.metadata.items()], "<<")
    _section("Inputs", [(port.name, shape(port.shape), port.dtype, port.layout) for port in report.inputs], "<<<<")
    _section("Outputs", [(name,) for name in report.outputs], "<")
    subgraphs = f", with those of {count(len(report.subgraphs), 'subgraph')}" if report.subgraphs else ""
    _section(f"Ops: {report.ops:,}{subgraphs}", [(name, f"{n:,}") for name, n in report.op_counts.items()], "<>")
    encodings = [(e.encoding, f"{e.records:,}", size(e.inline_bytes), size(e.external_bytes)) for e in report.encodings]
    title = f"Weights: {size(report.inline_bytes)} inline, {size(report.external_bytes)} external"
    _section(title, [("encoding", "records", "inline", "external"), *encodings], "<>>>")
    largest = [
        (size(t.bytes), t.encoding, "external" if t.external else "inline", t.type, shape(t.shape), t.op)
        for t in report.largest
    ]
    _section("Largest tensors", largest, "><<<<<")
    _section("Fields from a newer MNN", [(field,) for field in report.unknown_fields], "<")


def _section(title: str, rows: list[Any], align: str) -> None:
    if rows:
        say()
        say(title)
        say_table(rows, align)
