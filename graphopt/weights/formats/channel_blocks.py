"""The layout of a vec4 folder: weights in 4x4 blocks of channels and biases in fours, all padded with zeros."""

import numpy as np

from graphopt.errors import FormatError
from graphopt.mnn.values import Array
from graphopt.weights.arrays import rearranged
from graphopt.weights.tensors import LazyTensor, Shape


def _as_kernel(shape: Shape) -> Shape:
    """A dense layer is a 1x1 convolution, and a 1-D convolution is one row high."""
    return (*shape[:2], *(1,) * (4 - len(shape)), *shape[2:])


def block_shape(name: str, shape: Shape) -> Shape:
    if not 1 <= len(shape) <= 4:
        raise FormatError(f"'{name}' has the shape {list(shape)}, which is not that of a kernel or a bias")
    if len(shape) == 1:
        return (shape[0] + -shape[0] % 4,)
    outputs, inputs, height, width = _as_kernel(shape)
    return -(-outputs // 4), height, width, -(-inputs // 4), 4, 4


def in_blocks(name: str, tensor: LazyTensor) -> LazyTensor:
    shape = block_shape(name, tensor.shape)

    def pack(array: Array) -> Array:
        if array.ndim == 1:
            return np.pad(array, (0, -array.size % 4))
        kernel = array.reshape(_as_kernel(array.shape))
        padded = np.pad(kernel, [(0, -kernel.shape[0] % 4), (0, -kernel.shape[1] % 4), (0, 0), (0, 0)])
        return padded.reshape(shape[0], 4, shape[3], 4, shape[1], shape[2]).transpose(0, 4, 5, 2, 1, 3)

    return rearranged(tensor, shape, pack)


def from_blocks(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    def unpack(array: Array) -> Array:
        if array.ndim == 1:
            return array[: shape[0]]
        rows, height, width, columns, _, _ = array.shape
        return array.transpose(0, 4, 3, 5, 1, 2).reshape(4 * rows, 4 * columns, height, width)[: shape[0], : shape[1]]

    return rearranged(tensor, shape, unpack)
