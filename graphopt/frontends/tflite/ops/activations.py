"""Activations and normalizations."""

import functools
import math
from collections.abc import Callable

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.ops.indexing import axes_that_may_be_empty
from graphopt.frontends.tflite.quantized import is_quantized
from graphopt.frontends.tflite.value import channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import (
    clipped,
    elu,
    leaky,
    log_softmax,
    prelu,
    rectified,
    tanh,
    tanh_gelu,
)
from graphopt.graph.ops.builder import binary
from graphopt.graph.ops.compute import (
    floats_only,
    maximum,
    reduce,
    select,
    softmax,
    unary,
)
from graphopt.graph.ops.empties import lengthened, shortened
from graphopt.graph.ops.pooling import pool_axis
from graphopt.graph.ops.windows import Window
from graphopt.inference.base import INT_MAX

_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "RELU": rectified,
    "ELU": elu,
    "LOGISTIC": functools.partial(unary, "SIGMOID"),
    "HARD_SWISH": functools.partial(unary, "HARDSWISH"),
}
_SHORTEST_NORM = 1e-6


@lowers(*_FUNCTIONS)
def function(node: Node) -> Tensor:
    return _FUNCTIONS[node.op](*node.as_held(0))


@lowers(*_BOUNDS)
def bounded(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    floats_only(x)
    return clipped(x, *_BOUNDS[node.op])


@lowers("TANH")
def hyperbolic_tangent(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    return unary("TANH", x) if is_quantized(node.output_info()) else tanh(x)


@lowers("LEAKY_RELU")
def leaky_relu(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    floats_only(x)
    return leaky(x, node.options(t.LeakyReluOptions).alpha)


@lowers("PRELU")
def parametric_relu(node: Node) -> Tensor:
    x, slope = node.as_held(0, 1)
    if x.dims[1:2] == (1,) and slope.size != 1:  # the slopes may give the result more channels than `x` has
        return select(x < 0, x * slope, x)
    return prelu(x, slope)


@lowers("GELU")
def gelu(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    return tanh_gelu(x) if node.options(t.GeluOptions).approximate else unary("GELU_STANDARD", x)


@lowers("SOFTMAX", "LOG_SOFTMAX")
def normalized_exponential(node: Node) -> Tensor:
    (x,), axis = node.as_held(0), node.axis(-1)
    floats_only(x)
    if node.op == "SOFTMAX":
        x = x * node.options(t.SoftmaxOptions).beta
    empty, along_axis = axes_that_may_be_empty(node, x, [axis]), softmax if node.op == "SOFTMAX" else log_softmax
    return shortened(along_axis(lengthened(x, empty, -math.inf), axis), empty, like=x)


@lowers("L2_NORMALIZATION")
def l2_normalization(node: Node) -> Tensor:
    if node.options(t.L2NormOptions).fused_activation_function:
        raise Refusal("it has a fused activation")
    (x,) = node.as_held(0)
    return x / maximum(unary("SQRT", reduce("SUM", unary("SQUARE", x), [node.axis(-1)])), _SHORTEST_NORM)


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(node: Node) -> Tensor:
    x, options = node.in_order(0, channels_first(4)), node.options(t.LocalResponseNormalizationOptions)
    if options.radius < 0:
        raise Refusal("its radius is negative")
    radius = min(options.radius, x.dims[1] if isinstance(x.dims[1], int) else INT_MAX)
    sums = pool_axis(unary("SQUARE", x), 1, Window(2 * radius + 1).padded(2 * radius, "SAME_UPPER"), False, "SUM")
    return x / binary("POW", sums * options.alpha + options.bias, options.beta)
