"""Float32 weights times factors, multiplied only when they are read. So a fold writes no temporary copy of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt.storage.payload import Chunk, Payload
from graphopt.storage.source import CHUNK


def scaled(payload: Payload, factors: NDArray[Any]) -> Payload:
    """`factors` is a matrix. The weights are cut into as many equal runs as it has entries, and each takes one."""
    if isinstance(payload, _Scaled) and payload.nbytes == payload.original.nbytes:
        factors, payload = factors * payload.factors, payload.original  # so that each weight is rounded only once
    return _Scaled(payload, factors, 0, payload.nbytes)


class _Scaled(Payload):
    __slots__ = ("_start", "factors", "original")

    def __init__(self, original: Payload, factors: NDArray[Any], start: int, nbytes: int) -> None:
        self.original, self.factors = original, factors
        self._start, self.nbytes = start, nbytes

    def chunks(self) -> Iterator[Chunk]:
        rows, columns = self.factors.shape
        row_bytes = self.original.nbytes // rows
        at, end = self._start, self._start + self.nbytes
        while at < end:
            first = at // row_bytes
            count = min(max(1, CHUNK // row_bytes), (end - 1) // row_bytes + 1 - first)
            data = self.original.slice(first * row_bytes, count * row_bytes).read()
            block = np.frombuffer(data, np.float32).reshape(count, columns, -1)
            with np.errstate(all="ignore"):
                product = block * self.factors[first : first + count, :, None].astype(np.float32)
            chunk = product.data.cast("B")[at - first * row_bytes : end - first * row_bytes]
            at += len(chunk)
            yield chunk

    def slice(self, start: int, nbytes: int) -> Payload:
        return _Scaled(self.original, self.factors, self._start + start, nbytes)
