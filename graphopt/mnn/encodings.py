"""What a record's bytes encode, as far as tables and headers tell. Decoding the values is `quant`'s job."""

import math
import struct
from enum import IntEnum
from typing import NamedTuple

from graphopt.mnn.records import BLOB_TYPES, Record, segments, size_of
from graphopt.mnn.tables import Blob, Convolution2D, IDSTQuan, OpType, ScaleStorageType
from graphopt.storage.payload import Unavailable

CONVOLUTIONS = frozenset({OpType.Convolution, OpType.ConvolutionDepthwise})
DECONVOLUTIONS = frozenset({OpType.Deconvolution, OpType.DeconvolutionDepthwise})
INT8_CONVOLUTIONS = frozenset({OpType.ConvInt8, OpType.DepthwiseConvInt8})
ANY_CONVOLUTION = CONVOLUTIONS | DECONVOLUTIONS | INT8_CONVOLUTIONS
DEPTHWISE = frozenset({OpType.ConvolutionDepthwise, OpType.DeconvolutionDepthwise, OpType.DepthwiseConvInt8})

_LONGEST_HEADER = 1 + 4 * 4 + 1 + 256
_DTYPES = {"f": "float32", "b": "int8", "B": "uint8", "H": "float16", "i": "int32", "I": "uint32", "q": "int64"}


class Idst(IntEnum):
    """The values of `IDSTQuan.type`."""

    SPARSE_FLOAT = 0
    PACKED = 1
    SPARSE_PACKED = 2
    FLOAT16 = 3
    RAW_INT8 = 4


class PackedHeader(NamedTuple):
    """The start of an `Idst.PACKED` buffer. Indexes into `table` follow it, `bits` each."""

    weights: int
    table: bytes
    nbytes: int

    @property
    def bits(self) -> int:
        return index_bits(len(self.table))

    @property
    def stream_bytes(self) -> int:
        return (self.weights * self.bits + 7) // 8


def index_bits(table_length: int) -> int:
    return max(1, (table_length - 1).bit_length())


def read_dims(quan: IDSTQuan) -> tuple[tuple[int, ...], bytes, int] | None:
    """The dimensions that open a packed buffer, the buffer's first bytes, and where the dimensions end in them."""
    buffer = quan.buffer
    if quan.type not in (Idst.PACKED, Idst.SPARSE_PACKED) or not buffer or isinstance(buffer, Unavailable):
        return None
    head = buffer.slice(0, min(buffer.nbytes, _LONGEST_HEADER)).read()
    if not head or not 1 <= head[0] <= 4:
        return None
    dims = struct.Struct(f"<{head[0]}{'I' if quan.shapeInt32 else 'H'}")
    return (dims.unpack_from(head, 1), head, 1 + dims.size) if len(head) > 1 + dims.size else None


def packed_header(quan: IDSTQuan) -> PackedHeader | None:
    """None if the weights are not packed, or the header is malformed or out of reach."""
    if quan.type != Idst.PACKED or not (start := read_dims(quan)):
        return None
    dims, head, at = start
    end = at + 1 + (head[at] or 256)
    return PackedHeader(math.prod(dims), head[at + 1 : end], end) if end <= len(head) else None


def stored_count(conv: Convolution2D) -> int | None:
    """How many weights a convolution's data holds, if the data says."""
    quan = conv.quanParameter
    if quan is None:
        return size_of(conv.weight) // 4 or (size_of(conv.symmetricQuan.weight) if conv.symmetricQuan else 0)
    if quan.index is not None:
        return quan.weightSize
    if quan.type in (Idst.FLOAT16, Idst.RAW_INT8):
        return size_of(quan.buffer) // (2 if quan.type == Idst.FLOAT16 else 1)
    start = read_dims(quan)
    return math.prod(start[0]) if start else None


def has_half_scales(conv: Convolution2D) -> bool:
    return conv.quanParameter is not None and conv.quanParameter.scaleStorage == ScaleStorageType.FP16


def is_old_int8(quan: IDSTQuan) -> bool:
    """The first converters wrote offsets without saying so."""
    return quan.type == Idst.RAW_INT8 and quan.aMin == 0 and abs(quan.quantScale) < 1e-6


def scale_groups(conv: Convolution2D) -> int:
    """How many groups of integer weights have a scale each. 0 for floats, and for weights that compute in int8."""
    quan = conv.quanParameter
    if quan is None or quan.index is not None or quan.type == Idst.FLOAT16 or quan.has_scaleInt:
        return 0
    alpha = segments(conv)[1]
    return alpha.nbytes // alpha.itemsize // (2 if quan.readType or is_old_int8(quan) else 1)


def integer_width(conv: Convolution2D) -> int:
    quan = conv.quanParameter
    assert quan is not None
    if header := packed_header(quan):
        return header.bits
    return quan.aMaxOrBits if quan.type != Idst.RAW_INT8 and 1 <= quan.aMaxOrBits <= 8 else 8


def weight_shape(op_type: OpType, conv: Convolution2D) -> tuple[int, int, int, int] | None:
    """The natural shape of a convolution's weights. `inputCount` is often 0, so the data's size comes first."""
    common = conv.common
    if common is None or min(common.outputCount, common.kernelY, common.kernelX, common.group) < 1:
        return None
    outputs, area = common.outputCount, common.kernelY * common.kernelX
    count = stored_count(conv)
    if count is None:
        count = outputs * area * (1 if op_type in DEPTHWISE else common.inputCount // common.group)
    inputs, spare = divmod(count, outputs * area)
    if spare or inputs < 1:
        return None
    if op_type == OpType.Deconvolution and outputs % common.group == 0:
        return inputs * common.group, outputs // common.group, common.kernelY, common.kernelX
    return outputs, inputs, common.kernelY, common.kernelX


def encoding_name(record: Record) -> str:
    """Such as `float32`, `float16`, `int4` or `sparse float32`."""
    table = record.table
    if isinstance(table, Blob) and table.dataType in BLOB_TYPES:
        return BLOB_TYPES[table.dataType].dtype
    if isinstance(table, Convolution2D) and (quan := table.quanParameter):
        return _idst_name(quan)
    largest = max(record.segments, key=lambda segment: segment.nbytes)
    return _DTYPES[next(field.code for field in largest.owner.FIELDS if field.name == largest.field)]


def _idst_name(quan: IDSTQuan) -> str:
    if quan.index is not None:
        return "sparse float32"
    if quan.type in (Idst.PACKED, Idst.SPARSE_PACKED):
        header = packed_header(quan)
        bits = header.bits if header else quan.aMaxOrBits
        return ("sparse " if quan.type == Idst.SPARSE_PACKED else "") + (f"int{bits}" if 1 <= bits <= 8 else "int")
    return {Idst.FLOAT16.value: "float16", Idst.RAW_INT8.value: "int8"}.get(quan.type, "unknown")


def shape_of(record: Record) -> tuple[int, ...]:
    """The shape of the record's main tensor."""
    table = record.table
    if isinstance(table, Blob):
        return tuple(table.dims or ())
    if isinstance(table, Convolution2D) and (shape := weight_shape(record.op.type, table)):
        return shape
    return (max(segment.nbytes // segment.itemsize for segment in record.segments),)


def element_count(record: Record) -> int:
    """The record's parameters: weights and biases count, scales and indexes do not."""
    table = record.table
    if isinstance(table, Blob):
        return math.prod(shape_of(record))
    if isinstance(table, Convolution2D):
        return math.prod(shape_of(record)) + size_of(table.bias) // 4
    return sum(segment.nbytes // segment.itemsize for segment in record.segments)
