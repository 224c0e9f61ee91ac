"""Weights that are stored as integers, with a scale and perhaps an offset for each group."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Self

from graphopt.errors import FormatError
from graphopt.mnn.encodings.base import Encoded, Encoding, Idst, Piece, Writable, data_of, quan_of
from graphopt.mnn.encodings.header import read_header
from graphopt.mnn.records import Segment, segments, size_of
from graphopt.mnn.tables import Convolution2D, IDSTQuan, ScaleStorageType

if TYPE_CHECKING:
    from graphopt.mnn.encodings.affine import AffineParams
    from graphopt.mnn.values import Array, Values


def _is_old_int8(quan: IDSTQuan) -> bool:
    """The first converters wrote offsets without saying so, and no `quantScale`."""
    return quan.type == Idst.RAW_INT8 and quan.aMin == 0 and abs(quan.quantScale) < 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Integers(Encoding, ABC):
    bits: int  # 0 if only a header that is out of reach could tell
    group: int  # consecutive weights that share a scale; likewise
    symmetric: bool = False
    half_scales: bool = False
    # Store the weight of the middle quantized value, not of the lowest. It is small, so float16 keeps it well, and
    # the LLM engine reads embeddings no other way. Runtimes before 3.0 know only the lowest.
    centered: bool = False

    @classmethod
    def of(cls, conv: Convolution2D) -> Self:
        quan = quan_of(conv)
        header, symmetric = read_header(quan), not (quan.readType or _is_old_int8(quan))
        bits, count = quan.aMaxOrBits if 1 <= quan.aMaxOrBits <= 8 else 0, 0
        if quan.type == Idst.RAW_INT8:
            bits, count = 8, size_of(quan.buffer)
        elif header:
            bits, count = header.bits if header.table else bits, math.prod(header.dims)
        groups = cls(bits, 0, symmetric).groups(conv)
        half_scales = quan.scaleStorage == ScaleStorageType.FP16
        return cls(bits, groups and count // groups, symmetric, half_scales, quan.aMin > 0 and not symmetric)

    @property
    def name(self) -> str:
        return f"int{self.bits or ''}"

    @property
    def scales_per_group(self) -> int:
        return 1 if self.symmetric else 2

    def groups(self, conv: Convolution2D) -> int:
        scales = segments(conv)[1]
        return scales.nbytes // scales.itemsize // self.scales_per_group

    def count(self, conv: Convolution2D) -> int | None:
        header = read_header(quan_of(conv))
        return header and math.prod(header.dims)

    @abstractmethod
    def quantized_values(self, conv: Convolution2D) -> Values:
        """The int8 values, before scaling."""

    def decode(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.encodings.dequantize import dequantized

        quan, quantized, scales = quan_of(conv), self.quantized_values(conv), self._scales(conv)
        if scales.size % self.scales_per_group or not quantized.size or quantized.size % self.groups(conv):
            raise FormatError(
                f"its {quantized.size:,} weights do not divide evenly among its {scales.size:,} scale values"
            )
        factor = 1 if _is_old_int8(quan) or quan.has_scaleInt else quan.quantScale
        return dequantized(quantized, scales, self.symmetric, 0 if self.centered else quan.aMin or -128, factor)

    def _scales(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.values import segment_values

        if not segments(conv)[1].nbytes:
            raise FormatError("its quantized weights have no scales")
        return segment_values(segments(conv)[1])

    def scaling(self, conv: Convolution2D, factors: Array) -> tuple[Segment, str, Array] | None:
        # Every weight is linear in its group's scale and offset, so those alone change.
        column = factors[:1, :1] if (factors == factors[0, 0]).all() else factors[:, :1]
        if (factors != factors[:, :1]).any() or self.groups(conv) % len(column):
            return None
        if self.half_scales:
            return None  # rounding an offset again would shift its whole group one way, and those errors add up
        return segments(conv)[1], "float32", column.repeat(self.groups(conv) // len(column), 0)

    def fault(self, conv: Convolution2D) -> str | None:
        quan = quan_of(conv)
        is_zero = quan.quantScale == 0 and not (quan.has_scaleInt or _is_old_int8(quan))
        return "its quantScale is 0, which makes every weight zero" if is_zero else None

    def external_fault(self, conv: Convolution2D) -> str | None:
        if self.half_scales and (quan_of(conv).scaleIn or conv.sparseParameter):
            return "the runtime reads the external float16 scales of a sparse or int8 convolution as float32"
        return None if size_of(quan_of(conv).buffer) else "the convolution has no weights"

    def as_packed(self) -> BitPacked:
        """The nearest encoding that we write."""
        return BitPacked(max(2, self.bits or 8), *astuple(self)[1:])


class BitPacked(Integers, Writable):
    """A header with a lookup table of the quantized values, then an index into it for each weight, of `bits` bits."""

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def depth(self) -> int:
        """How many quantized values lie below zero, if it is symmetric."""
        return self.middle

    @property
    def unit(self) -> int:
        return math.lcm(self.group, 8)  # whole groups, that end on a byte

    def quantized_values(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.encodings.dequantize import bit_packed_values

        data, header = data_of(conv), read_header(quan_of(conv))
        if header is None or header.nbytes + header.stream_bytes > data.nbytes:
            raise FormatError("its bit-packed weights are cut short, or their header is damaged")
        return bit_packed_values(data.slice(header.nbytes, header.stream_bytes), math.prod(header.dims), header.table)

    def header_bytes(self, conv: Convolution2D) -> int:
        header = read_header(quan_of(conv))
        return header.nbytes if header else 0

    def external_fault(self, conv: Convolution2D) -> str | None:
        header, fault = read_header(quan_of(conv)), super().external_fault(conv)
        if fault or (header and header.nbytes + header.stream_bytes == data_of(conv).nbytes):
            return fault
        return "the bit-packed weights do not fill their buffer, so the runtime would misread the scales after it"

    def size(self, rows: int, count: int) -> int:
        scales = count // self.group * self.scales_per_group * (2 if self.half_scales else 4)
        return len(self.header(rows, count)) + (count * self.bits + 7) // 8 + scales

    @property
    def table(self) -> bytes:
        return bytes(value & 0xFF for value in range(-self.middle, self.middle))

    def header(self, rows: int, count: int) -> bytes:
        """Two dimensions and the full table, which is the only header that MNN's memory-mapped mode can size."""
        dims = rows, count // rows
        start = struct.pack("<B2I" if max(dims) > 0xFFFF else "<B2H", 2, *dims)
        return start + bytes([len(self.table) & 0xFF]) + self.table

    def spanning(self, low: Array, high: Array) -> AffineParams:
        """The smallest scale, and the offset, that reach from `low` to `high`, exactly as the runtime reads them."""
        import numpy as np

        from graphopt.mnn.encodings.affine import AffineParams, as_stored

        half = self.half_scales
        if self.symmetric:
            scale = as_stored(np.maximum(high / max(1, self.middle - 1), low / -self.depth), half, upward=True)
            return AffineParams(scale, scale * -self.depth, scale[..., None])
        scale = as_stored(high / self.top - low / self.top, half, upward=True)
        offset = as_stored(low / 2 + high / 2 + scale / 2 if self.centered else low, half)
        return AffineParams(
            scale, offset - scale * self.middle if self.centered else offset, np.stack([offset, scale], -1)
        )

    def encode(self, weights: Array, params: AffineParams | None = None) -> Piece:
        """By default, each group's scale and offset just span its weights."""
        from graphopt.mnn.encodings.affine import extremes

        groups = weights.reshape(-1, self.group)
        params = params or self.spanning(*extremes(groups))
        indexes = params.indexes(groups, self.top)
        return Piece(*self.pack(indexes, params), params.weights(indexes).ravel())

    def pack(self, indexes: Array, params: AffineParams) -> tuple[bytes, bytes]:
        """The bytes of the stream, and those of the scales."""
        from graphopt.mnn.encodings.bits import pack

        scales = params.stored.astype("float16" if self.half_scales else "float32")
        return pack(indexes.astype("uint8", order="C").ravel(), self.bits), scales.tobytes()

    def store(self, conv: Convolution2D, encoded: Encoded) -> None:
        quan = IDSTQuan(type=Idst.PACKED, buffer=encoded.data, quantScale=1.0, aMaxOrBits=self.bits)
        if encoded.header_bytes == 10 + len(self.table):
            quan.shapeInt32 = True
        if not self.symmetric:
            quan.aMin = 1 if self.centered else -self.middle
            quan.readType = encoded.scales.nbytes // (4 if self.half_scales else 8)
        if self.half_scales:
            quan.alphaFp16, quan.scaleStorage = encoded.scales, ScaleStorageType.FP16
        else:
            quan.alpha = encoded.scales
        conv.quanParameter = quan


