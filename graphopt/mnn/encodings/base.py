"""What every encoding can do, and what those that we write can do besides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from graphopt.errors import FormatError
from graphopt.mnn.records import Segment, segments
from graphopt.mnn.tables import Convolution2D, IDSTQuan
from graphopt.storage.payload import Payload

if TYPE_CHECKING:
    from graphopt.mnn.values import Array, Values


class Idst(IntEnum):
    """The values of `IDSTQuan.type`."""

    SPARSE_FLOAT = 0
    PACKED = 1
    SPARSE_PACKED = 2
    FLOAT16 = 3
    RAW_INT8 = 4


def quan_of(conv: Convolution2D) -> IDSTQuan:
    assert conv.quanParameter is not None
    return conv.quanParameter


def data_of(conv: Convolution2D) -> Payload:
    data = segments(conv)[0].payload
    if data is None or not data.nbytes:
        raise FormatError("it has no weights")
    return data


class Encoding:
    """How weights are stored: a value, which holds no weights itself. This class stands for the unknown ones."""

    # These two are written out, since each dataclass that generates them makes every command start later.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    @property
    def name(self) -> str:
        """Such as `float16`, `int4` or `sparse float32`."""
        return "unknown"

    def count(self, conv: Convolution2D) -> int | None:
        """How many weights there are, if the data says."""
        return None

    def decode(self, conv: Convolution2D) -> Values:
        """As float32, as the runtime computes with them. Raises FormatError if they are inconsistent."""
        raise FormatError(f"its weights have the unknown encoding {quan_of(conv).type}")

    def header_bytes(self, conv: Convolution2D) -> int:
        return 0

    def scaling(self, conv: Convolution2D, factors: Array) -> tuple[Segment, str, Array] | None:
        """To multiply the weights by `factors`: the vector to multiply, its type and its factors, if there is one.

        `factors` has a row for each entry of the weights' first axis, and one column or one for each of the second.
        """
        return None

    def fault(self, conv: Convolution2D) -> str | None:
        """What makes the runtime misread weights that decode soundly."""
        return None

    def external_fault(self, conv: Convolution2D) -> str | None:
        """Why the runtime cannot load them from a weight file."""
        return "the convolution's weights are in no known encoding"


class Piece(NamedTuple):
    """A run of weights, encoded."""

    data: bytes
    scales: bytes
    decoded: Array


class Writable(Encoding, ABC):
    """An encoding that we write."""

    bits: int

    @property
    def unit(self) -> int:
        """Weights are encoded in runs of a multiple of this many."""
        return 1

    @abstractmethod
    def size(self, rows: int, count: int) -> int:
        """The bytes that `count` weights take, with their header and scales."""

    def header(self, rows: int, count: int) -> bytes:
        return b""

    @abstractmethod
    def encode(self, weights: Array) -> Piece:
        """Round each weight to the nearest value that the encoding has."""

    @abstractmethod
    def store(self, conv: Convolution2D, encoded: Encoded) -> None:
        """Fill the fields of a convolution that has no weights."""


class Encoded(NamedTuple):
    """A whole tensor in a new encoding."""

    encoding: Writable
    data: Payload  # with its header
    header_bytes: int
    scales: Payload
    error: float  # relative L2, of the weights

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    @property
    def stream(self) -> Payload:
        return self.data.slice(self.header_bytes, self.data.nbytes - self.header_bytes)
