"""Tensors that may turn out to be empty, as after a NonZero that finds nothing. Some of MNN's ops then crash."""

from collections.abc import Iterable

from graphopt.frontends.onnx.node import Node

_SELECT = {"NonZero", "Compress", "NonMaxSuppression"}


def may_give_nothing(node: Node) -> bool:
    """Whether a dynamic dimension of its outputs may be 0, though none of the model's inputs is empty."""
    if node.op in _SELECT or any(value.may_be_empty for value in node.values if value):
        return True
    bounds = {"Slice": node.operands[1:], "Range": node.operands}.get(node.op, ())
    return any(x.is_data for x in bounds)


def axes_that_may_be_empty(node: Node, axes: Iterable[int]) -> list[int]:
    """Those among some axes of the node's first input that may have no elements."""
    x = node[0]
    if not node.value(0).may_be_empty or x.shape is None:
        return []
    return [x.axis(axis) for axis in axes if not isinstance(x.dims[x.axis(axis)], int)]
