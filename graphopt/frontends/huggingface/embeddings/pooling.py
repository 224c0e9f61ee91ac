"""From the last hidden states to the one vector of a text: pooling, and the modules after it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.embeddings.modules import Dense, Modules
from graphopt.frontends.huggingface.layers import Layers, channels_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import rectified
from graphopt.graph.ops.arrange import concat, cut, length, reshape
from graphopt.graph.ops.compute import minimum, reduce, to_float, unary
from graphopt.inference.base import INT_MAX
from graphopt.mnn import tables as t
from graphopt.storage.payload import Payload, Zeros

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": partial(unary, "TANH"),
    "ReLU": rectified,
    "GELU": partial(unary, "GELU_STANDARD"),
    "Sigmoid": partial(unary, "SIGMOID"),
    "SiLU": lambda x: x * unary("SIGMOID", x),
}
_EPSILON = 1e-20  # only so that a vector of zeros stays one


def sentence_vector(
    layers: Layers, states: Tensor, positions: Tensor, modules: Modules, skipped: int, tensors: Mapping[Path, Tensors]
) -> Tensor:
    """[1, dimensions], of `states` that are [1, tokens, hidden size]. The first `skipped` tokens take no part.

    `tensors` are those of each Dense module, by its folder.
    """
    layers.place_name = "/pooling"
    if skipped:
        first = minimum(length(states, 1) - 1, skipped)
        states, positions = cut(states, 1, first, INT_MAX), cut(positions, 0, first, INT_MAX)
    hidden = states.dims[2]
    assert isinstance(hidden, int)
    pooled = concat([_pooled(mode, states, positions) for mode in modules.pooling], 2)
    x = layers.hold(pooled, hidden * len(modules.pooling))
    for number, module in enumerate(modules.after_pooling):
        layers.place_name = f"/modules.{number}"
        x = _dense(layers, x, module, tensors[module.folder]) if isinstance(module, Dense) else _normalized(layers, x)
    return cut(x, 1, 0, modules.dimensions or INT_MAX)


def _pooled(mode: str, states: Tensor, positions: Tensor) -> Tensor:
    """Each is made of means, since a sum over many tokens may not fit float16."""
    tokens = length(states, 1)
    match mode:
        case "cls":
            return cut(states, 1, 0, 1)
        case "lasttoken":
            return cut(states, 1, tokens - 1, tokens)
        case "max":
            return reduce("MAXIMUM", states, [1])
        case "mean":
            return reduce("MEAN", states, [1])
        case "mean_sqrt_len_tokens":
            return reduce("MEAN", states, [1]) * unary("SQRT", to_float(tokens))
    weights = reshape(to_float(positions + 1) / to_float(tokens), [1, -1, 1])
    return reduce("MEAN", states * weights, [1]) / reduce("MEAN", weights, [1])


def _dense(layers: Layers, x: Tensor, module: Dense, tensors: Tensors) -> Tensor:
    inputs, name = channels_of(x), layers.place_name
    layer = tensors.linear("linear", module.outputs, inputs, module.has_bias)
    y = _ACTIVATIONS[module.activation](layers.dense(x, layer, f"{name}/Linear"))
    if not module.has_residual:
        return y
    if inputs != module.outputs:
        x = layers.dense(x, tensors.linear("residual", module.outputs, inputs), f"{name}/residual/Linear")
    return y + x


def _normalized(layers: Layers, x: Tensor) -> Tensor:
    """To a length of 1. An RMS norm sums its squares in float32, where plain ops could overflow float16."""
    size = channels_of(x)
    gamma = Payload.of(np.full(size, 1 / math.sqrt(size)), np.float32)
    norm = t.LayerNorm(axis=[-1], epsilon=_EPSILON, gamma=gamma, beta=Zeros(4 * size), useRMSNorm=True)
    return layers.add_and_norm(x, None, norm)[1]
