"""Ops that measure tensors, make them, or rearrange them whole."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.ops.fourier import Complex, for_each_part
from graphopt.frontends.tflite.tables import TensorType
from graphopt.frontends.tflite.value import Value, channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arithmetic import progression
from graphopt.graph.ops.arrange import (
    as_scalar,
    concat,
    expand,
    fill,
    gather,
    item,
    length,
    literal,
    reshape,
    shape_of,
    split,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant, emit, integers
from graphopt.graph.ops.compute import (
    equal,
    reduce,
    select,
)
from graphopt.graph.ops.slices import split_at_run_time
from graphopt.mnn.tables import OpType


def _shape(value: Value) -> Tensor:
    held = shape_of(value.held)
    return held if value.order is None else gather(held, integers(np.argsort(value.order).tolist()), 0)


@lowers("SHAPE")
def shape(node: Node) -> Tensor:
    value = node.value(0)
    return _shape(value.real if isinstance(value, Complex) else value)


@lowers("RANK")
def rank(node: Node) -> Tensor:
    return constant(node.value(0).held.rank)


@lowers("RESHAPE")
@for_each_part
def reshaped(node: Node) -> Tensor:
    # Old files have the shape among the options, where [0] stands for a scalar.
    if node.has(1) and node[1].rank == 1 and node.info(1).type == TensorType.INT32:
        wanted = node[1]
    else:
        dims = node.options(t.ReshapeOptions).new_shape or []
        wanted = integers([] if dims == [0] else dims)
    if 0 in (wanted.elements or ()):
        raise Refusal("one of its tensors is always empty")
    return reshape(node[0], literal(wanted))


@lowers("SQUEEZE", limits="Without axes, a fixed shape")
@for_each_part
def squeezed(node: Node) -> Value:
    (x,) = node.as_held(0)
    axes = sorted({x.axis(node.axis(axis)) for axis in node.options(t.SqueezeOptions).squeeze_dims or ()})
    return node.without_axes(x, axes or [axis for axis, size in enumerate(x.fixed_dims("input")) if size == 1])


@lowers("EXPAND_DIMS", limits="Constant axis")
@for_each_part
def expanded(node: Node) -> Value:
    value, (axis,) = node.value(0), node[1].ints("axis")
    axis = range(value.held.rank + 1)[axis]
    if 0 < axis < value.held.rank and value.order == channels_first(value.held.rank):  # as around a 1-D convolution
        return Value(unsqueeze(value.held, [axis + 1]), channels_first(value.held.rank + 1))
    return Value(unsqueeze(value.tensor, [axis]))


@lowers("TRANSPOSE", limits="Constant permutation")
@for_each_part
def transpose(node: Node) -> Value:
    value = node.value(0)
    order = [value.held.axis(axis) for axis in node[1].ints("permutation")]
    if sorted(order) != list(range(value.held.rank)):
        raise Refusal(f"{order} is not an order of its axes")
    return value.transposed(order)


@lowers("CONCATENATION")
def concatenated(node: Node) -> Tensor:
    options = node.options(t.ConcatenationOptions)
    if options.fused_activation_function:  # which LiteRT's kernels reject or ignore
        raise Refusal("it has a fused activation")
    parts = node.as_held(*range(len(node.inputs)))
    if parts[0].shape == ():
        return concat([unsqueeze(x, [0]) for x in parts], 0)
    return concat(parts, node.axis(options.axis))


@lowers("PACK")
def stacked(node: Node) -> Tensor:
    axis = range(node[0].rank + 1)[node.options(t.PackOptions).axis]
    return concat([unsqueeze(x, [axis]) for x in node.operands], axis)


@lowers("UNPACK")
def unstacked(node: Node) -> list[Value]:
    (x,) = node.as_held(0)
    axis = x.axis(node.axis(node.options(t.UnpackOptions).axis))
    return [node.without_axes(part, [axis]) for part in _split(x, axis, [1] * len(node.outputs))]


def _split(x: Tensor, axis: int, lengths: list[int]) -> list[Tensor]:
    if min(lengths) < 0 or (isinstance(x.dims[axis], int) and x.dims[axis] != sum(lengths)):
        raise Refusal(f"an axis of {x.dims[axis]} cannot be split into {lengths}")
    return split(x, axis, lengths)


@lowers("SPLIT", limits="Constant axis")
def split_evenly(node: Node) -> list[Tensor]:
    (x,), (axis,), count = node.as_held(1), node[0].ints("axis"), len(node.outputs)
    axis = x.axis(node.axis(axis))
    each = length(x, axis) / count
    return _split(x, axis, [each.number] * count) if each.is_constant else split_at_run_time(x, axis, [each] * count)


@lowers("SPLIT_V", limits="Constant axis")
def split_by_lengths(node: Node) -> list[Tensor]:
    (x,), given, (axis,) = node.as_held(0), node[1], node[2].ints("axis")
    axis = x.axis(node.axis(axis))
    rest = length(x, axis) - reduce("SUM", given, [0], keep=False) - 1  # for the part whose length is given as -1
    lengths = [select(each < 0, rest, each) for each in (item(given, at) for at in range(len(node.outputs)))]
    if all(each.is_constant for each in lengths):
        return _split(x, axis, [each.number for each in lengths])
    return split_at_run_time(x, axis, lengths)


@lowers("BROADCAST_TO")
def broadcast(node: Node) -> Tensor:
    wanted = node[1]
    if wanted.fixed_dims("shape") != [node.value(0).held.rank] or wanted.size == 0:
        return expand(node[0], wanted)
    (x,) = node.as_held(0)
    return expand(x, _per_axis(node, wanted))


@lowers("BROADCAST_ARGS")
def broadcast_shape(node: Node) -> Tensor:
    count = max(x.fixed_dims("shapes")[0] for x in node.operands)
    first, second = (vector(*[1] * (count - x.fixed_dims()[0]), x) for x in node.operands)
    return select(equal(first, 1), second, first)


@lowers("TILE")
def tile(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    return emit(OpType.Tile, [x, _per_axis(node, node[1])]) if x.rank else x


def _per_axis(node: Node, numbers: Tensor) -> Tensor:
    return numbers if node.order is None else gather(numbers, integers(node.order), 0)


@lowers("FILL")
def filled(node: Node) -> Tensor:
    if any(isinstance(size, int) and size < 0 for size in node[0].elements or ()):
        raise Refusal("its shape has a negative dimension")
    return fill(node[0], as_scalar(node[1]))


@lowers("ZEROS_LIKE")
def zeros_like(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    return fill(shape_of(x), constant(0, x.is_float))


@lowers("RANGE")
def sequence(node: Node) -> Tensor:
    node.conversion.may_be_empty |= any(x.is_data for x in node.operands)
    start, stop, stride = map(as_scalar, node.operands)
    return progression(start, stop, stride)
