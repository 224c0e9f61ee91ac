"""Activations, in the op variants that every back end gets right."""

import math

from graphopt.compat.clip_bounds import finite_bounds, survives_printing
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import reshape
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import (
    absolute,
    exact_product,
    exp,
    log1p,
    maximum,
    minimum,
    packed,
    reduce,
    select,
    to_float,
    unary,
)
from graphopt.graph.ops.extremes import may_be_tiny, may_be_very_low
from graphopt.inference.base import INT_MAX, INT_MIN
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def leaky(x: Tensor, slope: float) -> Tensor:
    return emit(OpType.ReLU, [x], t.Relu(slope=slope))


def rectified(x: Tensor) -> Tensor:
    # MNN's ReLU multiplies what is negative by 0, which makes NaN of minus infinity.
    return leaky(x, 0.0) if x.is_float and not may_be_very_low(x) else maximum(x, 0)


def clipped(x: Tensor, low: float, high: float) -> Tensor:
    least, most = finite_bounds(low, high)
    return emit(OpType.ReLU6, [x], t.Relu6(minValue=least, maxValue=most))


def between(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    lowest, highest = -math.inf if low is None else low.number, math.inf if high is None else high.number
    is_fixed = lowest is not None and highest is not None and lowest <= highest
    if x.is_float and (low or high) and is_fixed and all(map(survives_printing, (lowest, highest))):
        return clipped(x, lowest, highest)
    for bound, limit in ((low, maximum), (high, minimum)):
        if bound is not None:
            is_beyond = not x.is_float and bound.number is not None and not x.is_constant
            is_beyond = is_beyond and (bound.number <= INT_MIN if limit is maximum else bound.number >= INT_MAX)
            x = x if is_beyond else limit(x, reshape(bound, []) if bound.shape else bound)
    return x


def tanh_gelu(x: Tensor) -> Tensor:
    """Written so that the optimizer can fuse it into MNN's own op, which only approximates the tanh."""
    return x * 0.5 * (unary("TANH", (x + unary("SQUARE", x) * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if x.is_float and slope.number is not None:
        return leaky(x, slope.number)
    is_by_channel = slope.is_constant and slope.dims[-3:] == (slope.size, 1, 1)
    if x.is_float and is_by_channel and len(x.shape or ()) == 4:
        return packed(OpType.PReLU, [x], t.PRelu(slopeCount=slope.fixed_dims()[-3], slope=slope.payload))
    return select(x < 0, x * slope if x.is_float else exact_product(x, slope), x)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - reduce("MAXIMUM", x, [axis])
    # The largest term is 1. Summing without it keeps the digits of a log-probability near zero.
    is_peak = shifted >= 0
    others = reduce("SUM", select(is_peak, 0, exp(shifted)), [axis])
    return shifted - log1p(others + to_float(reduce("SUM", is_peak, [axis]) - 1))


def tanh(x: Tensor) -> Tensor:
    """MNN's TANH has an absolute error of 1e-7, which shows only in a tensor that is near zero as a whole."""
    if not may_be_tiny(x):
        return unary("TANH", x)
    return select(absolute(x) < 0.01, x, unary("TANH", x))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return select(x < 0, unary("EXPM1", x) * alpha, x)
