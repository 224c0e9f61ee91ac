"""Tensors that have a scale and a zero point, and what the runtime then runs in int8."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import DataType, Op, OpType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, Weights

# The runtime spreads `quantInfo`, in both directions, through ops that only move or select values. Which those
# are depends on how it lowers them, so we list the ops that are sure to stop it.
_STOPS_QUANT_INFO = (
    CONVOLUTIONS
    | DECONVOLUTIONS
    | {OpType.BinaryOp, OpType.Eltwise, OpType.UnaryOp, OpType.Sigmoid, OpType.TanH, OpType.PReLU, OpType.Scale}
    | {OpType.MatMul, OpType.BatchMatMul, OpType.Softmax, OpType.LayerNorm, OpType.Shape, OpType.Rank, OpType.Size}
)
LARGEST_IMAGE = 16384  # pixels on a side, of four channels each, on most GPUs
_JOIN_THEIR_INPUTS = {OpType.Concat, OpType.Pack, OpType.Select, OpType.Raster, OpType.ScatterNd}


class Int8Params(NamedTuple):
    """value = (q - zero) * scale, where the quantized value q goes from `low` to `high`."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127


def spreads_quant_info(op: Op) -> bool:
    return op.type not in _STOPS_QUANT_INFO


def tensors_with_quant_info(scope: Scope, only: DataType | None = None) -> set[int]:
    """The tensors that have `quantInfo`, of the type `only` if given, or that may inherit it."""
    found = {d.index for d in scope.describes if d.quantInfo and only in (None, d.quantInfo.type)}
    if not found:
        return found
    passes_through: defaultdict[int, list[Op]] = defaultdict(list)
    for op in scope.ops:
        if spreads_quant_info(op):
            for tensor in data_tensors(op):
                passes_through[tensor].append(op)
    waiting, crossed = list(found), set()
    while waiting:
        for op in passes_through[waiting.pop()]:
            if op not in crossed:
                crossed.add(op)
                waiting += set(data_tensors(op)) - found
                found.update(data_tensors(op))
    return found


def int8_convolutions(scope: Scope) -> set[Op]:
    """The convolutions that have `quantInfo` on both sides, given or inherited."""
    int8 = tensors_with_quant_info(scope, DataType.DT_INT8)
    quantized = tensors_with_quant_info(scope)
    return {
        op
        for op in (scope.ops if int8 else ())
        if op.type in CONVOLUTIONS and int8.issuperset(op.inputs) and quantized.issuperset(op.outputs)
    }


def data_inputs(op: Op) -> list[int]:
    """Of an op that moves values. Its other inputs are shapes, axes and indexes."""
    return op.inputs if op.type in _JOIN_THEIR_INPUTS else op.inputs[:1]


def data_tensors(op: Op) -> list[int]:
    return [*data_inputs(op), *op.outputs]


def outgrows_an_image(dims: Sequence[object] | None) -> bool:
    """A GPU then hands a convolution back to the CPU, which sees its `quantInfo` and reads its floats as int8.

    `dims` are those of an NC4HW4 tensor. A dynamic dimension counts as 1.
    """
    sizes = [size if isinstance(size, int) else 1 for size in dims or ()]
    batch, channels, height, width = [*sizes, 1, 1, 1, 1][:4]
    return max(-(-channels // 4) * width, batch * height) > LARGEST_IMAGE


def breaks_i8mm(op: Op, dims: Sequence[object] | None) -> bool:
    """In int8, with 1 to 4 outputs over a multiple of 8, the last of an odd number of pixels is wrong.

    `dims` are those of its output.
    """
    if dims and any(isinstance(size, int) and size % 2 == 0 for size in (dims[0], *dims[2:])):
        return False
    weights = Weights.of(op)
    return op.type == OpType.Convolution and weights is not None and 1 <= weights.common.outputCount % 8 <= 4
