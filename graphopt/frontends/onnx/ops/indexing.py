"""Ops that pick elements by position, or write them there."""

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Lowered, Node, Value, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    gather,
    item,
    length,
    nonzero,
    permute,
    positions,
    reshape,
    shape_of,
    squeeze,
    vector,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import floats_only, select, to_int, unequal
from graphopt.graph.ops.indexing import (
    elements_at,
    gather_nd,
    is_class,
    offsets_of_elements,
    offsets_of_runs,
    reversed_sequences,
    scatter_elements,
    scatter_nd,
    within_int32,
)
from graphopt.graph.ops.scatter_extremes import scatter_extremes
from graphopt.graph.ops.slices import is_natural, slice_axis
from graphopt.inference.base import INT_MAX
from graphopt.mnn import tables as t

_REDUCTIONS = {"add": "ADD", "mul": "MUL"}
_EXTREMES = ("max", "min")
_SCATTER_LIMITS = "`add` and `mul` only of floats; `max` and `min` of fewer than 2^23 updates; no `mean`"


def _from_start(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """ONNX counts a negative index from the end, and MNN does not."""
    size = x.shape[x.axis(axis)] if x.shape else None
    if indices.is_constant and isinstance(size, int) and ((indices.array < -size) | (indices.array >= size)).any():
        raise Refusal(f"an index is out of range for a dimension of {size}")
    return indices if is_natural(indices) else indices % length(x, axis)


@lowers("Slice", limits="Constant `axes`, unless the input is a vector")
def sliced(node: Node) -> Lowered:
    x, steps = node[0], node.optional(4)
    axes = [0] if x.rank == 1 and node.opset >= 10 else node.ints("axes", 3)
    starts, stops = node.given("starts", 1) or node[1], node.given("ends", 2) or node[2]
    if axes is None and not steps and starts.size is None and (most := node.value(1).max_length):
        # An axis for which there turns out to be no bound stays whole.
        axes, starts, stops = (
            list(range(min(most, x.rank))),
            vector(starts, *[0] * most),
            vector(stops, *[INT_MAX] * most),
        )
    for position, axis in enumerate(range(starts.fixed_dims("starts")[0]) if axes is None else axes):
        start, stop = (within_int32(item(bounds, position)) for bounds in (starts, stops))
        x = slice_axis(x, x.axis(axis), start, stop, within_int32(item(steps, position)) if steps else constant(1))
    is_window = x.rank == 1 and x.size is None and not steps and starts.size == stops.size == 1
    return [Value(x, max_length=_distance(starts, stops) if is_window else None)]


def _distance(start: Tensor, stop: Tensor) -> int | None:
    """How far apart they are, if both are the same tensor plus a number, as in `offsets[i : i + 1]`."""

    def terms(x: Tensor) -> tuple[Tensor, int]:
        main = None if x.producer is None else x.producer.main
        if isinstance(main, t.BinaryOp) and main.opType == t.BinaryOpOperation.ADD:
            base, added = x.operands
            if added.number is not None:
                return base, added.number
        return x, 0

    (first, before), (second, after) = terms(start), terms(stop)
    return after - before if first is second and after > before else None


@lowers("Gather")
def gathered(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", 0)
    return gather(x, _from_start(node[1], x, axis), axis)


@lowers("GatherElements")
def gathered_elements(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", 0)
    return elements_at(x, _from_start(node[1], x, axis), x.axis(axis))


def _coordinates(indices: Tensor, x: Tensor, first_axis: int = 0) -> tuple[Tensor, int]:
    """Rows of coordinates with none negative, and the length of a row."""
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise Refusal("the last dimension of its indices is not fixed")
    if not depth:
        raise Refusal("its indices are empty tuples")
    return indices if is_natural(indices) else indices % shape_of(x, first_axis, first_axis + depth), depth


@lowers("GatherND")
def gathered_nd(node: Node) -> Tensor:
    x, batch = node[0], node.attribute("batch_dims", 0)
    return gather_nd(x, *_coordinates(node[1], x, batch), batch)


def _reduction(node: Node) -> t.BinaryOp | None:
    name = node.choice("reduction", "none", *_REDUCTIONS, *_EXTREMES)
    if name not in _REDUCTIONS:
        return None
    floats_only(node[0])
    return t.BinaryOp(opType=t.BinaryOpOperation[_REDUCTIONS[name]])


@lowers("ScatterND", limits=_SCATTER_LIMITS)
def scattered_nd(node: Node) -> Tensor:
    x, updates, main = node[0], node[2], _reduction(node)
    if updates.size == 0:
        return x
    if (name := node.attribute("reduction")) in _EXTREMES:
        return scatter_extremes(x, offsets_of_runs(x, *_coordinates(node[1], x)), updates, largest=name == "max")
    return scatter_nd(x, *_coordinates(node[1], x), updates, main)


@lowers("Scatter", "ScatterElements", limits=_SCATTER_LIMITS)
def scattered_elements(node: Node) -> Tensor:
    x, main = node[0], _reduction(node) or t.BinaryOp(opType=t.BinaryOpOperation(-1))
    axis = x.axis(node.attribute("axis", 0))
    if node[2].size == 0:
        return x
    if (name := node.attribute("reduction")) in _EXTREMES:
        offsets = offsets_of_elements(x, _from_start(node[1], x, axis), axis)
        return scatter_extremes(x, offsets, node[2], largest=name == "max")
    return scatter_elements(x, _from_start(node[1], x, axis), node[2], axis, main)


@lowers("NonZero", limits="Not of a scalar")
def nonzero_positions(node: Node) -> Tensor:
    if not node[0].rank:
        raise Refusal("its input is a scalar")
    return permute(nonzero(unequal(node[0], 0)), [1, 0])


@lowers("Compress")
def compress(node: Node) -> Tensor:
    axis, kept = node.attribute("axis"), squeeze(nonzero(node[1]), [1])
    return gather(reshape(node[0], [-1]), kept, 0) if axis is None else gather(node[0], kept, axis)


@lowers("Trilu")
def triangle(node: Node) -> Tensor:
    x, k = node[0], node.optional(1)
    diagonals, offset = positions(x, -1) - positions(x, -2), reshape(k, []) if k else constant(0)
    return select(diagonals >= offset if node.attribute("upper", 1) else diagonals <= offset, x, 0)


@lowers("OneHot")
def one_hot(node: Node) -> Tensor:
    indices, depth, values = to_int(node[0]), to_int(reshape(node[1], [])), node[2]
    indices = indices + (indices < 0) * depth
    return select(is_class(indices, depth, node.attribute("axis", -1)), item(values, 1), item(values, 0))


@lowers("ReverseSequence")
def reverse_sequence(node: Node) -> Tensor:
    return reversed_sequences(node[0], node[1], node.attribute("time_axis", 0), node.attribute("batch_axis", 1))
