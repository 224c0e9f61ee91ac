"""Decode weights to numbers, a range at a time. docs/format.md describes the encodings."""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt.errors import FormatError
from graphopt.mnn.bits import unpack
from graphopt.mnn.encodings import Idst, index_bits, is_old_int8, packed_header, read_dims, stored_count
from graphopt.mnn.records import BLOB_TYPES, Record, Segment, segments, size_of
from graphopt.mnn.tables import Blob, Convolution2D, IDSTQuan, ScaleStorageType
from graphopt.storage.payload import Payload

Array = NDArray[Any]

# About 1 MiB of float32, which stays in the processor's cache through several operations.
CHUNK_VALUES = 1 << 18
# Sparse data can claim any dense size. MNN counts elements in 32 bits.
_MAX_DENSE = 2**31 - 1


@dataclass(frozen=True)
class Values:
    """A flat tensor that is decoded on demand."""

    size: int
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]  # the values from `start` up to `stop`

    def chunks(self, multiple_of: int = 1) -> Iterator[Array]:
        step = max(1, CHUNK_VALUES // multiple_of) * multiple_of
        return (self.read(start, min(start + step, self.size)) for start in range(0, self.size, step))

    def rows(self, count: int) -> Iterator[tuple[int, Array]]:
        """As a matrix of `count` rows: chunks of whole rows, each after the number of its first."""
        done = 0
        for chunk in self.chunks(self.size // count):
            yield done, chunk.reshape(-1, self.size // count)
            done += chunk.size * count // self.size

    def array(self) -> Array:
        result = np.empty(self.size, self.dtype)
        at = 0
        for chunk in self.chunks():
            result[at : at + chunk.size] = chunk
            at += chunk.size
        return result


def array_values(array: Array) -> Values:
    flat = array.ravel()
    return Values(flat.size, flat.dtype, lambda start, stop: flat[start:stop])


def stored_values(payload: Payload, dtype: str) -> Values:
    """The elements of a payload. Both 16-bit float types come out as float32."""
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)

    def read(start: int, stop: int) -> Array:
        raw = payload.slice(start * stored.itemsize, (stop - start) * stored.itemsize).array(stored)
        if dtype == "bfloat16":
            return (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.astype(np.float32) if dtype == "float16" else raw

    decoded = np.dtype(np.float32) if dtype.endswith("float16") else stored
    return Values(payload.nbytes // stored.itemsize, decoded, read)


def segment_values(segment: Segment) -> Values:
    assert segment.payload is not None
    table = segment.owner
    if isinstance(table, Blob) and table.dataType in BLOB_TYPES:
        return stored_values(segment.payload, BLOB_TYPES[table.dataType].dtype)
    code = next(field.code for field in table.FIELDS if field.name == segment.field)
    return stored_values(
        segment.payload, "float16" if code == "H" else np.dtype(code).name
    )  # only scales are stored so


def main_values(record: Record) -> Values:
    """A convolution's weights, or the largest vector of any other record."""
    if isinstance(record.table, Convolution2D) and record.table.quanParameter:
        return convolution_weights(record.table)
    return segment_values(max(record.segments, key=lambda segment: segment.nbytes))


def convolution_weights(conv: Convolution2D) -> Values:
    """The weights as float32, as the runtime computes with them. Raises FormatError if they are inconsistent."""
    quan = conv.quanParameter
    data = conv.weight if quan is None else quan.buffer
    if quan and quan.index is not None:
        return _sparse_floats(conv, quan)
    if data is None or not data.nbytes:
        raise FormatError("it has no weights")
    if quan is None or quan.type == Idst.FLOAT16:
        return stored_values(data, "float32" if quan is None else "float16")
    levels = integer_levels(conv)
    grid = grid_of(conv, levels.size)
    group = levels.size // grid.groups

    def read(start: int, stop: int) -> Array:
        first, last = start // group, -(-stop // group)
        scales, offsets = grid.read(first, last)
        weights = levels.read(start, stop).astype(np.float32)
        if start % group or stop % group:
            which = np.arange(start, stop) // group - first
            return np.asarray(weights * scales[which] + offsets[which])
        grouped = weights.reshape(-1, group)
        grouped *= scales[:, None]
        grouped += offsets[:, None]
        return weights

    return Values(levels.size, np.dtype(np.float32), read)


@dataclass(frozen=True)
class StoredGrid:
    """weight = level * scale + offset, for each of `groups` equal runs of the flat weights."""

    groups: int
    asymmetric: bool
    read: Callable[[int, int], tuple[Array, Array]]  # the scales and offsets of a range of groups


def _alpha(conv: Convolution2D, quan: IDSTQuan) -> Values:
    payload = segments(conv)[1].payload
    if payload is None or not payload.nbytes:
        raise FormatError("its quantised weights have no scales")
    return stored_values(payload, "float16" if quan.scaleStorage == ScaleStorageType.FP16 else "float32")


def grid_of(conv: Convolution2D, count: int) -> StoredGrid:
    quan = conv.quanParameter
    assert quan is not None
    alpha = _alpha(conv, quan)
    asymmetric = quan.readType != 0 or is_old_int8(quan)
    factor = np.float32(1 if is_old_int8(quan) or quan.has_scaleInt else quan.quantScale)
    groups, spare = divmod(alpha.size, 2 if asymmetric else 1)
    if spare or not count or count % groups:
        raise FormatError(f"its {count:,} weights do not divide evenly among its {alpha.size:,} scale values")

    def read(first: int, last: int) -> tuple[Array, Array]:
        if not asymmetric:
            return alpha.read(first, last) * factor, np.zeros(last - first, np.float32)
        offsets, scales = alpha.read(2 * first, 2 * last).reshape(-1, 2).T
        if quan.aMin <= 0:  # the stored offset is then the weight at the lowest level
            offsets = offsets - np.float32(quan.aMin or -128) * scales
        return scales * factor, offsets * factor

    return StoredGrid(groups, asymmetric, read)


def integer_levels(conv: Convolution2D) -> Values:
    """The int8 values of quantised weights, before scaling."""
    quan = conv.quanParameter
    assert quan is not None and quan.buffer is not None
    buffer = quan.buffer
    if quan.type == Idst.RAW_INT8:
        return stored_values(buffer, "int8")
    if quan.type == Idst.SPARSE_PACKED:
        whole = cache(lambda: _sparse_levels(conv, quan))
        return Values(stored_count(conv) or 0, np.dtype(np.int8), lambda start, stop: whole()[start:stop])
    if quan.type != Idst.PACKED:
        raise FormatError(f"its weights have the unknown encoding {quan.type}")
    header = packed_header(quan)
    if header is None or header.nbytes + header.stream_bytes > buffer.nbytes:
        raise FormatError("its packed weights are cut short, or their header is damaged")
    bits, table = header.bits, np.sort(np.frombuffer(header.table, np.int8))
    is_linear = np.array_equal(table, np.arange(1 << bits) - (1 << bits - 1))

    def read(start: int, stop: int) -> Array:
        first = start - start % 8  # eight values always end on a byte
        data = buffer.slice(header.nbytes + first * bits // 8, ((stop - first) * bits + 7) // 8).array(np.uint8)
        indexes = unpack(data, bits, stop - first)[start - first :]
        return (indexes - np.uint8(1 << bits - 1)).view(np.int8) if is_linear else _look_up(table, indexes)

    return Values(header.weights, np.dtype(np.int8), read)


def _look_up(table: Array, indexes: Array) -> Array:
    if indexes.max(initial=0) >= table.size:
        raise FormatError("its packed weights point past the end of their table")
    return table[indexes]


def _sparse_levels(conv: Convolution2D, quan: IDSTQuan) -> Array:
    start = read_dims(quan)
    assert quan.buffer is not None
    data = quan.buffer.array(np.uint8)
    damaged = FormatError("its sparse weights are cut short or damaged")
    if start is None or start[2] + 5 > data.size or not 0 < math.prod(start[0]) <= _MAX_DENSE:
        raise damaged
    dims, _, at = start
    entries, step_bits = struct.unpack_from("<IB", data.data, at)
    steps_end = at + 5 + (entries * step_bits + 7) // 8
    if not 1 <= step_bits <= 8 or steps_end >= data.size:
        raise damaged
    table_end = steps_end + 1 + (int(data[steps_end]) or 256)
    bits = index_bits(table_end - steps_end - 1)
    if table_end + (entries * bits + 7) // 8 > data.size:
        raise damaged
    positions = np.cumsum(unpack(data[at + 5 : steps_end], step_bits, entries), dtype=np.int64)
    levels = np.zeros((dims[0], math.prod(dims[1:])), np.int8)
    if entries and positions[-1] >= levels.size:
        raise damaged
    alpha = _alpha(conv, quan)
    if alpha.size == 2 * dims[0]:  # each row is filled with the level that is nearest to a weight of 0
        lowest, scales = alpha.array().reshape(-1, 2).T
        with np.errstate(all="ignore"):
            steps_to_zero = np.where(scales > 1e-6, -lowest / scales, 0)
            rounded = np.trunc(steps_to_zero + np.copysign(0.5, steps_to_zero)).astype(np.int64)
        levels[:] = (rounded - (1 << bits - 1)).astype(np.int8)[:, None]
    table = np.unique(data[steps_end + 1 : table_end].view(np.int8))
    levels.ravel()[positions] = _look_up(table, unpack(data[table_end:], bits, entries))
    return levels.ravel()


def _sparse_floats(conv: Convolution2D, quan: IDSTQuan) -> Values:
    assert quan.index is not None
    index, nonzero = quan.index, _alpha(conv, quan)
    if nonzero.size != size_of(index) // 4 or quan.weightSize > _MAX_DENSE:
        raise FormatError("its sparse weights and their positions differ in number")

    @cache
    def whole() -> Array:
        positions = index.array(np.uint32)
        if positions.max(initial=0) >= quan.weightSize:
            raise FormatError("a position of its sparse weights is out of range")
        dense = np.zeros(quan.weightSize, np.float32)
        dense[positions] = nonzero.array()
        return dense

    return Values(quan.weightSize, np.dtype(np.float32), lambda start, stop: whole()[start:stop])
