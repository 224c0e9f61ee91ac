"""The attributes that convolutions and pools share."""

from collections.abc import Sequence

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node
from graphopt.graph.ops.windows import Window


def windows_of(node: Node, kernel: Sequence[int], rank: int | None = None) -> list[Window]:
    count = len(kernel)
    mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    strides, dilations = (node.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * count
    if mode not in ("NOTSET", "") and any(pads):
        raise Refusal("it has both pads and auto_pad")
    if (len(strides), len(dilations), len(pads), rank or node[0].rank) != (count, count, 2 * count, count + 2):
        raise Refusal("its attributes do not match the rank of its input")
    if min(pads) < 0 or min(*kernel, *strides, *dilations) < 1:
        raise Refusal("it has a negative pad, or a kernel, stride or dilation below 1")
    same = mode if mode.startswith("SAME") else None
    return [Window(*row, same) for row in zip(kernel, strides, dilations, pads, pads[count:], strict=False)]
