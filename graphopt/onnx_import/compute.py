"""MNN's ops that compute, each as a function on values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.graph.quirks import norm_is_portable, reduction_is_portable, softmax_is_portable
from graphopt.mnn import tables as t
from graphopt.mnn.tables import DataType, OpType
from graphopt.mnn.values import Array
from graphopt.onnx_import.arrange import expand, length, move_axis, reshape, shape_of, squeeze, unsqueeze, vector
from graphopt.onnx_import.values import (
    Operand,
    Refusal,
    Shape,
    Value,
    alike,
    binary,
    broadcast,
    constant,
    emit,
    stretched,
)

_LIMB = 1 << 12
_UNARY_FOLDS: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "NEG": np.negative,
    "SIGN": np.sign,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "SQUARE": np.square,
    "SQRT": np.sqrt,
    "RECIPROCAL": np.reciprocal,
}
_REDUCTION_FOLDS: dict[str, Callable[..., Any]] = {
    "SUM": np.sum,
    "MEAN": np.mean,
    "PROD": np.prod,
    "MAXIMUM": np.max,
    "MINIMUM": np.min,
}


def floats_only(*values: Value) -> None:
    if not all(value.is_float for value in values):
        raise Refusal("MNN computes it only on floats")


def unary(operation: str, x: Value) -> Value:
    if not x.is_float and operation in ("NEG", "SQUARE"):  # GPUs would take these through float32
        return 0 - x if operation == "NEG" else exact_product(x, x)
    if operation != "SIGN":
        floats_only(x)
    main = t.UnaryOp(opType=t.UnaryOpOperation[operation])
    return emit(OpType.UnaryOp, [x], main, x.shape, fold=_UNARY_FOLDS.get(operation))


def exp(x: Value) -> Value:
    # MNN's EXP clips its argument to ±87, so that it never comes to zero or infinity.
    return unary("SQUARE", unary("EXP", x * 0.5))


def log1p(x: Value) -> Value:
    # MNN's LOG1P adds 1 first, which loses a small x.
    return select(absolute(x) < 0.5, unary("ATANH", x / (x + 2)) * 2, unary("LOG", x + 1))


def absolute(x: Value) -> Value:
    # MNN's ABS takes an integer through float32.
    return unary("ABS", x) if x.is_float else select(x < 0, 0 - x, x)


def equal(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return 1 - unequal(a, b) if a.is_float else binary("EQUAL", a, b)  # MNN's EQUAL finds NaN equal to anything


def unequal(a: Operand, b: Operand) -> Value:
    return binary("NOTEQUAL", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return binary("MAXIMUM", a, b) if a.is_float else select(a > b, a, b)  # MNN's op rounds an integer to float32


def minimum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return binary("MINIMUM", a, b) if a.is_float else select(a > b, b, a)


def exact_product(a: Operand, b: Operand) -> Value:
    """Of integers, whenever the result fits 32 bits. x86 and OpenCL multiply them as float32.

    With a = 4096 a1 + a0, and b likewise, no product here has more than 24 significant bits.
    """
    a, b = alike(a, b)
    if a.is_constant and b.is_constant and (product := a * b).is_constant:
        return product
    a, b = (b, a) if a.is_constant else (a, b)
    if b.is_constant and np.abs(b.array).max() < _LIMB:
        return _small_multiple(a, b)
    (a1, a0), (b1, b0) = _limbs(a), _limbs(b)
    return a0 * b0 + (a1 * b + a0 * b1) * _LIMB


def _small_multiple(x: Value, factor: Value) -> Value:
    if x.is_constant and np.abs(x.array).max() < _LIMB:
        return x * factor
    high, low = _limbs(x)
    return low * factor + high * factor * _LIMB


def _limbs(x: Value) -> tuple[Value, Value]:
    high = x / _LIMB
    return high, x - high * _LIMB


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    """`condition` holds 0 or 1."""
    yes, no = alike(yes, no)
    shape = broadcast(condition.shape, yes.shape, no.shape)
    if condition.number is not None and shape is not None and (yes if condition.number else no).shape == shape:
        chosen = yes if condition.number else no
        if None not in shape:
            return chosen
    if not yes.is_float and any(x.is_data for x in (condition, yes, no)):  # OpenCL would select them as floats
        return _small_multiple(yes - no, condition) + no
    if 1 not in (yes.size, no.size):  # MNN broadcasts `no` only when it has to broadcast `yes`
        no = stretched(no, yes)
    # OpenCL misreads an operand that has the size of the result, but not its rank.
    operands = [unsqueeze(x, range(len(shape) - x.rank)) if shape and x.size != 1 else x for x in (condition, yes, no)]
    return emit(OpType.Select, operands, None, shape, is_float=yes.is_float, fold=np.where)


def to_float(x: Value) -> Value:
    return x if x.is_float else _cast(x, DataType.DT_FLOAT)


def to_int(x: Value) -> Value:
    return _cast(x, DataType.DT_INT32) if x.is_float else x


def _cast(x: Value, to: DataType) -> Value:
    return emit(OpType.Cast, [x], t.CastParam(dstT=to), x.shape, is_float=not x.is_float, fold=np.asarray)


def reduce(operation: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    if not axes:
        return x
    axes = sorted({x.axis(axis) for axis in axes})
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keep or axis not in axes]

    def fold(array: Array) -> Any:
        return _REDUCTION_FOLDS[operation](array, tuple(axes), keepdims=keep)

    if x.size == 0 and operation in ("MAXIMUM", "MINIMUM", "MEAN"):
        raise Refusal("its input is always empty")
    if x.is_data and len(axes) == 1 and not reduction_is_portable(x.rank, axes[0], keep):
        if reduction_is_portable(x.rank, axes[0], keeps_axis=True):
            return squeeze(reduce(operation, x, axes), axes)
        (axis,) = axes
        outer, inner = shape_of(x, 0, axis), shape_of(x, axis + 1)
        rows = reshape(x, vector(-1, length(x, axis), reduce("PROD", inner, [0])))
        return replace(reshape(reduce(operation, rows, [1]), vector(outer, *[1] * keep, inner)), shape=tuple(shape))
    main = t.ReductionParam(operation=t.ReductionType[operation], dim=axes, keepDims=keep)
    return emit(OpType.Reduction, [x], main, shape, fold=fold)


def softmax(x: Value, axis: int) -> Value:
    if x.shape is not None and not softmax_is_portable(x.rank, axis := x.axis(axis)):
        return move_axis(softmax(move_axis(x, axis, -1), -1), -1, axis)
    return emit(OpType.Softmax, [x], t.Axis(axis=axis), x.shape)


def layer_norm(x: Value, main: t.LayerNorm) -> Value:
    axes = len(main.axis or ())
    if x.shape is None or norm_is_portable(x.rank, axes):
        return emit(OpType.LayerNorm, [x], main, x.shape)
    main.axis = [-1]
    rows = reshape(x, vector(1, -1, reduce("PROD", shape_of(x, -axes), [0])))
    return replace(reshape(emit(OpType.LayerNorm, [rows], main, rows.shape), shape_of(x)), shape=x.shape)


def running_sum(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    main = t.CumSum(exclusive=exclusive, reverse=reverse)
    return emit(OpType.CumSum, [x, constant(x.axis(axis))], main, x.shape)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """Both operands have at least two dimensions."""
    floats_only(a, b)
    shape = None
    if a.shape is not None and b.shape is not None:
        batch = broadcast(a.shape[:-2], b.shape[:-2]) or ()
        shape = (*batch, a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
        # MNN pairs the matrices off in order whenever both operands have equally many.
        if _is_partly_broadcast(a.shape[:-2], batch) or _is_partly_broadcast(b.shape[:-2], batch):
            a, b = expand(a, vector(shape_of(b, 0, -2), 1, 1)), expand(b, vector(shape_of(a, 0, -2), 1, 1))
    return emit(OpType.MatMul, [a, b], t.MatMul(transposeA=transpose_a, transposeB=transpose_b), shape)


def _is_partly_broadcast(own: Shape, joint: Shape) -> bool:
    pairs = zip((1,) * (len(joint) - len(own)) + own, joint, strict=True)
    return any(dim != 1 for dim in own) and any(dim == 1 and other != 1 for dim, other in pairs)


def packed(op_type: OpType, inputs: Sequence[Value], main: Any, shape: Sequence[Any]) -> Value:
    """An op that takes its first input, and gives its output, in the NC4HW4 layout."""
    floats_only(inputs[0])
    plain, channels_packed = t.MNN_DATA_FORMAT.NCHW, t.MNN_DATA_FORMAT.NC4HW4
    x = emit(OpType.ConvertTensor, inputs[:1], t.TensorConvertInfo(source=plain, dest=channels_packed), inputs[0].shape)
    y = emit(op_type, [x, *inputs[1:]], main, shape)
    return emit(OpType.ConvertTensor, [y], t.TensorConvertInfo(source=channels_packed, dest=plain), shape)
