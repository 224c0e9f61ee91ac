"""Somewhere to keep computed weights, out of memory."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import IO

from graphopt.errors import file_errors
from graphopt.storage.payload import Chunk, Payload
from graphopt.storage.source import CHUNK

_KEPT_IN_MEMORY = 16 << 20


class Spill:
    """An append-only store that moves to a temporary file once it is large. Its payloads keep it alive."""

    def __init__(self) -> None:
        import tempfile  # late, since a plain rewrite computes no weights

        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, _close, self._file)
        self._lock = threading.Lock()
        self._size = 0

    def store(self, chunks: Iterable[Chunk]) -> Payload:
        """Consume `chunks`, which may read from this store but not add to it."""
        start = self._size
        for chunk in chunks:
            with self._lock, file_errors("write to", "the temporary folder"):
                self._file.seek(self._size)
                self._size += self._file.write(chunk)
                self._file.flush()  # so that a full disk shows here
        return _Spilled(self, start, self._size - start)

    def _read(self, start: int, nbytes: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(nbytes)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # what a full disk did not take is of no use any more
        file.close()


class _Spilled(Payload):
    __slots__ = ("_spill", "_start")

    def __init__(self, spill: Spill, start: int, nbytes: int) -> None:
        self._spill = spill
        self._start = start
        self.nbytes = nbytes

    def chunks(self) -> Iterator[Chunk]:
        return (
            self._spill._read(self._start + at, min(CHUNK, self.nbytes - at)) for at in range(0, self.nbytes, CHUNK)
        )

    def read(self) -> bytes:
        return self._spill._read(self._start, self.nbytes)

    def slice(self, start: int, nbytes: int) -> Payload:
        return _Spilled(self._spill, self._start + start, nbytes)

    @property
    def origin(self) -> Hashable:
        return self._spill, self._start, self.nbytes
