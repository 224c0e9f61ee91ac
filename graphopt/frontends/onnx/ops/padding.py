"""Pad."""

from graphopt.frontends.onnx.node import Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import fill, item, reshape, shape_of
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, select
from graphopt.graph.ops.padding import Amounts, cropped, padded, zero_padded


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
        return cropped(select(is_inside, zero_padded(x, amounts), reshape(filler, [])), crops)
    if mode == "constant":
        return cropped(padded(x, amounts, mode, filler), crops)
    return padded(cropped(x, crops), amounts, mode, filler)
