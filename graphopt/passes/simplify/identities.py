"""Remove ops that change nothing."""

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.reshape import PERMUTES, RESHAPES, keeps_element_order, permutation
from graphopt.mnn.tables import BinaryOp, CastParam, DataType, Op, OpType
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.passes.rules import rule
from graphopt.passes.simplify.shapes import spans_of

# If these keep the shape, the type and the layout, they keep the values.
_ONLY_RESIZE = {OpType.BroadcastTo, OpType.Tile, OpType.SliceTf, OpType.Slice, OpType.ConvertTensor}
_OTHERS = {
    OpType.Identity,
    OpType.Dropout,
    OpType.Concat,
    OpType.Cast,
    OpType.BinaryOp,
    OpType.StridedSlice,
    OpType.Padding,
}
_NEUTRAL = {Binary.ADD: (0, (0, 1)), Binary.MUL: (1, (0, 1)), Binary.SUB: (0, (1,)), Binary.REALDIV: (1, (1,))}


@rule(*_ONLY_RESIZE, *_OTHERS, *RESHAPES, *PERMUTES)
def remove_identities(graph: Graph, op: Op) -> bool:
    """Remove Identity, Dropout, `x * 1`, `x + 0`, and any cast, slice or reshape that leaves its input as it is."""
    inputs = graph.inputs(op)
    if op.type == OpType.Identity and len(inputs) == len(op.outputs):
        return graph.bypass(op, inputs)
    if not inputs or len(op.outputs) != 1:
        return False
    if op.type == OpType.Concat and len(inputs) > 1:
        return _drop_empty_inputs(graph, op)
    x = _unchanged_input(op, inputs, graph.output(op))
    return x is not None and graph.bypass(op, [x])


def _unchanged_input(op: Op, inputs: list[Tensor], y: Tensor) -> Tensor | None:
    x = inputs[0]
    if op.type in (OpType.Dropout, OpType.Concat):
        return x
    if isinstance(op.main, BinaryOp):
        neutral, sides = _NEUTRAL.get(op.main.opType, (0, ()))
        if op.main.activationType or len(inputs) != 2:
            return None
        found = [side for side in sides if (value := inputs[side].constant) is not None and (value == neutral).all()]
        if not found:
            return None
        x = inputs[1 - found[0]]
        if found == [1] and inputs[1].shape == ():
            return x
    keeps_layout = x.layout is not None and x.layout == y.layout
    if op.type == OpType.ConvertTensor:
        return x if keeps_layout else None
    if isinstance(op.main, CastParam):
        return x if x.dtype and x.dtype == y.dtype and op.main.dstT != DataType.DT_BOOL else None
    if x.shape is None or x.shape != y.shape:
        return None
    return x if (keeps_layout if op.type == OpType.BinaryOp else _keeps_values(op, inputs)) else None


def _keeps_values(op: Op, inputs: list[Tensor]) -> bool:
    if op.type in PERMUTES:
        return permutation(op, [x.fact for x in inputs]) == list(range(inputs[0].rank))
    if op.type == OpType.Padding:
        return inputs[1].is_constant and not inputs[1].array.any()
    if op.type == OpType.StridedSlice:
        spans = spans_of(op, inputs)
        return spans is not None and all(span.step == 1 for span in spans)
    return op.type in _ONLY_RESIZE or keeps_element_order(op, inputs[0].layout)


def _drop_empty_inputs(graph: Graph, op: Op) -> bool:
    inputs = graph.inputs(op)
    kept = [x for x in inputs if x.shape != (0,)]
    if not 0 < len(kept) < len(inputs) or kept[0].layout != inputs[0].layout:
        return False
    graph.set_inputs(op, kept)
    return True
