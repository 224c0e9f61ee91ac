"""MNN's ops that compute, each as a function on tensors."""

import math
from collections.abc import Sequence

import numpy as np

from graphopt.compat.shapes import (
    RANK_THAT_VULKAN_DECLINES,
    norm_is_portable,
    reduction_is_portable,
    softmax_is_portable,
    softmax_may_overflow,
    softmax_may_race,
)
from graphopt.errors import Refusal
from graphopt.graph.op_graph import Operand, Tensor
from graphopt.graph.ops.arrange import (
    concat,
    convert,
    cut,
    expand,
    fill,
    length,
    literal,
    move_axis,
    reshape,
    shape_of,
    squeeze,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import as_tensors, binary, broadcast_shape, constant, emit, stretched
from graphopt.inference.sizes import Shape
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import DataType, OpType
from graphopt.wire.flatbuf.table import Table

EXACT_IN_FLOAT = 2**24
EXACT_IN_HALF = 2**11
LIMB = 1 << 12


def floats_only(*values: Tensor) -> None:
    if any(value.dtype not in (None, "float32") for value in values):
        raise Refusal("MNN computes it only on floats")


def unary(operation: str, x: Tensor) -> Tensor:
    if not x.is_float and operation in ("NEG", "SQUARE"):  # GPUs would take these through float32
        return 0 - x if operation == "NEG" else exact_product(x, x)
    if operation != "SIGN":
        floats_only(x)
    return emit(OpType.UnaryOp, [x], t.UnaryOp(opType=t.UnaryOpOperation[operation]))


def exp(x: Tensor) -> Tensor:
    # MNN's EXP clips its argument to ±87, so that it never comes to zero or infinity.
    return unary("SQUARE", unary("EXP", x * 0.5))


def log1p(x: Tensor) -> Tensor:
    # MNN's LOG1P adds 1 first, which loses a small x.
    return select(absolute(x) < 0.5, unary("ATANH", x / (x + 2)) * 2, unary("LOG", x + 1))


def absolute(x: Tensor) -> Tensor:
    # MNN's ABS takes an integer through float32.
    return unary("ABS", x) if x.is_float else select(x < 0, 0 - x, x)


def round_to_even(x: Tensor) -> Tensor:
    away = unary("ROUND", x)  # takes a half away from zero
    return select(equal(absolute(away - x), 0.5), unary("ROUND", x * 0.5) * 2, away)


def round_to_format(x: Tensor, digits: int, lowest: int, largest: float) -> Tensor:
    """To a narrower float: one with so many binary digits after the point, and `lowest` as its lowest exponent.

    Next to a power of two the logarithm may give either exponent, and both round to that power.
    """
    size = absolute(x) + to_float(equal(x, 0))
    exponent = clamp(unary("FLOOR", unary("LOG", size) / math.log(2)), lowest, math.floor(math.log2(largest)))
    unit = binary("POW", 2, exponent)
    steps = 1 << digits
    rounded = round_to_even(x / unit * steps) / steps * unit
    return rounded * binary("POW", 2, to_float(absolute(rounded) > largest) * 128)  # infinite beyond it


def equal(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensors(a, b)
    return 1 - unequal(a, b) if a.is_float else binary("EQUAL", a, b)  # MNN's EQUAL finds NaN equal to anything


def unequal(a: Operand, b: Operand) -> Tensor:
    return binary("NOTEQUAL", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensors(a, b)
    return binary("MAXIMUM", a, b) if a.is_float else select(a > b, a, b)  # MNN's op rounds an integer to float32


def minimum(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensors(a, b)
    return binary("MINIMUM", a, b) if a.is_float else select(a > b, b, a)


def exact_product(a: Operand, b: Operand) -> Tensor:
    """Of integers, whenever the result fits 32 bits. x86 and OpenCL multiply them as float32.

    With a = 4096 a1 + a0, and b likewise, no product here has more than 24 significant bits.
    """
    a, b = as_tensors(a, b)
    if a.is_constant and b.is_constant and (product := a * b).is_constant:
        return product
    if a.elements and b.elements:
        return _product_of_lengths(a, b)
    a, b = (b, a) if a.is_constant else (a, b)
    if b.is_constant and np.abs(b.array).max(initial=0) < LIMB:
        return _small_multiple(a, b)
    (a1, a0), (b1, b0) = _limbs(a), _limbs(b)
    return a0 * b0 + (a1 * b + a0 * b1) * LIMB


def _product_of_lengths(a: Tensor, b: Tensor) -> Tensor:
    """The CPU computes these, and its reduction is exact. Inference can follow that, as it cannot follow limbs."""
    if any(x.is_constant and np.abs(x.array).max() <= 1 for x in (a, b)):
        return a * b
    rows = [unsqueeze(stretched(x, other), [0]) for x, other in ((a, b), (b, a))]
    return reduce("PROD", concat(rows, 0), [0], keep=False)


def _small_multiple(x: Tensor, factor: Tensor) -> Tensor:
    if x.is_constant and np.abs(x.array).max(initial=0) < LIMB:
        return x * factor
    high, low = _limbs(x)
    return low * factor + high * factor * LIMB


def _limbs(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x / LIMB
    return high, x - high * LIMB


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def select(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """`condition` holds 0 or 1."""
    yes, no = as_tensors(yes, no)
    shape, chosen = broadcast_shape(condition.shape, yes.shape, no.shape), yes if condition.number else no
    if condition.number is not None and shape is not None and chosen.shape == shape:
        return chosen
    if not yes.is_float and any(x.is_data for x in (condition, yes, no)):  # OpenCL would select them as floats
        return _small_multiple(yes - no, condition) + no
    if 1 not in (yes.size, no.size):  # MNN broadcasts `no` only when it has to broadcast `yes`
        no = stretched(no, yes)
    # OpenCL misreads an operand that has the size of the result, but not its rank.
    operands = [unsqueeze(x, range(len(shape) - x.rank)) if shape and x.size != 1 else x for x in (condition, yes, no)]
    return emit(OpType.Select, operands)


def to_float(x: Tensor) -> Tensor:
    return x if x.is_float else _cast(x, DataType.DT_FLOAT)


def to_int(x: Tensor) -> Tensor:
    return _cast(x, DataType.DT_INT32) if x.is_float else x


def _cast(x: Tensor, to: DataType) -> Tensor:
    return emit(OpType.Cast, [x], t.CastParam(dstT=to))


def reduce(operation: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    if not axes:
        return x
    axes = sorted({x.axis(axis) for axis in axes})
    if x.size == 0 and operation in ("MAXIMUM", "MINIMUM", "MEAN"):
        raise Refusal("its input is always empty")
    if x.is_data and x.dtype == "int32" and operation in ("MAXIMUM", "MINIMUM"):
        extreme = _extreme_integer(operation, x, axes)
        return extreme if keep else squeeze(extreme, axes)
    if x.is_data and len(axes) == 1 and not reduction_is_portable(x.rank, axes[0], keep):
        if reduction_is_portable(x.rank, axes[0], keeps_axis=True):
            return squeeze(reduce(operation, x, axes), axes)
        (axis,) = axes
        outer, inner = shape_of(x, 0, axis), shape_of(x, axis + 1)
        rows = reshape(x, vector(-1, length(x, axis), reduce("PROD", inner, [0])))
        return reshape(reduce(operation, rows, [1]), vector(outer, *[1] * keep, inner))
    main = t.ReductionParam(operation=t.ReductionType[operation], dim=axes, keepDims=keep)
    return emit(OpType.Reduction, [x], main)


def _extreme_integer(operation: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """OpenCL finds only those of floats. So find one digit at a time, among the elements that lead so far."""
    upper = x / EXACT_IN_HALF
    top = upper / EXACT_IN_HALF
    best = reduce(operation, to_float(top), axes)
    found, loser = to_int(best), EXACT_IN_HALF * (-2.0 if operation == "MAXIMUM" else 2.0)
    for start, longer in ((top, upper), (upper, x)):
        digits = to_float(longer - start * EXACT_IN_HALF)
        best = reduce(operation, select(equal(start, found), digits, loser), axes)
        found = found * EXACT_IN_HALF + to_int(best)
    return found


def softmax(x: Tensor, axis: int) -> Tensor:
    if x.shape is not None and not softmax_is_portable(x.rank, axis := x.axis(axis)):
        return move_axis(softmax(move_axis(x, axis, -1), -1), -1, axis)
    if x.shape is not None and softmax_may_race(x.shape, axis):
        added = list(range(RANK_THAT_VULKAN_DECLINES - x.rank))
        rows = unsqueeze(move_axis(x, axis, -1), added)
        return move_axis(squeeze(softmax(rows, -1), added), -1, axis)
    if x.shape is not None and softmax_may_overflow(x.shape, axis):
        x = x - reduce("MAXIMUM", x, [axis])
    return emit(OpType.Softmax, [x], t.Axis(axis=axis))


def layer_norm(x: Tensor, main: t.LayerNorm) -> Tensor:
    """Over the last axes."""
    axes = len(main.axis or ())
    if x.shape is None or norm_is_portable(x.rank, axes):
        return emit(OpType.LayerNorm, [x], main)
    main.axis = [-1]
    rows = unsqueeze(emit(OpType.Flatten, [x], t.Flatten(axis=x.rank - axes)), [0])
    return reshape(emit(OpType.LayerNorm, [rows], main), literal(shape_of(x)))


def running_sum(x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    main = t.CumSum(exclusive=exclusive, reverse=reverse)
    axis = x.axis(axis)
    size = x.dims[axis]
    if not (x.is_float and x.is_data) or (isinstance(size, int) and size != 2):
        return emit(OpType.CumSum, [x, constant(axis)], main)
    # Vulkan is wrong along an axis of length 2, so two zeros are added for the while.
    zeros = fill(vector(shape_of(x, 0, axis), 2, shape_of(x, axis + 1)), constant(0.0))
    sums = emit(OpType.CumSum, [concat([x, zeros], axis), constant(axis)], main)
    return cut(sums, axis, 0, length(x, axis)).assume(dims=x.dims)


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Both operands have at least two dimensions."""
    floats_only(a, b)
    if a.shape is not None and b.shape is not None:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) or ()
        # MNN pairs the matrices off in order whenever both operands have equally many.
        if _is_partly_broadcast(a.shape[:-2], batch) or _is_partly_broadcast(b.shape[:-2], batch):
            a, b = expand(a, vector(shape_of(b, 0, -2), 1, 1)), expand(b, vector(shape_of(a, 0, -2), 1, 1))
    return emit(OpType.MatMul, [a, b], t.MatMul(transposeA=transpose_a, transposeB=transpose_b))


def _is_partly_broadcast(own: Shape, joint: Shape) -> bool:
    pairs = zip((1,) * (len(joint) - len(own)) + own, joint, strict=True)
    return any(dim != 1 for dim in own) and any(dim == 1 and other != 1 for dim, other in pairs)


def packed(kind: OpType, inputs: Sequence[Tensor], main: Table) -> Tensor:
    """An op that takes its first input, and gives its output, in the NC4HW4 layout."""
    floats_only(inputs[0])
    return convert(emit(kind, [convert(inputs[0], Layout.NC4HW4), *inputs[1:]], main), Layout.NCHW)
