"""Weights that are stored as floats."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from graphopt.errors import FormatError, UnsupportedError
from graphopt.mnn.encodings.base import Encoded, Encoding, Idst, Piece, Writable, data_of, quan_of
from graphopt.mnn.records import Segment, segments, size_of
from graphopt.mnn.tables import Convolution2D, IDSTQuan
from graphopt.storage.payload import Payload

if TYPE_CHECKING:
    from graphopt.mnn.values import Array, Values


@dataclass(frozen=True, eq=False, repr=False)
class Float(Writable):
    bits: int

    @property
    def name(self) -> str:
        return f"float{self.bits}"

    def count(self, conv: Convolution2D) -> int:
        return segments(conv)[0].nbytes * 8 // self.bits

    def decode(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.values import stored_values

        return stored_values(data_of(conv), self.name)

    def scaling(self, conv: Convolution2D, factors: Array) -> tuple[Segment, str, Array]:
        return segments(conv)[0], self.name, factors

    def external_fault(self, conv: Convolution2D) -> str | None:
        return None if self.count(conv) else "the convolution has no weights"

    def size(self, rows: int, count: int) -> int:
        return count * self.bits // 8

    def encode(self, weights: Array) -> Piece:
        stored = weights.astype(self.name)
        return Piece(stored.tobytes(), b"", stored.astype("float32"))

    def store(self, conv: Convolution2D, encoded: Encoded) -> None:
        if self.bits == 32:
            conv.weight = encoded.data
        else:
            conv.quanParameter = IDSTQuan(type=Idst.FLOAT16, buffer=encoded.data)


FLOAT32, FLOAT16 = Float(32), Float(16)
FLOATS = {32: FLOAT32, 16: FLOAT16}


class SparseFloat(Encoding):
    """The weights that are not zero, and the position of each."""

    @property
    def name(self) -> str:
        return "sparse float32"

    def count(self, conv: Convolution2D) -> int:
        return quan_of(conv).weightSize

    def decode(self, conv: Convolution2D) -> Values:
        import numpy as np

        from graphopt.mnn.values import MAX_VALUES, Values, segment_values

        size, kept, index = self.count(conv), segments(conv)[1], self._index(conv)
        if not kept.nbytes or kept.nbytes // kept.itemsize != size_of(index) // 4 or size > MAX_VALUES:
            raise FormatError("its sparse weights and their positions differ in number")

        @cache
        def whole() -> Array:
            positions = index.array(np.uint32)
            if positions.max(initial=0) >= size:
                raise FormatError("a position of its sparse weights is out of range")
            dense = np.zeros(size, np.float32)
            dense[positions] = segment_values(kept).array()
            return dense

        return Values(size, np.dtype(np.float32), lambda start, stop: whole()[start:stop])

    def fault(self, conv: Convolution2D) -> str | None:
        return None if conv.sparseParameter else "its sparse weights lack their sparseParameter"

    def external_fault(self, conv: Convolution2D) -> str | None:
        return self.fault(conv)

    def refill(self, conv: Convolution2D, weights: Array) -> None:
        """Put new weights in the same positions, which the processor's kernels were chosen for."""
        kept = weights[self._index(conv).array("uint32")]
        if (kept != 0).sum() != (weights != 0).sum():
            raise UnsupportedError("it is sparse, and the new weights are not zero wherever it stores none")
        quan_of(conv).alpha = Payload.of(kept, "float32")

    def _index(self, conv: Convolution2D) -> Payload:
        index = quan_of(conv).index
        assert index is not None
        return index
