"""The header of bit-packed weights."""

import math
import struct
from typing import NamedTuple

from graphopt.mnn.encodings.base import Idst
from graphopt.mnn.tables import IDSTQuan
from graphopt.storage.payload import Unavailable

_LONGEST_HEADER = 1 + 4 * 4 + 1 + 256


class Header(NamedTuple):
    """The start of a bit-packed buffer."""

    dims: tuple[int, ...]
    table: bytes  # of the quantized values, which the stream indexes. A sparse buffer has it further on
    nbytes: int

    @property
    def bits(self) -> int:
        return index_bits(len(self.table))

    @property
    def stream_bytes(self) -> int:
        return (math.prod(self.dims) * self.bits + 7) // 8


def index_bits(table_length: int) -> int:
    return max(1, (table_length - 1).bit_length())


def read_header(quan: IDSTQuan) -> Header | None:
    """None if there is none, or it is malformed or out of reach."""
    buffer = quan.buffer
    if quan.type == Idst.RAW_INT8 or not buffer or isinstance(buffer, Unavailable):
        return None
    head = buffer.slice(0, min(buffer.nbytes, _LONGEST_HEADER)).read()
    if not head or not 1 <= head[0] <= 4:
        return None
    layout = struct.Struct(f"<{head[0]}{'I' if quan.shapeInt32 else 'H'}")
    if len(head) <= (at := 1 + layout.size):
        return None
    if quan.type == Idst.SPARSE_PACKED:
        return Header(layout.unpack_from(head, 1), b"", at)
    end = at + 1 + (head[at] or 256)
    return Header(layout.unpack_from(head, 1), head[at + 1 : end], end) if end <= len(head) else None
