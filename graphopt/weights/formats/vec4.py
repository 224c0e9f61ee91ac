"""A raw folder for shaders: weights in 4x4 blocks of channels and biases in fours, all padded with zeros."""

from pathlib import Path

import numpy as np

from graphopt.errors import FormatError, UnsupportedError
from graphopt.mnn.values import Array
from graphopt.weights.arrays import rearranged
from graphopt.weights.destination import Destination
from graphopt.weights.formats.raw import RawFile, layer_entries, write_folder
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import LazyTensor, Shape, TensorSet


def _as_kernel(shape: Shape) -> Shape:
    """A dense layer is a 1x1 convolution, and a 1-D convolution is one row high."""
    return (*shape[:2], *(1,) * (4 - len(shape)), *shape[2:])


def packed_shape(name: str, shape: Shape) -> Shape:
    if not 1 <= len(shape) <= 4:
        raise FormatError(f"'{name}' has the shape {list(shape)}, which is not that of a kernel or a bias")
    if len(shape) == 1:
        return (shape[0] + -shape[0] % 4,)
    outputs, inputs, height, width = _as_kernel(shape)
    return -(-outputs // 4), height, width, -(-inputs // 4), 4, 4


def _packed(name: str, tensor: LazyTensor) -> LazyTensor:
    shape = packed_shape(name, tensor.shape)

    def pack(array: Array) -> Array:
        if array.ndim == 1:
            return np.pad(array, (0, -array.size % 4))
        kernel = array.reshape(_as_kernel(array.shape))
        padded = np.pad(kernel, [(0, -kernel.shape[0] % 4), (0, -kernel.shape[1] % 4), (0, 0), (0, 0)])
        return padded.reshape(shape[0], 4, shape[3], 4, shape[1], shape[2]).transpose(0, 4, 5, 2, 1, 3)

    return rearranged(tensor, shape, pack)


def unpacked(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    def unpack(array: Array) -> Array:
        if array.ndim == 1:
            return array[: shape[0]]
        rows, height, width, columns, _, _ = array.shape
        return array.transpose(0, 4, 3, 5, 1, 2).reshape(4 * rows, 4 * columns, height, width)[: shape[0], : shape[1]]

    return rearranged(tensor, shape, unpack)


def keep_what_fits(source: TensorSet, *, chosen: bool) -> None:
    """Drop all but the plain convolutions. If the user has `chosen` anything else, that is an error."""
    reasons = dict.fromkeys(source.tensors, "it is not part of a convolution")
    fitting = []
    for layer in source.layers:
        bias = source.tensors[layer.bias] if layer.bias else None
        if len(source.tensors[layer.weight].shape) > 4 or (bias and bias.shape != (layer.outputs,)):
            layer = layer._replace(special_case="its shape is not that of a 2-D convolution")
        if layer.special_case:
            reasons |= {name: layer.special_case for name in (layer.weight, layer.bias) if name}
        else:
            fitting.append(layer)
    kept = {name for layer in fitting for name in (layer.weight, layer.bias)}
    dropped = [LeftOut(name, reason) for name, reason in reasons.items() if name not in kept]
    if dropped and (chosen or not fitting):
        raise UnsupportedError(f"{source.name}: vec4 cannot hold '{dropped[0].name}': {dropped[0].reason}")
    source.tensors = {name: tensor for name, tensor in source.tensors.items() if name in kept}
    source.layers = fitting
    source.left_out += dropped


def write(source: TensorSet, destination: Destination) -> list[Path]:
    entries = [RawFile(name, shape, _packed(name, tensor)) for name, shape, tensor in layer_entries(source)]
    return write_folder(source, "vec4", entries, destination)
