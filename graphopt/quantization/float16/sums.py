"""The errors that arise inside a convolution or a matrix product, which rounding only its result does not show."""

import math
from collections.abc import Callable

import numpy as np

from graphopt.compat.float16 import inner_gain
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import builder, declare
from graphopt.mnn import tables as t
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.weights import ANY_CONVOLUTION, Weights
from graphopt.passes.fuse.paths import weights_of
from graphopt.quantization.float16.epsilon_sites import operation_of, poles_in
from graphopt.quantization.weights.reencode import put_float32
from graphopt.wire.flatbuf.table import changed

SUMS = {*ANY_CONVOLUTION, OpType.MatMul, OpType.BatchMatMul}
# On ARM an error of 2**-10 of the largest value in a tile was seen. This allows four times that.
_WINOGRAD_TILE, _WINOGRAD_ERROR = 6, 2.0**-8
# Rounding the weights and each partial sum costs about 2**-13 of the terms' sizes together. This allows twice that.
_CANCELLATION_ERROR = 2.0**-12
_OPS_AFTER_A_SUM = 10
_CLEAR_OF_ZERO = 0.125


def subnormal_gain(graph: Graph, op: Op) -> float:
    """Each partial sum is rounded, so near 0 a sum of n terms has the error of one rounding times the root of n."""
    terms: object = 1
    if weights := weights_of(graph, op):
        terms = (weights.count or 0) // weights.common.outputCount
    elif isinstance(op.main, t.MatMul) and op.inputs and len(shape := graph.input(op).shape or ()) > 1:
        terms = shape[-2 if op.main.transposeA else -1]
    return 2.0 ** round(math.log2(terms) / 2) if isinstance(terms, int) and terms > 0 else 1


def winograd_before_a_pole(graph: Graph) -> set[Op]:
    """The convolutions whose small results reach a root, a logarithm or a divisor before the next layer."""
    roots = [op for op in graph if op.inputs and (operation_of(op) is Unary.SQRT or operation_of(op) is Binary.POW)]
    tensors = {pole.operand for pole in poles_in(graph)} | set(map(graph.input, roots))
    return {op for op in _sums_before(graph, tensors, lambda op: True) if inner_gain(op) > 1}


def sums_before_a_pole(graph: Graph) -> set[Op]:
    """Those of which a single result becomes a divisor or the argument of a logarithm, with no average on the way."""
    operands = {pole.operand for pole in poles_in(graph)}
    found = _sums_before(graph, operands, lambda op: op.type not in (OpType.Reduction, OpType.Pooling))
    return {op for op in found if weights_of(graph, op) or (not Weights.of(op) and len(op.inputs) == 2)}


def _sums_before(graph: Graph, tensors: set[Tensor], passes: Callable[[Op], bool]) -> set[Op]:
    found: set[Op] = set()
    for _ in range(_OPS_AFTER_A_SUM):
        ops = {x.producer for x in tensors if x.producer and not _is_clear_of_zero(x)}
        found |= {op for op in ops if op.type in SUMS}
        tensors = {x for op in ops if op.type not in SUMS and passes(op) for x in graph.inputs(op)}
    return found


def _is_clear_of_zero(x: Tensor) -> bool:
    """A square or an exponential plus a constant, as in GELU and in a decomposed sigmoid."""
    if x.producer is None or operation_of(x.producer) is not Binary.ADD or len(x.operands) != 2:
        return False
    term, offset = sorted(x.operands, key=lambda each: each.is_constant)
    kind = operation_of(term.producer) if term.producer else None
    is_square = kind is Unary.SQUARE or (kind is Binary.MUL and len(set(term.operands)) == 1)
    return (is_square or kind is Unary.EXP) and (offset.number or 0) >= _CLEAR_OF_ZERO


def lower_by_its_neighbors(convolution: Op, y: Tensor) -> None:
    """Winograd's transforms spread rounding errors over a tile, so a 0 beside large values can come out negative."""
    exact, side = y.graph.divert(y, OpType.Identity, None), 2 * _WINOGRAD_TILE - 1
    window = t.Pool(
        type=t.PoolType.MAXPOOL, kernelX=side, kernelY=side, strideX=1, strideY=1, padType=t.PoolPadType.SAME
    )
    (nearby,) = declare(OpType.Pooling, [_sizes(exact)], window, [y.fact._replace(value=None)])
    _put_in_place(convolution, y, exact - nearby * _WINOGRAD_ERROR)


def shift_by_its_terms(op: Op, y: Tensor, sign: int) -> None:
    """Where terms cancel, the error follows their sizes and not the result's. A single rounding may be lucky."""
    graph, main = y.graph, op.main
    if weights := weights_of(graph, op):
        common = changed(weights.common, relu=False, relu6=False)
        sizes = Weights(op, main := changed(weights.table, common=common))
        put_float32(sizes, np.abs(weights.values().array().astype(np.float32)), graph.program.spill)
        sizes.bias = np.abs(weights.bias)
    (terms,) = declare(op.type, list(map(_sizes, graph.inputs(op))), main, [y.fact._replace(value=None)])
    exact = graph.divert(y, OpType.Identity, None)
    _put_in_place(op, y, exact + terms * (sign * _CANCELLATION_ERROR))


def _sizes(x: Tensor) -> Tensor:
    return declare(OpType.UnaryOp, [x], t.UnaryOp(opType=Unary.ABS), [x.fact._replace(value=None)])[0]


def _put_in_place(op: Op, y: Tensor, moved: Tensor) -> None:
    if (weights := Weights.of(op)) and (weights.common.relu or weights.common.relu6):
        (moved,) = declare(OpType.ReLU, [moved], t.Relu(), [y.fact._replace(value=None)])
    assert y.producer is not None
    builder().replace(y.producer, moved)