class ForInt8(BitPacked):
    """Symmetric 8-bit weights that leave out -128: NEON adds two products in 16 bits, which two of those overflow."""

    @classmethod
    def with_rows_of(cls, weights: int) -> Self:
        return cls(8, weights, symmetric=True)

    @property
    def top(self) -> int:
        return 254

    @property
    def depth(self) -> int:
        return 127

    def pack(self, indexes: Array, params: AffineParams) -> tuple[bytes, bytes]:
        return super().pack(indexes + 1, params)


class RawInt8(Integers):
    """A byte for each weight."""

    def count(self, conv: Convolution2D) -> int:
        return size_of(quan_of(conv).buffer)

    def quantized_values(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.values import stored_values

        return stored_values(data_of(conv), "int8")


class SparsePacked(Integers):
    """The steps from each weight that is not zero to the next, then those weights, bit-packed."""

    @property
    def name(self) -> str:
        return f"sparse {super().name}"

    def quantized_values(self, conv: Convolution2D) -> Values:
        from graphopt.mnn.encodings.dequantize import sparse_values

        return sparse_values(data_of(conv), read_header(quan_of(conv)), self._scales(conv))

    def scaling(self, conv: Convolution2D, factors: Array) -> None:
        """Where its zeros lie depends on the scales."""
