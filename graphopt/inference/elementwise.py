"""Ops that work element by element, and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphopt.inference.base import DTYPES, Call, CannotTell, Fact, are_integers, axis_in, if_known, infers, need
from graphopt.inference.sizes import Size, Symbols, exact_quotient, fresh, is_positive, product
from graphopt.mnn import tables
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import DataType, OpType, ReductionType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array

COMPARISONS: dict[Binary, Callable[..., Any]] = {
    Binary.GREATER: np.greater,
    Binary.GREATER_EQUAL: np.greater_equal,
    Binary.LESS: np.less,
    Binary.LESS_EQUAL: np.less_equal,
    Binary.EQUAL: np.equal,
    Binary.NOTEQUAL: np.not_equal,
}
_ON_ANY_NUMBERS = COMPARISONS | {
    Binary.ADD: np.add,
    Binary.SUB: np.subtract,
    Binary.MUL: np.multiply,
    Binary.MINIMUM: np.minimum,
    Binary.MAXIMUM: np.maximum,
}
_ON_FLOATS = _ON_ANY_NUMBERS | {Binary.REALDIV: np.divide, Binary.POW: np.power}
_ON_INTEGERS: dict[Binary, Callable[..., Any]] = _ON_ANY_NUMBERS | {
    Binary.MOD: np.mod,  # the runtime's takes the divisor's sign too
    Binary.FLOORDIV: np.floor_divide,
    Binary.REALDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Binary.LOGICALOR: np.logical_or,
    Binary.BITWISE_AND: np.bitwise_and,
    Binary.BITWISE_OR: np.bitwise_or,
    Binary.BITWISE_XOR: np.bitwise_xor,
}
# Back ends differ on the sign of a float's remainder, and on powers of integers.
_IF_IDEAL: dict[Binary, Callable[..., Any]] = {
    Binary.MOD: lambda a, b: np.mod(a, b) if are_integers(a) else np.fmod(a, b),
    Binary.POW: lambda a, b: np.power(a.astype(np.float64), b),
}
_DIVISIONS = (Binary.MOD, Binary.FLOORDIV, Binary.REALDIV)
_UNARY: dict[Unary, Callable[..., Any]] = {
    Unary.ABS: np.abs,
    Unary.NEG: np.negative,
    Unary.SIGN: np.sign,
    Unary.SQUARE: np.square,
    Unary.FLOOR: np.floor,
    Unary.CEIL: np.ceil,
    Unary.SQRT: np.sqrt,
    Unary.RSQRT: lambda x: 1 / np.sqrt(x),
    Unary.RECIPROCAL: np.reciprocal,
    Unary.EXP: np.exp,
    Unary.LOG: np.log,
    Unary.SIN: np.sin,
    Unary.COS: np.cos,
}
_REDUCTIONS: dict[ReductionType, Callable[..., Any]] = {
    ReductionType.SUM: np.sum,
    ReductionType.MEAN: np.mean,
    ReductionType.PROD: np.prod,
    ReductionType.MAXIMUM: np.max,
    ReductionType.MINIMUM: np.min,
}


def broadcast(symbols: Symbols, shapes: Sequence[Sequence[Size]]) -> list[Size]:
    rank = max(map(len, shapes))
    aligned: list[list[Size]] = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return [functools.reduce(symbols.broadcast, sizes) for sizes in zip(*aligned, strict=True)]


@infers(OpType.ReLU, OpType.PReLU, OpType.ELU, OpType.Selu, OpType.Sigmoid, OpType.TanH, OpType.Softmax)
@infers(OpType.Scale, OpType.BatchNorm, OpType.InstanceNorm, OpType.LRN, OpType.Normalize, OpType.CumSum)
@infers(OpType.Eltwise, OpType.EltwiseInt8, OpType.Dropout)
def _same_shape(call: Call) -> Fact:
    return call.result(call.inputs[0].dims)


@infers(OpType.ReLU6)
def _clip(call: Call) -> Fact:
    bounds = call.op.main if isinstance(call.op.main, tables.Relu6) else tables.Relu6()
    is_plain = len(call.inputs) == 1 and call.inputs[0].dtype == "float32"
    clip = (lambda x: call.finite(x).clip(bounds.minValue, bounds.maxValue)) if is_plain else None
    return call.result(call.inputs[0].dims, clip)


@infers(OpType.LayerNorm)
def _layer_norm(call: Call) -> Fact:
    if call.op.defaultDimentionFormat == Layout.NC4HW4:  # the LLM variant, which relabels its input's layout
        raise CannotTell
    return call.result(call.inputs[0].dims)


@infers(OpType.Identity)
def _identity(call: Call) -> list[Fact]:
    return list(call.inputs)


@infers(OpType.ZerosLike)
def _zeros_like(call: Call) -> Fact:
    fact = call.result(call.inputs[0].dims)
    return call.with_value(fact, lambda: np.zeros(need(fact.fixed_dims)))


@infers(OpType.FloatToInt8, OpType.Int8ToFloat)
def _int8_cast(call: Call) -> Fact:
    return call.result(call.inputs[0].dims, dtype="int8" if call.op.type == OpType.FloatToInt8 else "float32")


@infers(OpType.Cast)
def _cast(call: Call) -> Fact:
    target = call.main(tables.CastParam).dstT
    dtype = None if target == DataType.DT_HALF else DTYPES.get(target)

    def compute(x: Array) -> Array:
        if target != DataType.DT_BOOL and dtype == call.inputs[0].dtype:
            return x
        if (
            x.dtype == object
            or dtype not in ("float32", "int32")
            or (target == DataType.DT_BOOL and not are_integers(x))
        ):
            raise CannotTell
        return np.asarray(x != 0) if target == DataType.DT_BOOL else call.finite(x)

    return call.result(call.inputs[0].dims, compute, dtype=dtype)


@infers(OpType.UnaryOp)
def _unary(call: Call) -> Fact:
    operation = call.main(tables.UnaryOp).opType

    def compute(x: Array) -> Array:
        if x.dtype != np.float32 and (not are_integers(x) or operation not in (Unary.ABS, Unary.NEG, Unary.SIGN)):
            raise CannotTell
        return call.finite(need(_UNARY.get(operation))(x))

    return call.result(call.inputs[0].dims, compute)


@infers(OpType.BinaryOp)
def _binary(call: Call) -> Fact:
    main, (a, b) = call.main(tables.BinaryOp), call.inputs
    operation = main.opType
    dtype = "int32" if operation in COMPARISONS else a.dtype or b.dtype
    if a.dims is None or b.dims is None:
        # The operand of higher rank gives the layout, and the first does in a tie.
        return Fact(None, dtype, a.layout if a.layout == b.layout or b.rank == 0 else None)

    def compute(x: Array, y: Array) -> Array:
        if main.activationType or a.dtype != b.dtype or a.dtype not in ("float32", "int32"):
            raise CannotTell
        if call.is_ideal and operation in _IF_IDEAL and object not in (x.dtype, y.dtype):
            return np.asarray(_IF_IDEAL[operation](x, y))
        if a.dtype == "float32":
            return call.finite(need(_ON_FLOATS.get(operation))(x, y))
        if object in (x.dtype, y.dtype):
            on_pair = np.frompyfunc(lambda p, q: _on_sizes(call.symbols, operation, p, q), 2, 1)
            return np.asarray(on_pair(x.astype(object), y.astype(object)))
        return _on_integers(operation, x, y)

    dims = broadcast(call.symbols, [a.dims, b.dims])
    return call.result(dims, compute, like=int(len(b.dims) > len(a.dims)), dtype=dtype)


def _on_integers(operation: Binary, x: Any, y: Any) -> Array:
    if operation in _DIVISIONS and not np.all(y):
        raise CannotTell
    return np.asarray(need(_ON_INTEGERS.get(operation))(np.asarray(x, np.int64), np.asarray(y, np.int64)))


def _on_sizes(symbols: Symbols, operation: Binary, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return int(_on_integers(operation, a, b))
    if operation == Binary.MUL:
        return product([a, b])
    if operation in (Binary.ADD, Binary.SUB):
        return symbols.add(a, b if operation == Binary.ADD else product([b, -1]))
    if operation in _DIVISIONS and (quotient := exact_quotient(a, b)) is not None:
        return 0 if operation == Binary.MOD else quotient
    # A size may be 0, as for an empty cache, but it is never negative.
    if operation in (Binary.LESS, Binary.GREATER_EQUAL) and is_positive(a) and b == 0:
        return int(operation == Binary.GREATER_EQUAL)
    if a == b or _surely_above(a, b) or _surely_above(b, a):
        order = 0 if a == b else 1 if _surely_above(a, b) else -1
        if operation in COMPARISONS:
            return int(COMPARISONS[operation](order, 0))
        if operation in (Binary.MINIMUM, Binary.MAXIMUM):
            return a if (order > 0) == (operation == Binary.MAXIMUM) else b
    keeps_sign = operation in (Binary.MINIMUM, Binary.MAXIMUM, Binary.FLOORDIV, Binary.REALDIV)
    return symbols.named(operation, a, b, positive=keeps_sign and is_positive(a) and is_positive(b))


def _surely_above(a: Size, b: Size) -> bool:
    return is_positive(a) and isinstance(b, int) and b < 0


@infers(OpType.Select)
def _select(call: Call) -> Fact:
    def compute(condition: Array, a: Array, b: Array) -> Array:
        if condition.dtype != np.int32 or condition.min(initial=0) < 0:
            raise CannotTell
        return np.where(condition, a, b)

    dims = if_known(lambda: broadcast(call.symbols, [call.dims(position) for position in range(3)]))
    return call.result(dims, compute, like=1)


def reduced_axes(main: tables.ReductionParam, inputs: Sequence[Fact]) -> list[int] | None:
    """The axes as written, which may be negative."""
    if main.dim is not None:
        return main.dim
    if len(inputs) > 1:
        return None if inputs[1].constant is None else inputs[1].constant.ravel().tolist()
    return None if inputs[0].dims is None else list(range(len(inputs[0].dims)))


@infers(OpType.Reduction)
def _reduction(call: Call) -> Fact:
    main = call.main(tables.ReductionParam)
    if call.inputs[0].dims is None:
        return call.result(None)
    dims, listed = call.dims(), reduced_axes(main, call.inputs)
    if listed is None:
        return call.result(fresh() for _ in range(len(dims) - (0 if main.keepDims else need(call.inputs[1].size))))
    axes = tuple({axis_in(axis, len(dims)) for axis in listed})

    def compute(x: Array, *_: Array) -> Any:
        if x.dtype == object and main.operation == ReductionType.PROD:
            columns = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), -1).T
            return np.array([product(column) for column in columns.tolist()], object)
        if call.is_ideal and x.dtype != object:
            return need(_REDUCTIONS.get(main.operation))(x, axis=axes)
        if x.dtype != np.int32 or not axes or not x.size or main.operation == ReductionType.MEAN:
            raise CannotTell
        return need(_REDUCTIONS.get(main.operation))(x.astype(np.float64), axis=axes)

    return call.result(
        (1 if axis in axes else size for axis, size in enumerate(dims) if main.keepDims or axis not in axes), compute
    )


@infers(OpType.MatMul, OpType.BatchMatMul)
def _matrix_product(call: Call) -> Fact:
    if call.op.type == OpType.MatMul:
        turn_a, turn_b = call.main(tables.MatMul).transposeA, call.main(tables.MatMul).transposeB
    else:
        turn_a, turn_b = call.main(tables.BatchMatMulParam).adjX, call.main(tables.BatchMatMulParam).adjY
    a, b = call.inputs[:2]
    layout = a.layout if a.layout == b.layout else None
    if a.dims is None or b.dims is None or min(len(a.dims), len(b.dims)) < 2:
        return call.result(None, layout=layout)
    batch = broadcast(call.symbols, [a.dims[:-2], b.dims[:-2]])
    return call.result([*batch, a.dims[-1 if turn_a else -2], b.dims[-2 if turn_b else -1]], layout=layout)
