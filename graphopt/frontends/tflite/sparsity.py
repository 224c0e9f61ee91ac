"""Expand a sparse tensor."""

import math

import numpy as np

from graphopt.errors import FormatError, LimitError
from graphopt.frontends.tflite import tables as t
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Table

_MAX_ELEMENTS = 1 << 26
_INDEX_TYPES = {t.Int32Vector: "int32", t.Uint16Vector: "uint16", t.Uint8Vector: "uint8"}


def densified(tensor: t.TensorDef, data: Payload, itemsize: int) -> Payload:
    shape = tensor.shape or []
    if math.prod(shape) > _MAX_ELEMENTS:
        raise LimitError(f"the sparse tensor '{tensor.name}' has more than {_MAX_ELEMENTS:,} elements")
    places = _places(shape, tensor.sparsity or t.SparsityParameters())
    if places is None or places.size * itemsize != data.nbytes:
        raise FormatError(f"the indices of the sparse tensor '{tensor.name}' do not fit its shape or its values")
    dense = np.zeros(math.prod(shape), f"u{itemsize}")
    dense[places] = data.array(dense.dtype)
    return Payload.of(dense, dense.dtype)


def _places(shape: list[int], sparsity: t.SparsityParameters) -> Array | None:
    """Where each stored value goes in the flat tensor. None if the description is not sound."""
    order, blocked, levels = sparsity.traversal_order or [], sparsity.block_map or [], sparsity.dim_metadata or []
    rank = len(shape)
    if len(levels) != len(order) or sorted(order) != list(range(rank + len(blocked))) or 0 in shape:
        return None
    sizes, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)].dense_size
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            return None
        sizes.append(block)
        steps.append(steps[axis])
        sizes[axis] //= block
        steps[axis] *= block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.format == t.DimensionType.DENSE:
            if level.dense_size != sizes[axis]:
                return None
            places = np.add.outer(places, np.arange(sizes[axis]) * steps[axis]).ravel()
            continue
        segments, indices = _integers(level.array_segments), _integers(level.array_indices)
        counts = np.diff(segments)
        if counts.size != places.size or counts.sum() != indices.size or segments[:1].any():
            return None
        if ((counts < 0) | (counts > sizes[axis])).any() or ((indices < 0) | (indices >= sizes[axis])).any():
            return None
        places = places.repeat(counts) + indices * steps[axis]
    return places


def _integers(vector: Table | None) -> Array:
    if not isinstance(vector, t.Int32Vector | t.Uint16Vector | t.Uint8Vector) or vector.values is None:
        return np.zeros(0, np.int64)
    return vector.values.array(_INDEX_TYPES[type(vector)]).astype(np.int64)
