"""Keep NaN on its way through the ops that MNN would turn it into a number in."""

from collections.abc import Iterable

import onnx

from graphopt.frontends.onnx.node import Node
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.compute import reduce, select, unequal
from graphopt.graph.ops.extremes import Kind, kinds_in, may_be_nan

_LOSE_NAN = {"Abs", "Clip", "Exp", "HardSigmoid", "LeakyRelu", "Max", "Min", "PRelu", "Relu", "Sigmoid", "Sign"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"}


def tested_for_nan(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The tensors whose NaN an IsNaN would find, back to the last layer."""
    tested = set[str]()
    for proto in reversed(list(nodes)):
        if proto.op_type == "IsNaN" or (proto.op_type not in _LAYERS and not tested.isdisjoint(proto.output)):
            tested.update(proto.input)
    return tested


def keeping_nan(node: Node, y: Tensor, is_tested: bool) -> Tensor:
    """The node's result `y`. It costs more ops only where the graph itself makes NaN, or looks for it."""
    if y.is_constant or not y.is_float:
        return y
    if node.op == "Softmax" and is_tested:
        return _nan_if_all_masked(node, y)
    for x in node.operands[: None if node.op in ("Max", "Min") else 1] if node.op in _LOSE_NAN else ():
        if may_be_nan(x) or (is_tested and not x.is_constant):
            y = select(unequal(x, x), x, y)
    return y


def _nan_if_all_masked(node: Node, y: Tensor) -> Tensor:
    """Attention as PyTorch exports it finds a row that is all masked by its NaN, and puts zeros there."""
    x, axis = node[0], node.attribute("axis", -1 if node.opset >= 13 else 1)
    if kinds_in(x).isdisjoint({Kind.MINUS_INFINITY, Kind.VERY_LOW, Kind.NAN}):
        return y
    peak = reduce("MAXIMUM", x, [axis] if node.opset >= 13 or axis == -1 else range(x.axis(axis), x.rank))
    return y + (peak - peak)
