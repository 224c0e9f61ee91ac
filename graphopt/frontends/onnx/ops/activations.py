"""Activations. Those that are not here are lowered through the functions that ONNX defines them by."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.onnx.empties import axes_that_may_be_empty
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import (
    between,
    clipped,
    elu,
    leaky,
    log_softmax,
    prelu,
    rectified,
    tanh,
    tanh_gelu,
)
from graphopt.graph.ops.arrange import fill, literal, positions, reshape, shape_of
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import absolute, equal, select, softmax, to_float, unary
from graphopt.graph.ops.empties import lengthened, shortened
from graphopt.graph.ops.reductions import position_of_extreme
from graphopt.graph.ops.shapes import flatten
from graphopt.passes.legalize.gelu import is_worth_approximating


@lowers("Relu")
def relu(node: Node) -> Tensor:
    return rectified(node[0])


@lowers("LeakyRelu")
def leaky_relu(node: Node) -> Tensor:
    return leaky(node[0], node.attribute("alpha", 0.01))


@lowers("PRelu")
def parametric_relu(node: Node) -> Tensor:
    return prelu(node[0], node[1])


@lowers("Clip")
def clip(node: Node) -> Tensor:
    return between(node[0], node.given("min", 1), node.given("max", 2))


@lowers("HardSigmoid")
def hard_sigmoid(node: Node) -> Tensor:
    return clipped(node[0] * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5), 0.0, 1.0)


@lowers("HardSwish")
def hard_swish(node: Node) -> Tensor:
    return unary("HARDSWISH", node[0])


@lowers("Softplus")
def softplus(node: Node) -> Tensor:
    return unary("BNLL", node[0])


@lowers("Tanh")
def hyperbolic_tangent(node: Node) -> Tensor:
    x = node[0]
    if node.context.readers(node.proto.output[0]) == {"Add"}:  # as in GELU; a sum keeps no more digits anyway
        return unary("TANH", x)
    return tanh(x)


@lowers("Gelu")
def gelu(node: Node) -> Tensor | Lowered:
    if node.choice("approximate", "none", "tanh") == "none":
        return unary("GELU_STANDARD", node[0])
    return tanh_gelu(node[0]) if is_worth_approximating(node[0]) else node.context.expand(node)


class Activation(NamedTuple):
    """One that another op names in an attribute."""

    apply: Callable[..., Tensor]
    defaults: tuple[float, ...] = ()  # of the numbers that it takes


_NAMED = {
    "relu": Activation(rectified),
    "tanh": Activation(lambda x: unary("TANH", x)),
    "sigmoid": Activation(lambda x: unary("SIGMOID", x)),
    "softplus": Activation(lambda x: unary("BNLL", x)),
    "softsign": Activation(lambda x: x / (absolute(x) + 1)),
    "leakyrelu": Activation(leaky, (0.01,)),
    "thresholdedrelu": Activation(lambda x, alpha: select(x > alpha, x, 0), (1.0,)),
    "elu": Activation(elu, (1.0,)),
    "affine": Activation(lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": Activation(lambda x, alpha, beta: unary("TANH", x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": Activation(lambda x, alpha, beta: clipped(x * alpha + beta, 0.0, 1.0), (0.2, 0.5)),
    "clip": Activation(lambda x, low, high: between(x, constant(low), constant(high)), (-math.inf, math.inf)),
}


def activation_named(name: str) -> Activation:
    if name.lower() not in _NAMED:
        raise Refusal(f"the activation {name} is not supported")
    return _NAMED[name.lower()]


@lowers("Elu", "Selu")
def exponential(node: Node) -> Tensor:
    x, is_scaled = node[0], node.op == "Selu"
    alpha = node.attribute("alpha", float(np.float32(1.6732632423543772)) if is_scaled else 1.0)
    gamma = node.attribute("gamma", float(np.float32(1.0507009873554805)) if is_scaled else 1.0)
    return elu(x, float(alpha)) * float(gamma)


@lowers("Softmax", "LogSoftmax", "Hardmax")
def normalized_exponential(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", -1 if node.opset >= 13 else 1)
    if node.opset >= 13 or axis == -1 or x.axis(axis) == x.rank - 1:
        # Only a row with no elements goes wrong. The one that is added to it must not win.
        empty = axes_that_may_be_empty(node, [axis])
        return shortened(_along_axis(node.op, lengthened(x, empty, -math.inf), axis), empty, like=x)
    return reshape(_along_axis(node.op, flatten(x, x.axis(axis)), 1), literal(shape_of(x)))


def _along_axis(op: str, x: Tensor, axis: int) -> Tensor:
    if op == "Softmax":
        return softmax(x, axis)
    if op == "Hardmax":
        return to_float(equal(positions(x, axis), position_of_extreme(x, axis, largest=True, keep=True)))
    return log_softmax(x, axis)


@lowers("Identity")
def identity(node: Node) -> Lowered:
    return node.values


@lowers("Dropout", limits="Not in training mode")
def dropout(node: Node) -> Lowered:
    node.ignore("ratio", "seed")
    ratio, training = node.optional(1), node.optional(2)
    if training is not None and training.number != 0 and (ratio is None or ratio.number != 0):
        raise Refusal("it may be in training mode")
    return [node[0], fill(shape_of(node[0]), constant(1, is_float=node.opset < 10)) if node.wants(1) else None]
