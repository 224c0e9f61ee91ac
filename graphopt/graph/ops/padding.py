"""Padding and cropping, by amounts that may be known only at run time."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, concat, cut, gather, length, reshape, vector
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.compute import clamp, maximum
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

Amounts = dict[int, tuple[Tensor, Tensor]]  # before and after, by axis


def cropped(x: Tensor, crops: Amounts) -> Tensor:
    for axis, (before, after) in crops.items():
        x = cut(x, axis, before, maximum(length(x, axis) - after, 0))
    return x


def padded(x: Tensor, amounts: Amounts, mode: str, filler: Tensor | None) -> Tensor:
    if mode == "constant" and (filler is None or filler.size == 0 or filler.number == 0):
        return zero_padded(x, amounts)
    # Anything but zeros goes wrong in MNN's op when it pads many axes at once.
    for axis, amount in amounts.items():
        if mode == "constant" and filler:
            x = _padding_op(x, {axis: amount}, t.PadValueMode.CONSTANT, reshape(filler, []))
        else:
            x = _with_own_elements(x, axis, *amount, mode)
    return x


def zero_padded(x: Tensor, amounts: Amounts) -> Tensor:
    return _padding_op(x, amounts, t.PadValueMode.CONSTANT) if amounts else x


def _padding_op(x: Tensor, amounts: Amounts, mode: t.PadValueMode, *filler: Tensor) -> Tensor:
    pairs = [amounts.get(axis, (constant(0), constant(0))) for axis in range(x.rank)]
    flat = vector(*(amount for pair in pairs for amount in pair))
    return emit(OpType.Padding, [x, flat, *filler], t.PadParam(mode=mode))


def _with_own_elements(x: Tensor, axis: int, before: Tensor, after: Tensor, mode: str) -> Tensor:
    size = length(x, axis)
    if mode == "edge":
        return _padding_op(x, {axis: (before, after)}, t.PadValueMode.EDGE)
    if mode == "reflect" and (maximum(before, after) < size).number:  # MNN's op reflects only once
        return _padding_op(x, {axis: (before, after)}, t.PadValueMode.REFLECT)

    def border(at: Tensor) -> Tensor:
        if mode == "wrap":
            return gather(x, at % size, axis)
        period = maximum(size * 2 - 2, 1)
        phase = at % period
        return gather(x, clamp(period - phase, 0, phase), axis)

    left = [] if before.number == 0 else [border(arange(0 - before, 0))]
    right = [] if after.number == 0 else [border(arange(size, size + after))]
    return concat([*left, x, *right], axis)
