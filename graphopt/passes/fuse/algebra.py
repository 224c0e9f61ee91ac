"""Read runs of elementwise ops as formulas, so that a pattern is found however its terms are ordered."""

import math

import numpy as np
from numpy.polynomial import polynomial as series

from graphopt.graph.op_graph import Tensor
from graphopt.mnn.tables import BinaryOp, Eltwise, EltwiseType, OpType, Relu, Relu6, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.affine import affine_of

ELTWISE_OPERATIONS = {
    EltwiseType.SUM: Binary.ADD,
    EltwiseType.SUB: Binary.SUB,
    EltwiseType.PROD: Binary.MUL,
    EltwiseType.MAXIMUM: Binary.MAXIMUM,
}
_DEEPEST_FORMULA = 7


def close(value: float, expected: float) -> bool:
    """Equal as far as a constant can be that was typed to five digits."""
    return math.isclose(value, expected, rel_tol=2e-5)


def scalar(x: Tensor) -> float | None:
    return x.number if x.is_float else None


def as_binary(y: Tensor, *operations: Binary) -> tuple[Tensor, Tensor] | None:
    """The operands, if `y` is the result of one of these operations and no more."""
    if (op := y.producer) is None:
        return None
    if isinstance(op.main, Eltwise):
        matches = not op.main.coeff and ELTWISE_OPERATIONS.get(op.main.type) in operations
    else:
        matches = isinstance(op.main, BinaryOp) and op.main.opType in operations and not op.main.activationType
    return (y.graph.input(op, 0), y.graph.input(op, 1)) if matches and len(op.inputs) == 2 and y.definition else None


def either_way(y: Tensor, *operations: Binary) -> list[tuple[Tensor, Tensor]]:
    """The operands of a commutative operation, in both orders."""
    operands = as_binary(y, *operations)
    return [operands, operands[::-1]] if operands else []


def unary_of(y: Tensor) -> Unary | None:
    op = y.definition
    if op is None or len(op.inputs) != 1:
        return None
    if isinstance(op.main, UnaryOp):
        return op.main.opType
    return {OpType.Sigmoid: Unary.SIGMOID, OpType.TanH: Unary.TANH}.get(op.type)


def clip_range(y: Tensor) -> tuple[float, float] | None:
    op = y.definition
    if op is None or len(op.inputs) != 1:
        return None
    if op.type == OpType.ReLU:
        return None if isinstance(op.main, Relu) and op.main.slope else (0.0, np.inf)
    main = op.main if isinstance(op.main, Relu6) else Relu6()
    return (main.minValue, np.inf if main.maxValue > 3e38 else main.maxValue) if op.type == OpType.ReLU6 else None


def linear_in(y: Tensor) -> tuple[Tensor, float, float]:
    """`y` as `x * factor + offset`, back through the scalar arithmetic that nothing else needs."""
    factor, offset = 1.0, 0.0
    while y.sole_producer and (affine := affine_of(y)) and affine.is_scalar:
        y, factor, offset = affine.source, factor * affine.scale[0], offset + factor * affine.shift[0]
    return y, float(factor), float(offset)


def polynomial(y: Tensor, x: Tensor, depth: int = _DEEPEST_FORMULA) -> list[float] | None:
    """`y` as a polynomial in `x`, of at most the third degree: its coefficients, the constant first."""
    if y is x:
        return [0.0, 1.0]
    if not depth:
        return None
    if (affine := affine_of(y)) and affine.is_scalar:
        inner = polynomial(affine.source, x, depth - 1)
        return inner and list(series.polyadd(np.multiply(inner, affine.scale[0]), affine.shift))
    power = 2.0 if unary_of(y) == Unary.SQUARE else None
    if (operands := as_binary(y, Binary.POW)) and operands[0].fact.has_type_of(y.fact):
        power = scalar(operands[1])
    result = None
    if power in (2, 3):
        base = polynomial(y.operands[0], x, depth - 1)
        result = base and list(series.polypow(base, int(power)))
    combinations = {Binary.ADD: series.polyadd, Binary.SUB: series.polysub, Binary.MUL: series.polymul}
    for operation, combine in combinations.items():
        if (operands := as_binary(y, operation)) and (a := polynomial(operands[0], x, depth - 1)):
            b = polynomial(operands[1], x, depth - 1)
            result = b and list(combine(a, b))
    return result if result and len(result) <= 4 else None
