"""If."""

from collections.abc import Sequence

from graphopt.graph.inference.base import UNKNOWN, Call, Fact, infers, need
from graphopt.graph.sizes import fresh
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import IfParam, Input, OpType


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
    branch, context = Scope(need(call.context.branches.get(name))), call.context
    known = branch_inputs(main, call.inputs, branch)
    for op in branch.ops:
        if op.type != OpType.Input:
            inputs = [known.get(tensor, UNKNOWN) for tensor in op.inputs]
            known.update(zip(op.outputs, Call(op, inputs, context).facts(), strict=True))
    return {branch.tensor_names[tensor]: known.get(tensor, UNKNOWN) for tensor in branch.outputs()}
