"""Keep NaN on its way through the ops that MNN would turn it into a number in."""

import math
from collections.abc import Iterable
from functools import partial

import onnx

from graphopt.frontends.onnx.node import Lowered, Node, Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.compute import reduce, select, softmax, to_float, unequal
from graphopt.graph.ops.extremes import Kind, kinds_in, may_be_nan
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import OpType
from graphopt.passes.fuse.algebra import as_binary, either_way
from graphopt.passes.fuse.paths import MOVERS

_LOSE_NAN = {"Abs", "Clip", "Exp", "HardSigmoid", "LeakyRelu", "Max", "Min", "PRelu", "Relu", "Sigmoid", "Sign"}
_KEEP_A_MASK = {*MOVERS, OpType.StridedSlice, OpType.BroadcastTo}
_SWALLOWING = -1e30
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"}


def tested_for_nan(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The tensors whose NaN an IsNaN would find, back to the last layer."""
    tested = set[str]()
    for proto in reversed(list(nodes)):
        if proto.op_type == "IsNaN" or (proto.op_type not in _LAYERS and not tested.isdisjoint(proto.output)):
            tested.update(proto.input)
    return tested


def keeping_nan(node: Node, y: Tensor, is_tested: bool) -> Tensor | Lowered:
    """The node's result `y`. It costs more ops only where the graph itself makes NaN, or looks for it."""
    if y.is_constant or not y.is_float:
        return y
    if node.op == "Softmax" and is_tested:
        return [_nan_if_all_masked(node, y)]
    for x in node.operands[: None if node.op in ("Max", "Min") else 1] if node.op in _LOSE_NAN else ():
        if may_be_nan(x) or (is_tested and not x.is_constant):
            y = select(unequal(x, x), x, y)
    return y


def _nan_if_all_masked(node: Node, y: Tensor) -> Value:
    """Attention as PyTorch exports it finds a row that is all masked by its NaN, and puts zeros there."""
    x, axis = node[0], node.attribute("axis", -1 if node.opset >= 13 else 1)
    if not _may_be_masked(x):
        return Value(y, nan_as_zero=lambda: y)
    peak = reduce("MAXIMUM", x, [axis] if node.opset >= 13 or axis == -1 else range(x.axis(axis), x.rank))
    is_along_rows = x.axis(axis) == x.rank - 1
    for scores, mask in either_way(x, Binary.ADD) if is_along_rows else ():
        if not _may_be_masked(scores) and mask.shape and not may_be_nan(mask):
            return Value(y + (peak - peak), nan_as_zero=partial(_masked_softmax, scores, mask))
    return Value(y + (peak - peak))


def _may_be_masked(x: Tensor) -> bool:
    return not kinds_in(x).isdisjoint({Kind.MINUS_INFINITY, Kind.VERY_LOW, Kind.NAN})


def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """The mask shows which rows are empty. It is smaller than the scores, and all layers share it."""
    peak = reduce("MAXIMUM", mask, [-1])
    if _swallows_scores(mask):  # an empty row is then even, not NaN. Spelled out, it is so in float16 too
        is_seen = peak >= 0
        return softmax(scores * to_float(is_seen) + select(is_seen, mask, 0), -1)
    is_seen = peak > -math.inf
    return softmax(scores + select(is_seen, mask, 0), -1) * to_float(is_seen)


def _swallows_scores(mask: Tensor) -> bool:
    """Whether it holds only 0 and a finite number so low that adding a score does not change it."""
    while (op := None if mask.is_constant else mask.producer) and op.type in _KEEP_A_MASK:
        mask = mask.operands[0]
    if op is None or op.type != OpType.Select:
        return False
    low, high = sorted(math.nan if x.number is None else x.number for x in mask.operands[1:])
    return -math.inf < low <= _SWALLOWING and high == 0


def with_nan_as_zero(node: Node) -> Tensor | None:
    """The result of a Where, if it puts 0 for each NaN of a tensor that knows a quicker way."""
    test, zero, value = node[0], node[1], node.value(2)
    is_its_test = not test.is_constant and as_binary(test, Binary.NOTEQUAL) == (value.tensor, value.tensor)
    if value.nan_as_zero and is_its_test and zero.number == 0 and len(zero.dims) <= value.tensor.rank:
        return value.nan_as_zero()
    return None
