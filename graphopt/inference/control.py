"""If and While."""

from collections.abc import Sequence

from graphopt.inference.base import UNKNOWN, Call, Fact, infers, need
from graphopt.inference.sizes import Size, fresh
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import IfParam, Input, OpType, WhileParam


def branch_inputs(main: IfParam, passed: Sequence[Fact], branch: Scope) -> dict[int, Fact]:
    """What a branch knows of its inputs. What it declares of them is not true, except for their layout."""
    aliases = zip(main.aliases_inputs or (), passed, strict=False)
    by_name = {name: fact for alias, fact in aliases for name in alias.data or ()}
    facts = {}
    for op in branch.input_ops():
        fact = by_name.get(branch.tensor_names[op.outputs[0]])
        if fact and isinstance(op.main, Input) and fact.layout == op.main.dformat:
            facts[op.outputs[0]] = fact._replace(value=None)
    return facts


def either(a: Fact, b: Fact) -> Fact:
    """What holds of a tensor that is one or the other."""
    dims = None
    if a.dims is not None and b.dims is not None and a.rank == b.rank:
        dims = tuple(first if first == second else fresh() for first, second in zip(a.dims, b.dims, strict=True))
    return Fact(dims, a.dtype if a.dtype == b.dtype else None, a.layout if a.layout == b.layout else None)


@infers(OpType.If, pure=False)
def _conditional(call: Call) -> list[Fact]:
    main = call.main(IfParam)
    first, second = (_results(call, main, name) for name in (main.then_graph, main.else_graph))
    names = [need(alias.data) for alias in need(main.aliases_outputs)]
    facts = [either(first.get(then, UNKNOWN), second.get(otherwise, UNKNOWN)) for then, otherwise in names]
    return [fact if fact.layout == Layout.NCHW else UNKNOWN for fact in facts]


def _results(call: Call, main: IfParam, name: str | None) -> dict[str, Fact]:
    branch = Scope(need(call.context.branches.get(name)))
    outputs = _outputs(call, branch, branch_inputs(main, call.inputs, branch))
    return {branch.tensor_names[tensor]: fact for tensor, fact in zip(branch.outputs(), outputs, strict=True)}


def _outputs(call: Call, scope: Scope, inputs: dict[int, Fact]) -> list[Fact]:
    known = dict(inputs)
    for op in scope.ops:
        if op.type != OpType.Input:
            operands = [known.get(tensor, UNKNOWN) for tensor in op.inputs]
            known.update(zip(op.outputs, Call(op, operands, call.context).facts(), strict=True))
    return [known.get(tensor, UNKNOWN) for tensor in scope.outputs()]


def body_facts(call: Call) -> tuple[dict[int, Fact], list[Fact]]:
    """Of a While in ONNX's variant: what holds of its body's inputs in every iteration, and so of its outputs."""
    main = call.main(WhileParam)
    table = need(None if main.cond_graph else call.context.branches.get(main.body_graph))
    carried = [fact._replace(value=None) if fact.layout == Layout.NCHW else UNKNOWN for fact in call.inputs[2:]]
    varying: set[Size] = set()
    while True:  # each iteration forgets something, so this ends
        inputs = dict(zip(table.inputs or (), [Fact((), "int32", Layout.NCHW), UNKNOWN, *carried], strict=True))
        outputs = _outputs(call, Scope(table), inputs)
        looser = [_in_every_iteration(old, outputs[at], varying) for at, old in enumerate(carried, 1)]
        if all(map(Fact.has_type_of, looser, carried)):
            return inputs, outputs
        carried = looser


def _in_every_iteration(old: Fact, new: Fact, varying: set[Size]) -> Fact:
    fact = either(old, new)
    if fact.dims is None or old.dims is None:
        return fact
    dims = tuple(before if before in varying else size for before, size in zip(old.dims, fact.dims, strict=True))
    varying.update(size for before, size in zip(old.dims, dims, strict=True) if size != before)
    return fact._replace(dims=dims)


@infers(OpType.While, pure=False)
def _loop(call: Call) -> list[Fact]:
    inputs, outputs = body_facts(call)
    carried, iterations = list(inputs.values())[2:], fresh()
    stacked = [
        Fact(None if fact.dims is None else (iterations, *fact.dims), fact.dtype, fact.layout)
        for fact in outputs[1 + len(carried) :]
    ]
    return [fact if fact.layout == Layout.NCHW else UNKNOWN for fact in (*carried, *stacked)]
