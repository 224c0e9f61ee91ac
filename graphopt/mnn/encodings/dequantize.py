"""Unpack integer weights, and scale them, a range at a time."""

import math
import struct
from functools import cache

import numpy as np

from graphopt.errors import FormatError
from graphopt.mnn.encodings.bits import unpack
from graphopt.mnn.encodings.header import Header, index_bits
from graphopt.mnn.values import MAX_VALUES, Array, Values
from graphopt.storage.payload import Payload

_DAMAGED = "its sparse weights are cut short or damaged"


def dequantized(quantized: Values, stored: Values, symmetric: bool, offset_at: int, factor: float = 1) -> Values:
    """`stored` has a scale for each group. Unless `symmetric`, the weight of the value `offset_at` comes before it."""
    per_group = 1 if symmetric else 2
    group = quantized.size // (stored.size // per_group)

    def read(start: int, stop: int) -> Array:
        first, last = start // group, -(-stop // group)
        rows = stored.read(per_group * first, per_group * last).reshape(-1, per_group)
        offsets = np.zeros(len(rows), np.float32) if symmetric else rows[:, 0] - np.float32(offset_at) * rows[:, 1]
        scales, offsets = rows[:, -1] * np.float32(factor), offsets * np.float32(factor)
        weights = quantized.read(start, stop).astype(np.float32)
        if start % group or stop % group:
            which = np.arange(start, stop) // group - first
            return np.asarray(weights * scales[which] + offsets[which])
        grouped = weights.reshape(-1, group)
        grouped *= scales[:, None]
        grouped += offsets[:, None]
        return weights

    return Values(quantized.size, np.dtype(np.float32), read)


def bit_packed_values(stream: Payload, count: int, stored_table: bytes) -> Values:
    bits, table = index_bits(len(stored_table)), np.sort(np.frombuffer(stored_table, np.int8))
    is_linear = np.array_equal(table, np.arange(1 << bits) - (1 << bits - 1))

    def read(start: int, stop: int) -> Array:
        first = start - start % 8  # eight values always end on a byte
        data = stream.slice(first * bits // 8, ((stop - first) * bits + 7) // 8).array(np.uint8)
        indexes = unpack(data, bits, stop - first)[start - first :]
        return (indexes - np.uint8(1 << bits - 1)).view(np.int8) if is_linear else _look_up(table, indexes)

    return Values(count, np.dtype(np.int8), read)


def _look_up(table: Array, indexes: Array) -> Array:
    if indexes.max(initial=0) >= table.size:
        raise FormatError("its bit-packed weights point past the end of their lookup table")
    return table[indexes]


def sparse_values(buffer: Payload, header: Header | None, scales: Values) -> Values:
    if header is None or not 0 < math.prod(header.dims) <= MAX_VALUES:
        raise FormatError(_DAMAGED)
    whole = cache(lambda: _made_dense(buffer.array(np.uint8), header, scales))
    return Values(math.prod(header.dims), np.dtype(np.int8), lambda start, stop: whole()[start:stop])


def _made_dense(data: Array, header: Header, stored: Values) -> Array:
    dims, at = header.dims, header.nbytes
    if at + 5 > data.size:
        raise FormatError(_DAMAGED)
    entries, step_bits = struct.unpack_from("<IB", data.data, at)
    steps_end = at + 5 + (entries * step_bits + 7) // 8
    if not 1 <= step_bits <= 8 or steps_end >= data.size:
        raise FormatError(_DAMAGED)
    table_end = steps_end + 1 + (int(data[steps_end]) or 256)
    bits = index_bits(table_end - steps_end - 1)
    if table_end + (entries * bits + 7) // 8 > data.size:
        raise FormatError(_DAMAGED)
    positions = np.cumsum(unpack(data[at + 5 : steps_end], step_bits, entries), dtype=np.int64)
    quantized = np.zeros((dims[0], math.prod(dims[1:])), np.int8)
    if entries and positions[-1] >= quantized.size:
        raise FormatError(_DAMAGED)
    if stored.size == 2 * dims[0]:  # each row is filled with the value that is nearest to a weight of 0
        lowest, scales = stored.array().reshape(-1, 2).T
        with np.errstate(all="ignore"):
            steps_to_zero = np.where(scales > 1e-6, -lowest / scales, 0)
            rounded = np.trunc(steps_to_zero + np.copysign(0.5, steps_to_zero)).astype(np.int64)
        quantized[:] = (rounded - (1 << bits - 1)).astype(np.int8)[:, None]
    table = np.unique(data[steps_end + 1 : table_end].view(np.int8))
    quantized.ravel()[positions] = _look_up(table, unpack(data[table_end:], bits, entries))
    return quantized.ravel()
