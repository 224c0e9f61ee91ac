"""Stored tensors as numbers, a range at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt.mnn.records import Segment
from graphopt.storage.payload import Payload

Array = NDArray[Any]

# About 1 MiB of float32, which stays in the processor's cache through several operations.
CHUNK_VALUES = 1 << 18
# Sparse data can claim any dense size. MNN counts elements in 32 bits.
MAX_VALUES = 2**31 - 1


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


def widened(raw: Array, dtype: str) -> Array:
    """Stored bytes as numbers. NumPy has no bfloat16, so those become float32."""
    if dtype == "bfloat16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return raw.view(dtype)


def to_bfloat16(values: Array) -> Array:
    """Rounded to the nearest, or on a tie to the even one."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)


def stored_values(payload: Payload, dtype: str) -> Values:
    """The elements of a payload. Both 16-bit float types come out as float32."""
    is_half = dtype.endswith("float16")
    itemsize, result = 2 if is_half else np.dtype(dtype).itemsize, np.dtype("float32" if is_half else dtype)

    def read(start: int, stop: int) -> Array:
        raw = payload.slice(start * itemsize, (stop - start) * itemsize).array(np.uint8)
        return widened(raw, dtype).astype(result, copy=False)

    return Values(payload.nbytes // itemsize, result, read)


def segment_values(segment: Segment) -> Values:
    assert segment.payload is not None
    return stored_values(segment.payload, segment.dtype)
