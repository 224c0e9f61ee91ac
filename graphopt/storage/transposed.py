"""A matrix read by its columns, without ever holding all of it."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from graphopt.storage.payload import Chunk, FileRange, Payload
from graphopt.storage.source import CHUNK

_ITEM = 4
# A band of columns costs one read for each row, so wider bands are faster.
_BAND_BYTES = 32 << 20
# Few enough rows that turning them stays in the processor's cache.
_ROWS_AT_ONCE = 256
_FEW_BYTES = 64
_CACHE_LINE = 16  # in elements


@dataclass(frozen=True, eq=False)
class _Matrix:
    payload: Payload
    rows: int
    columns: int

    @property
    def band_columns(self) -> int:
        return max(1, _BAND_BYTES // (self.rows * _ITEM))


# The band read last, because readers take one small slice after another. It goes when its model does.
_last_band: WeakKeyDictionary[_Matrix, tuple[int, memoryview]] = WeakKeyDictionary()


def transposed(payload: Payload, rows: int, columns: int) -> Payload:
    """The transpose of a matrix of 4-byte elements. Nothing is read."""
    if min(rows, columns) <= 1:
        return payload
    if (
        isinstance(payload, _Transposed)
        and payload.nbytes == payload.matrix.payload.nbytes
        and payload.matrix.rows == columns
    ):
        return payload.matrix.payload
    return _Transposed(_Matrix(payload, rows, columns), 0, payload.nbytes)


class _Transposed(Payload):
    __slots__ = ("_start", "matrix")

    def __init__(self, matrix: _Matrix, start: int, nbytes: int) -> None:
        self.matrix = matrix
        self._start = start
        self.nbytes = nbytes

    def chunks(self) -> Iterator[Chunk]:
        at, stop = self._start, self._start + self.nbytes
        while at < stop:
            number, offset = divmod(at, self.matrix.band_columns * self.matrix.rows * _ITEM)
            chunk = _band(self.matrix, number)[offset : offset + min(CHUNK, stop - at)]
            at += len(chunk)
            yield chunk

    def read(self) -> bytes:
        """A few bytes, such as a sample to tell payloads apart by, are picked one by one and do not cost a band."""
        source, rows, columns = self.matrix.payload, self.matrix.rows, self.matrix.columns
        if self.nbytes > _FEW_BYTES or not isinstance(source, FileRange):
            return super().read()
        first, skipped = divmod(self._start, _ITEM)
        places = (divmod(at, rows) for at in range(first, -(-(self._start + self.nbytes) // _ITEM)))
        items = b"".join(source.slice((row * columns + column) * _ITEM, _ITEM).read() for column, row in places)
        return items[skipped : skipped + self.nbytes]

    def slice(self, start: int, nbytes: int) -> Payload:
        return _Transposed(self.matrix, self._start + start, nbytes)

    @property
    def origin(self) -> Hashable:
        return self.matrix.payload.origin, self.matrix.rows, self._start, self.nbytes


def _band(matrix: _Matrix, number: int) -> memoryview:
    kept = _last_band.get(matrix)
    if kept is None or kept[0] != number:
        kept = number, _read_band(matrix, number)
        _last_band.clear()
        _last_band[matrix] = kept
    return kept[1]


def _read_band(matrix: _Matrix, number: int) -> memoryview:
    first = number * matrix.band_columns
    width = min(matrix.band_columns, matrix.columns - first)
    band = np.empty((width, matrix.rows), np.uint32)
    # With rows of a power of two, all of a column would compete for one set of the cache. So they are padded.
    padded = width + -width % (2 * _CACHE_LINE) + _CACHE_LINE
    tile = np.empty((min(_ROWS_AT_ONCE, matrix.rows), padded), np.uint32)[:, :width]
    for top in range(0, matrix.rows, _ROWS_AT_ONCE):
        rows = tile[: matrix.rows - top]
        _read_rows(matrix, top, first, rows)
        band[:, top : top + len(rows)] = rows.T
    return band.reshape(-1).view(np.uint8).data.toreadonly()


def _read_rows(matrix: _Matrix, top: int, left: int, rows: NDArray[np.uint32]) -> None:
    """Fill `rows` from the part of the matrix that has this corner."""
    payload, stride = matrix.payload, matrix.columns * _ITEM
    start = top * stride + left * _ITEM
    if rows.shape[1] == matrix.columns:
        rows[:] = np.frombuffer(payload.slice(start, rows.nbytes).read(), np.uint32).reshape(rows.shape)
    elif isinstance(payload, FileRange) and hasattr(os, "preadv"):  # a payload for each row costs ten times its read
        payload.source.check_digest()
        with payload.source.opened() as file:  # which raises if the file has changed, and so if a read was short
            descriptor = file.fileno()
            for row, offset in zip(rows, count(payload.offset + start, stride)):
                os.preadv(descriptor, [row], offset)
    else:
        for row, offset in zip(rows, count(start, stride)):
            row[:] = payload.slice(offset, row.nbytes).array(np.uint32)
