"""Which convolutions the runtime would run in int8."""

from collections import defaultdict

from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import DataType, Op, OpType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS

# The runtime spreads `quantInfo`, in both directions, through ops that only move or select values. Which those
# are depends on how it lowers them, so we list the ops that are sure to stop it.
_STOPS_QUANT_INFO = (
    CONVOLUTIONS
    | DECONVOLUTIONS
    | {OpType.BinaryOp, OpType.Eltwise, OpType.UnaryOp, OpType.Sigmoid, OpType.TanH, OpType.PReLU, OpType.Scale}
    | {OpType.MatMul, OpType.BatchMatMul, OpType.Softmax, OpType.LayerNorm, OpType.Shape, OpType.Rank, OpType.Size}
)
_JOIN_THEIR_INPUTS = {OpType.Concat, OpType.Pack, OpType.Select, OpType.Raster, OpType.ScatterNd}


def tensors_with_grids(scope: Scope, only: DataType | None = None) -> set[int]:
    """The tensors that have `quantInfo`, of the type `only` if given, or that may inherit it."""
    found = {d.index for d in scope.describes if d.quantInfo and only in (None, d.quantInfo.type)}
    if not found:
        return found
    passes_through: defaultdict[int, list[Op]] = defaultdict(list)
    for op in scope.ops:
        if op.type not in _STOPS_QUANT_INFO:
            for tensor in _data_tensors(op):
                passes_through[tensor].append(op)
    waiting, crossed = list(found), set()
    while waiting:
        for op in passes_through[waiting.pop()]:
            if op not in crossed:
                crossed.add(op)
                waiting += set(_data_tensors(op)) - found
                found.update(_data_tensors(op))
    return found


def int8_convolutions(scope: Scope) -> set[Op]:
    """The convolutions that have `quantInfo` on both sides, given or inherited."""
    int8 = tensors_with_grids(scope, DataType.DT_INT8)
    any_grid = tensors_with_grids(scope)
    return {
        op
        for op in (scope.ops if int8 else ())
        if op.type in CONVOLUTIONS and int8.issuperset(op.inputs) and any_grid.issuperset(op.outputs)
    }


def _data_tensors(op: Op) -> list[int]:
    """The other inputs are shapes, axes and indexes."""
    inputs = op.inputs
    return [*(inputs if op.type in _JOIN_THEIR_INPUTS else inputs[:1]), *op.outputs]
