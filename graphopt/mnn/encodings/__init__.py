"""A class for each way in which a convolution stores its weights. docs/reference/format.md describes them.

Only decoding and encoding need NumPy, and import it late: `externalize` has to know encodings, and must start fast.
"""

from graphopt.mnn.encodings.base import Encoded, Encoding, Idst, Piece, Writable
from graphopt.mnn.encodings.floats import FLOAT16, FLOAT32, FLOATS, Float, SparseFloat
from graphopt.mnn.encodings.integers import BitPacked, ForInt8, Integers, RawInt8, SparsePacked
from graphopt.mnn.tables import Convolution2D

__all__ = [
    "FLOAT16",
    "FLOAT32",
    "FLOATS",
    "BitPacked",
    "Encoded",
    "Encoding",
    "Float",
    "ForInt8",
    "Integers",
    "Piece",
    "SparseFloat",
    "Writable",
    "encoding_of",
]

_INTEGERS: dict[int, type[Integers]] = {
    Idst.PACKED: BitPacked,
    Idst.SPARSE_PACKED: SparsePacked,
    Idst.RAW_INT8: RawInt8,
}


def encoding_of(conv: Convolution2D) -> Encoding:
    """As far as the tables and the header tell. Whether the data agrees shows when it is decoded."""
    quan = conv.quanParameter
    if quan is None:
        return FLOAT32
    if quan.index is not None:
        return SparseFloat()
    if quan.type == Idst.FLOAT16:
        return FLOAT16
    return _INTEGERS[quan.type].of(conv) if quan.type in _INTEGERS else Encoding()
