"""What survives float16 arithmetic, in which MNN narrows every weight and constant, however it is stored."""

import math

import numpy as np
from numpy.typing import ArrayLike

from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array, Values
from graphopt.mnn.weights import Weights

FLOAT16_MAX = 65504.0
SMALLEST_NORMAL, SMALLEST_SUBNORMAL = 2.0**-14, 2.0**-24
# Under the smallest normal, 6.1e-5, numbers are 2**-24 apart, so rounding costs each this much.
SUBNORMAL_ERROR = SMALLEST_SUBNORMAL / math.sqrt(12)
# Twice the most that rounding costs a normal number, and five times what it usually does.
_MEASURABLE = 2.0**-10
_WINOGRAD_GAIN = 25


def inner_gain(op: Op) -> float:
    """Winograd's transforms make a convolution's inputs about this much larger, and its weights as much smaller."""
    weights = Weights.of(op) if op.type == OpType.Convolution else None
    if weights is None or weights.area == 1:
        return 1
    steps = weights.common.strideX, weights.common.strideY, weights.common.dilateX, weights.common.dilateY
    return _WINOGRAD_GAIN if max(steps) == 1 else 1


def fits(values: ArrayLike) -> bool:
    return bool((np.abs(values) <= FLOAT16_MAX).all())


def survives(factors: ArrayLike) -> bool:
    """Whether float16 keeps each of these to the precision that it usually has."""
    exact = np.asarray(factors, np.float64)
    return fits(exact) and bool((np.abs(exact.astype(np.float16) - exact) <= _MEASURABLE * np.abs(exact)).all())


def magnitudes(weights: Values, rows: int, columns: int) -> tuple[Array, Array]:
    """The mean square and the largest size in each cell, when the weights are cut into `rows` by `columns`."""
    squares, peaks = np.empty((2, rows, columns), np.float32)
    for done, chunk in weights.rows(rows):
        cells = chunk.reshape(-1, columns, weights.size // rows // columns)
        squares[done : done + len(cells)] = np.einsum("rcv,rcv->rc", cells, cells) / cells.shape[2]
        peaks[done : done + len(cells)] = np.maximum(cells.max(2), -cells.min(2))
    return squares, peaks


def may_underflow(squares: Array, factors: Array) -> bool:
    """A quick bound on `underflow_error`, which settles most folds."""
    return bool(math.sqrt(squares.min()) * np.abs(factors).min() * _MEASURABLE < SUBNORMAL_ERROR)


def underflow_error(squares: Array, factors: Array | float = 1.0) -> Array:
    """For each output channel, the relative error that the subnormals add to its weights once they are scaled.

    `squares` is the mean square of the weights, [outputs, inputs], and `factors` broadcasts over it. The error is taken
    back through the factors, since an input that is scaled down is large, and counts as much as any other.
    """
    with np.errstate(all="ignore"):
        errors = np.minimum(np.square(SUBNORMAL_ERROR / np.abs(factors)), squares)  # none loses more than itself
        return np.asarray(np.nan_to_num(np.sqrt(np.where(factors == 0, 0, errors).sum(1) / squares.sum(1))))


def underflows(before: Array, after: Array) -> Array:
    """For each output channel, whether its `underflow_error` has become measurably worse."""
    return np.asarray(after > np.maximum(_MEASURABLE, 2 * before))
