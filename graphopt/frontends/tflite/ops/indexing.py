"""Ops that pick elements by position, or write them there."""

import functools
from collections.abc import Sequence

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.ops.fourier import for_each_part
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    along,
    arange,
    as_scalar,
    cut,
    fill,
    flipped,
    gather,
    item,
    length,
    move_axis,
    nonzero,
    permute,
    unsqueeze,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import (
    clamp,
    floats_only,
    select,
    unequal,
)
from graphopt.graph.ops.indexing import gather_nd, is_class, reversed_sequences, scatter_nd, within_int32
from graphopt.graph.ops.slices import slice_axis
from graphopt.inference.base import INT_MAX
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation


def axes_that_may_be_empty(node: Node, x: Tensor, axes: Sequence[int]) -> list[int]:
    """Those among the axes that may have no elements, as after a WHERE that finds nothing."""
    if not node.conversion.may_be_empty:
        return []
    return [x.axis(axis) for axis in axes if not isinstance(x.dims[axis], int)]


def _bound(bounds: Tensor, position: int) -> Tensor:
    if position >= bounds.fixed_dims("bounds")[0]:
        raise Refusal("it has too few bounds")
    return within_int32(item(bounds, position))


@lowers("SLICE")
@for_each_part
def sliced(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    for position in range(x.rank):
        axis, start, size = node.axis(position), _bound(node[1], position), _bound(node[2], position)
        node.conversion.may_be_empty |= not size.is_constant and size.is_data
        if size.number is None:
            stop = select(size < 0, length(x, axis), start + size) if size.elements is None else start + size
        else:
            stop = constant(INT_MAX) if size.number < 0 else start + size
        x = cut(x, axis, start, stop)
        if size.number is not None and size.number > 0 and not start.is_constant:
            x = x.assume(dims=(*x.dims[:axis], size.number, *x.dims[axis + 1 :]))
    return x


@lowers("STRIDED_SLICE")
@for_each_part
def strided(node: Node) -> Value:
    options, (count,) = node.options(t.StridedSliceOptions), node[1].fixed_dims("bounds")
    ellipses, added = (
        [at for at in range(count) if mask >> at & 1] for mask in (options.ellipsis_mask, options.new_axis_mask)
    )
    added = [at for at in added if at not in ellipses]
    (x,) = [node[0]] if added else node.as_held(0)
    skipped = x.rank + len(added) - count  # an ellipsis stands for one axis more than this
    if len(ellipses) > 1 or skipped < -len(ellipses):
        raise Refusal("its bounds do not fit its input")
    places = {at: at + skipped * any(at > each for each in ellipses) for at in range(count) if at not in ellipses}
    x, dropped = unsqueeze(x, [places.pop(at) for at in added]), []
    for at, place in places.items():
        axis = node.axis(place)
        start, stop, stride = (_bound(node[position], at) for position in (1, 2, 3))
        if stride.number == 0:
            raise Refusal("its stride is 0")
        if options.offset:
            stop = start + stop
        if options.begin_mask >> at & 1:
            start = select(stride > 0, 0, -1)
        if options.end_mask >> at & 1:
            stop = (
                constant(INT_MAX) if (stride > 0).number else select(stride > 0, length(x, axis), -1 - length(x, axis))
            )
        if options.shrink_axis_mask >> at & 1:
            x = _one_element(x, axis, start)
            dropped.append(axis)
        else:
            node.conversion.may_be_empty |= start.is_data or stop.is_data
            x = slice_axis(x, axis, start, stop, stride)
    return node.without_axes(x, dropped)


def _one_element(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The axis stays, with a length of 1."""
    size = length(x, axis)
    index = select(index < 0, index + size, index)
    if not (index.is_constant and size.is_constant):
        return gather(x, unsqueeze(index, [0]), axis)
    _check_range(index, x, axis)
    return cut(x, axis, index, index + 1)


def _check_range(indices: Tensor, x: Tensor, axis: int) -> None:
    """LiteRT fails on a negative index too."""
    size = x.dims[axis] if isinstance(x.dims[axis], int) else INT_MAX
    if indices.is_float or (indices.is_constant and ((indices.array < 0) | (indices.array >= size)).any()):
        raise Refusal("an index is out of range")


@lowers("GATHER")
def gathered(node: Node) -> Tensor:
    indices, options = node[1], node.options(t.GatherOptions)
    batch = options.batch_dims + indices.rank * (options.batch_dims < 0)
    (x,) = node.as_held(0) if indices.rank == 1 and not batch else [node[0]]
    axis = x.axis(node.axis(options.axis))
    _check_range(indices, x, axis)
    if not batch:
        return gather(x, indices, axis)
    if not 0 < batch <= min(axis, indices.rank):
        raise Refusal(f"its batch_dims is {options.batch_dims}")
    y = gather_nd(move_axis(x, axis, batch), unsqueeze(indices, [indices.rank]), 1, batch)
    # The axes between the batch and the gathered one have come out after those of the indices.
    rest = indices.rank + axis - batch
    return permute(y, [*range(batch), *range(indices.rank, rest), *range(batch, indices.rank), *range(rest, y.rank)])


@lowers("EMBEDDING_LOOKUP")
def embedding(node: Node) -> Tensor:
    _check_range(node[0], node[1], 0)
    return gather(node[1], node[0], 0)


def _depth(indices: Tensor, rank: int) -> int:
    depth = indices.dims[-1]
    if not isinstance(depth, int) or not 0 < depth <= rank:
        raise Refusal("the last dimension of its indices is not fixed, or does not fit")
    return depth


@lowers("GATHER_ND")
def gathered_nd(node: Node) -> Tensor:
    return gather_nd(node[0], node[1], _depth(node[1], node[0].rank), 0)


@lowers("SCATTER_ND", limits="Floats")
def scattered_nd(node: Node) -> Tensor:
    indices, updates, zeros = node[0], node[1], fill(node[2], constant(0.0))
    floats_only(updates)
    return scatter_nd(zeros, indices, _depth(indices, zeros.rank), updates, BinaryOp(opType=BinaryOpOperation.ADD))


@lowers("DYNAMIC_UPDATE_SLICE")
def updated(node: Node) -> Tensor:
    x, update, is_inside = node[0], node[1], constant(1)
    for axis in range(x.rank):
        if update.dims[axis] != x.dims[axis]:
            size = length(update, axis)
            at = arange(0, length(x, axis)) - clamp(_bound(node[2], axis), 0, length(x, axis) - size)
            is_inside = is_inside * along((at >= 0) * (at < size), axis, x.rank)
            update = gather(update, clamp(at, 0, size - 1), axis)
    return select(is_inside, update, x).assume(dims=x.dims)


@lowers("WHERE", limits="Not of a scalar")
def nonzero_positions(node: Node) -> Tensor:
    if not node[0].rank:
        raise Refusal("its input is a scalar")
    node.conversion.may_be_empty = True
    return nonzero(unequal(node[0], 0))


@lowers("ONE_HOT")
def one_hot(node: Node) -> Tensor:
    indices, depth, on, off = node.operands
    return select(
        is_class(indices, as_scalar(depth), node.options(t.OneHotOptions).axis), as_scalar(on), as_scalar(off)
    )


@lowers("REVERSE_V2", limits="Constant axes")
def reverse(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    return functools.reduce(flipped, map(node.axis, node[1].ints("axes")), x)


@lowers("REVERSE_SEQUENCE")
def reverse_sequence(node: Node) -> Tensor:
    x, options = node[0], node.options(t.ReverseSequenceOptions)
    return reversed_sequences(x, node[1], x.axis(options.seq_dim), x.axis(options.batch_dim))
