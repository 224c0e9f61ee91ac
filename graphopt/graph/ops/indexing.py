"""Gathers and scatters that are exact on tensors of any size. No index may be negative."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    along,
    arange,
    expand,
    gather,
    gather_elements,
    length,
    move_axis,
    positions,
    reshape,
    shape_of,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.compute import EXACT_IN_FLOAT, equal, exact_product, select
from graphopt.graph.ops.scatter import scatter_runs
from graphopt.graph.ops.shapes import product_of
from graphopt.inference.base import INT_MAX, INT_MIN
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def within_int32(value: Tensor) -> Tensor:
    """No axis is longer than an int32 can count, so a sentinel beyond that means the same as the last one within."""
    return value if value.number is None else constant(min(max(value.number, INT_MIN + 1), INT_MAX))


def elements_at(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if axis or _may_be_huge(x):  # along a later axis, MNN's op would need `x` transposed
        return by_offsets(x, _all_coordinates(indices, axis))
    return gather_elements(x, indices, axis)


def _may_be_huge(x: Tensor) -> bool:
    """MNN turns coordinates into offsets in float32, and so misses elements beyond 2^24."""
    return x.size is None or x.size > EXACT_IN_FLOAT


def _offsets(x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Among the parts of `x` that so many coordinates pick, with exact arithmetic."""
    offsets = coordinates[0]
    for axis, coordinate in enumerate(coordinates[1:], 1):
        offsets = exact_product(offsets, length(x, axis)) + coordinate
    return offsets


def by_offsets(x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """x[coordinates]"""
    return gather(reshape(x, vector(-1, shape_of(x, len(coordinates)))), _offsets(x, coordinates), 0)


def _all_coordinates(indices: Tensor, axis: int) -> list[Tensor]:
    """The indices along their axis, and along each other one the place of the index."""
    return [indices if each == axis else positions(indices, each) for each in range(indices.rank)]


def offsets_of_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in `x` each index of a scatter along `axis` points."""
    return _offsets(x, _all_coordinates(indices, axis))


def offsets_of_runs(x: Tensor, indices: Tensor, depth: int) -> Tensor:
    """Where in `x` each element of the parts lies that rows of `depth` coordinates pick."""
    run = product_of(x, depth, None)
    return unsqueeze(exact_product(_offsets(x, _columns(indices, depth)), run), [-1]) + arange(0, run)


def _columns(indices: Tensor, depth: int) -> list[Tensor]:
    return [gather(indices, constant(column), -1) for column in range(depth)]


def gather_nd(x: Tensor, indices: Tensor, depth: int, batch: int) -> Tensor:
    """Each row of `indices` has `depth` coordinates. The first `batch` axes of both tensors go together."""
    # MNN's own `batch_dims` reads every item from the first, and for no indices its op gives the wrong shape.
    if batch or _may_be_huge(x) or indices.size is None:
        columns = _columns(indices, depth)
        return by_offsets(x, [*(positions(columns[0], axis) for axis in range(batch)), *columns])
    return emit(OpType.GatherND, [x, indices])


def scatter_nd(x: Tensor, indices: Tensor, depth: int, updates: Tensor, main: t.BinaryOp | None) -> Tensor:
    """`main` is the op that combines an update with the old value."""
    if _may_be_huge(x):
        run = product_of(x, depth, None)
        offsets = exact_product(_offsets(x, _columns(indices, depth)), run)
        return scatter_runs(x, offsets, reshape(updates, vector(-1, run)), main)
    if indices.rank - 1 != depth:  # MNN takes the updates to have as many leading axes as a row has coordinates
        leading = [-1] + [1] * (depth - 1)
        indices, updates = reshape(indices, [*leading, depth]), reshape(updates, vector(*leading, shape_of(x, depth)))
    return emit(OpType.ScatterNd, [indices, updates, shape_of(x), x], main)


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, main: t.BinaryOp) -> Tensor:
    if _may_be_huge(x):
        return scatter_runs(x, offsets_of_elements(x, indices, axis), reshape(updates, [-1, 1]), main)
    # GPUs crash if the op is given an axis, so bring that one first.
    operands = [move_axis(operand, axis, 0) for operand in (x, indices, updates)]
    return move_axis(emit(OpType.ScatterElements, operands, main), 0, axis)


def is_class(indices: Tensor, depth: Tensor, axis: int) -> Tensor:
    """The one-hot mask of the indices, along a new axis."""
    indices = unsqueeze(indices, [axis])
    return equal(indices, along(arange(0, depth), indices.axis(axis), indices.rank))


def reversed_sequences(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    """Each item along the axis `batch`, with as many of its first steps reversed as `lengths` says."""
    at, lengths = positions(x, time), along(lengths, batch, x.rank)
    indices = expand(select(at < lengths, lengths - 1 - at, at), shape_of(x))
    return elements_at(x, indices, time).assume(dims=x.shape)
