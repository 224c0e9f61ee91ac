"""The ops through which stored weights reach their layer."""

from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.value import Value


@lowers("DENSIFY", "DEQUANTIZE", "QUANTIZE")
def expanded(node: Node) -> Value:
    """A tensor is dense, and in real units, from the moment that it is read."""
    return node.value(0)
