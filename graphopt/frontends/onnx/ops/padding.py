"""Pad."""

from graphopt.frontends.onnx.node import Node, lowers
from graphopt.graph.ops.arrange import arange, concat, cut, fill, gather, item, length, reshape, shape_of, vector
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.compute import clamp, maximum, select
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

Amounts = dict[int, tuple[Tensor, Tensor]]  # before and after, by axis


@lowers("Pad", limits="Constant `axes`")
def pad(node: Node) -> Tensor:
    x, pads, filler = node[0], node.given("pads", 1) or node[1], node.given("value", 2)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    axes = [x.axis(axis) for axis in node.ints("axes", 3) or range(x.rank)]
    amounts: Amounts = {}
    crops: Amounts = {}  # negative pads, which MNN's op gets wrong
    for position, axis in enumerate(axes):
        before, after = item(pads, position), item(pads, position + len(axes))
        for found, pair in ((amounts, (before, after)), (crops, (0 - before, 0 - after))):
            before, after = (maximum(amount, 0) for amount in pair)
            if before.number != 0 or after.number != 0:
                found[axis] = before, after
    if mode == "constant" and node.value(0).may_be_empty and filler and filler.size and filler.number != 0:
        # Around nothing, MNN's op writes zeros whatever it is given.
        is_inside = zero_padded(fill(shape_of(x), constant(1)), amounts)
        return _cropped(select(is_inside, zero_padded(x, amounts), reshape(filler, [])), crops)
    if mode == "constant":
        return _cropped(_grown(x, amounts, mode, filler), crops)
    return _grown(_cropped(x, crops), amounts, mode, filler)


def _cropped(x: Tensor, crops: Amounts) -> Tensor:
    for axis, (before, after) in crops.items():
        x = cut(x, axis, before, maximum(length(x, axis) - after, 0))
    return x


def _grown(x: Tensor, amounts: Amounts, mode: str, filler: Tensor | None) -> Tensor:
    if mode == "constant" and (filler is None or filler.size == 0 or filler.number == 0):
        return zero_padded(x, amounts)
    # Anything but zeros goes wrong in MNN's op when it pads many axes at once.
    for axis, amount in amounts.items():
        if mode == "constant" and filler:
            x = _padded(x, {axis: amount}, t.PadValueMode.CONSTANT, reshape(filler, []))
        else:
            x = _with_own_elements(x, axis, *amount, mode)
    return x


def zero_padded(x: Tensor, amounts: Amounts) -> Tensor:
    return _padded(x, amounts, t.PadValueMode.CONSTANT) if amounts else x


def _padded(x: Tensor, amounts: Amounts, mode: t.PadValueMode, *filler: Tensor) -> Tensor:
    pairs = [amounts.get(axis, (constant(0), constant(0))) for axis in range(x.rank)]
    flat = vector(*(amount for pair in pairs for amount in pair))
    return emit(OpType.Padding, [x, flat, *filler], t.PadParam(mode=mode))


def _with_own_elements(x: Tensor, axis: int, before: Tensor, after: Tensor, mode: str) -> Tensor:
    size = length(x, axis)
    if mode == "edge":
        return _padded(x, {axis: (before, after)}, t.PadValueMode.EDGE)
    if mode == "reflect" and (maximum(before, after) < size).number:  # MNN's op reflects only once
        return _padded(x, {axis: (before, after)}, t.PadValueMode.REFLECT)

    def border(at: Tensor) -> Tensor:
        if mode == "wrap":
            return gather(x, at % size, axis)
        period = maximum(size * 2 - 2, 1)
        phase = at % period
        return gather(x, clamp(period - phase, 0, phase), axis)

    left = [] if before.number == 0 else [border(arange(0 - before, 0))]
    right = [] if after.number == 0 else [border(arange(size, size + after))]
    return concat([*left, x, *right], axis)
