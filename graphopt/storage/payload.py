"""Payloads: immutable runs of bytes that are not read until somebody needs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import xxhash

from graphopt.storage.source import CHUNK, SourceFile

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

Chunk = bytes | memoryview


class Payload(ABC):
    """The bytes of a tensor, wherever they are. To change a weight, give its field a new payload."""

    __slots__ = ("__weakref__", "nbytes")
    nbytes: int

    @staticmethod
    def of(values: ArrayLike, dtype: DTypeLike) -> Payload:
        """A payload that holds a copy of `values`, as `dtype`."""
        import numpy as np

        return Memory(np.asarray(values, dtype).tobytes())

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The bytes in order, in pieces of bounded size."""

    @abstractmethod
    def slice(self, start: int, nbytes: int) -> Payload:
        """A part of this payload. Nothing is read."""

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def array(self, dtype: DTypeLike) -> NDArray[Any]:
        """The bytes as a new flat array."""
        import numpy as np

        if self.nbytes <= CHUNK // 16:  # most are small, and for those the copy costs less than the loop
            return np.frombuffer(bytearray(self.read()), dtype)
        result = np.empty(self.nbytes, np.uint8)
        at = 0
        for chunk in self.chunks():
            result.data[at : at + len(chunk)] = chunk
            at += len(chunk)
        return result.view(dtype)

    def digest(self) -> bytes:
        """A 128-bit hash of the bytes."""
        if self.nbytes <= CHUNK:
            return xxhash.xxh3_128_digest(self.read())
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.digest()

    @property
    def origin(self) -> Hashable:
        """Equal for payloads that are known, without reading them, to hold the same bytes."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{self.nbytes} bytes>"


class Memory(Payload):
    __slots__ = ("_data",)

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = data
        self.nbytes = len(data)

    def chunks(self) -> Iterator[Chunk]:
        if 0 < self.nbytes <= CHUNK:
            return iter([memoryview(self._data)])
        view = memoryview(self._data)
        return (view[at : at + CHUNK] for at in range(0, self.nbytes, CHUNK))

    def read(self) -> bytes:
        return bytes(self._data)

    def slice(self, start: int, nbytes: int) -> Payload:
        return Memory(memoryview(self._data)[start : start + nbytes])


class FileRange(Payload):
    __slots__ = ("offset", "source")

    def __init__(self, source: SourceFile, offset: int, nbytes: int) -> None:
        self.source = source
        self.offset = offset
        self.nbytes = nbytes

    def chunks(self) -> Iterator[Chunk]:
        if 0 < self.nbytes <= CHUNK:
            return iter([self.read()])
        return self.source.chunks(self.offset, self.offset + self.nbytes)

    def read(self) -> bytes:
        return self.source.read(self.offset, self.offset + self.nbytes)

    def slice(self, start: int, nbytes: int) -> Payload:
        return FileRange(self.source, self.offset + start, nbytes)

    @property
    def origin(self) -> Hashable:
        return self.source, self.offset, self.nbytes


class Zeros(Payload):
    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def chunks(self) -> Iterator[Chunk]:
        return (bytes(min(CHUNK, self.nbytes - at)) for at in range(0, self.nbytes, CHUNK))

    def slice(self, start: int, nbytes: int) -> Payload:
        return Zeros(nbytes)


class Joined(Payload):
    """Several payloads, one after another."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Iterable[Payload]) -> None:
        self._parts = list(parts)
        self.nbytes = sum(part.nbytes for part in self._parts)

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for part in self._parts for chunk in part.chunks())

    def slice(self, start: int, nbytes: int) -> Payload:
        kept, at = [], 0
        for part in self._parts:
            first, stop = max(start - at, 0), min(start + nbytes - at, part.nbytes)
            if first < stop:
                kept.append(part.slice(first, stop - first))
            at += part.nbytes
        return Joined(kept)


class Computed(Payload):
    """Bytes that are made each time that they are read."""

    __slots__ = ("_make",)

    def __init__(self, nbytes: int, make: Callable[[], Iterable[Chunk]]) -> None:
        self.nbytes = nbytes
        self._make = make

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._make())

    def slice(self, start: int, nbytes: int) -> Payload:
        return Computed(nbytes, lambda: Memory(self.read()).slice(start, nbytes).chunks())


class Unavailable(Payload):
    """Bytes of a known size that cannot be had. Reading them raises the reason."""

    __slots__ = ("error",)

    def __init__(self, nbytes: int, error: Exception) -> None:
        self.nbytes = nbytes
        self.error = error

    def chunks(self) -> Iterator[Chunk]:
        raise self.error

    def slice(self, start: int, nbytes: int) -> Payload:
        return Unavailable(nbytes, self.error)


def same_bytes(a: Payload, b: Payload) -> bool:
    return a.nbytes == b.nbytes and (a.origin == b.origin or a.digest() == b.digest())
