"""Collapse the arithmetic that exporters spend on shapes, while dynamic dimensions stay dynamic."""

from collections.abc import Hashable, Sequence

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import integers
from graphopt.inference.base import Call, CannotTell
from graphopt.inference.reshape import keeps_element_order
from graphopt.inference.select import Span, strided_spans
from graphopt.inference.sizes import Size, is_positive
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType, Reshape, StridedSliceParam
from graphopt.passes.rules import rule, sweep


@sweep
def share_shapes(graph: Graph, ops: list[Op]) -> int:
    """Compute each shape once, however differently its copies are computed."""
    first: dict[Hashable, Tensor] = {}
    changes = 0
    for op in ops:
        y = graph.output(op) if op in graph and len(op.outputs) == 1 else None
        if y and (sizes := y.elements) and not y.is_constant and y.layout is not None and y.definition:
            key = y.shape, y.layout, tuple(sizes)
            earlier = first.setdefault(key, y)
            if earlier is y or earlier.producer is None:
                first[key] = y
            elif not y.is_exposed:
                changes += graph.bypass(op, [earlier])
    return changes


def constant_target(source: Sequence[Size] | None, dims: Sequence[Size]) -> list[int] | None:
    """`dims` as a Reshape's constant: 0 copies the length of the same axis, or one -1 takes what is left."""
    if not all(map(is_positive, dims)):
        return None
    target = [size if isinstance(size, int) else -1 for size in dims]
    if -1 in target:
        copies = [
            axis for axis, size in enumerate(source or ()) if target[axis : axis + 1] == [-1] and size == dims[axis]
        ]
        target = [0 if axis in copies else size for axis, size in enumerate(target)]
    # Should a copied length be 0, nothing would be left to tell the -1 by.
    return target if -1 not in target or (target.count(-1) == 1 and 0 not in target) else None


def make_reshape(graph: Graph, op: Op, x: Tensor, target: list[int]) -> None:
    # An empty `dims` would be dropped when the runtime repacks a subgraph, so a scalar's goes in as an input.
    inputs = [x] if target else [x, integers([])]
    graph.rewrite(op, OpType.Reshape, inputs, Reshape(dims=target or None, dimType=Layout.NCHW))


@rule(OpType.Reshape)
def fix_reshape_targets(graph: Graph, op: Op) -> bool:
    """Give a Reshape a constant target, in place of a computed one."""
    if len(op.inputs) != 2:
        return False
    (x, shape), y = graph.inputs(op), graph.output(op)
    if not y.shape or not keeps_element_order(op, x.layout):
        return False
    is_given = shape.is_constant and shape.layout == Layout.NCHW
    target = shape.ints("shape") if is_given else constant_target(x.shape, y.shape)
    if target:
        make_reshape(graph, op, x, target)
    return bool(target)


def spans_of(op: Op, inputs: list[Tensor]) -> list[Span] | None:
    """What a StridedSlice reads along each axis, if that is known."""
    if not isinstance(op.main, StridedSliceParam) or (op.main.fromType == 0 and len(inputs) == 5):  # which assigns
        return None
    try:
        return strided_spans(Call(op, [x.fact for x in inputs], inputs[0].graph.facts.context))
    except (CannotTell, IndexError, ValueError):
        return None


@rule(OpType.StridedSlice)
def fix_slice_bounds(graph: Graph, op: Op) -> bool:
    """Give a slice constant bounds, where the computed ones only say "to the end"."""
    inputs = graph.inputs(op)
    if all(bound.is_constant for bound in inputs[1:]) or (spans := spans_of(op, inputs)) is None:
        return False
    rows, to_the_end = [], 0
    for axis, (span, size) in enumerate(zip(spans, inputs[0].dims, strict=True)):
        row = span.start or 0, 0 if span.reaches_the_end(size) else span.stop, span.step
        if span.drops_axis or not all(isinstance(number, int) and number >= 0 for number in row):
            return False
        rows.append(row)
        to_the_end |= span.reaches_the_end(size) << axis
    bounds = [integers(column) for column in zip(*rows, strict=True)]
    graph.rewrite(op, OpType.StridedSlice, [inputs[0], *bounds], StridedSliceParam(endMask=to_the_end))
    return True
