"""A network as a chain of dense layers and GRUs, which is all that the NEON text can describe."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphopt.errors import UnsupportedError, option
from graphopt.mnn.values import Array
from graphopt.weights.arrays import array_of, stored_as
from graphopt.weights.tensors import TensorSet

ACTIVATIONS = ("none", "relu", "tanh", "sigmoid", "softmax", "log-softmax")  # in the order of their numbers


@dataclass
class Stage:
    name: str
    inputs: int
    outputs: int
    is_gru: bool
    activation: str | None  # None if the source does not say
    # Dense: the matrix [out, in], then the bias. GRU: the input matrices, the recurrent matrices, the input biases
    # and the recurrent biases, each for the gates z, r and n.
    parts: Callable[[], list[Array]]


def cannot_hold(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"the NEON text cannot hold '{name}': {reason}; choose layers with {option('layers')}")


def floats(source: TensorSet, name: str | None, size: int = 0) -> Array:
    """A tensor as float32. An absent bias is `size` zeros."""
    if name is None:
        return np.zeros(size, np.float32)
    return stored_as(array_of(source.tensors[name]), "float32", f"'{name}' of {source.name}")


def dense_stage(source: TensorSet, name: str, weight: str, bias: str | None) -> Stage:
    shape = source.tensors[weight].shape
    if len(shape) < 2 or any(size != 1 for size in shape[2:]) or 0 in shape:
        raise cannot_hold(name, f"its weights, {list(shape)}, are not a matrix or a 1x1 kernel")
    outputs, inputs = shape[:2]
    if bias and source.tensors[bias].size != outputs:
        raise cannot_hold(name, f"it has {outputs} outputs, but a bias of {source.tensors[bias].size}")

    def parts() -> list[Array]:
        return [floats(source, weight).reshape(outputs, inputs), floats(source, bias, outputs).ravel()]

    return Stage(name, inputs, outputs, False, None, parts)
