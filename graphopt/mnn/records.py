"""Records: the weights of one parameter table, which a weight file stores back to back.

`segments` is the one statement of each record's layout. The loader and the writer both follow it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import (
    Blob,
    Convolution2D,
    Convolution3D,
    DataType,
    GroupNorm,
    LayerNorm,
    Net,
    Op,
    OpParameter,
    Scale,
    ScaleStorageType,
)
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Kind, Table, children, fields_by_name


class BlobType(NamedTuple):
    field: str
    dtype: str
    itemsize: int


# The element types that the runtime loads, and the field that it takes each from.
BLOB_TYPES = {
    DataType.DT_FLOAT: BlobType("float32s", "float32", 4),
    DataType.DT_HALF: BlobType("uint8s", "float16", 2),
    DataType.DT_BFLOAT16: BlobType("uint8s", "bfloat16", 2),
    DataType.DT_INT32: BlobType("int32s", "int32", 4),
    DataType.DT_UINT8: BlobType("uint8s", "uint8", 1),
    DataType.DT_QUINT8: BlobType("uint8s", "uint8", 1),
    DataType.DT_INT8: BlobType("int8s", "int8", 1),
}

# By `struct` code. Only float16 scales are stored as `H`.
_DTYPES = {"f": "float32", "b": "int8", "B": "uint8", "H": "float16", "i": "int32", "I": "uint32", "q": "int64"}


def data_type_of(dtype: str) -> DataType:
    return next(code for code, known in BLOB_TYPES.items() if known.dtype == dtype)


def blob_of(data: Payload, dtype: str, dims: Sequence[int], layout: Layout = Layout.NCHW) -> Blob:
    blob = Blob(dims=list(dims) or None, dataFormat=layout, dataType=data_type_of(dtype))
    setattr(blob, BLOB_TYPES[blob.dataType].field, data if data.nbytes else None)
    return blob


class Segment(NamedTuple):
    """One vector of a record."""

    owner: Table
    field: str
    implied_zeros: bool = False  # the runtime reads a size of 0 as zeros
    inline_wins: bool = False  # if the vector is both inline and external, the runtime takes the inline one

    @property
    def payload(self) -> Payload | None:
        payload: Payload | None = getattr(self.owner, self.field)
        return payload

    @property
    def nbytes(self) -> int:
        return size_of(self.payload)

    @property
    def itemsize(self) -> int:
        return fields_by_name(type(self.owner))[self.field].itemsize

    @property
    def dtype(self) -> str:
        if isinstance(self.owner, Blob) and self.owner.dataType in BLOB_TYPES:
            return BLOB_TYPES[self.owner.dataType].dtype
        return _DTYPES[fields_by_name(type(self.owner))[self.field].code]


def size_of(payload: Payload | None) -> int:
    return payload.nbytes if payload else 0


def segments(table: Table) -> list[Segment]:
    """A table's vectors in the order of `external = [offset, size, size, ...]`."""
    match table:
        case Convolution2D(quanParameter=quan) if quan:
            alpha = "alphaFp16" if quan.scaleStorage == ScaleStorageType.FP16 else "alpha"
            fields: list[tuple[Table, str]] = [(quan, "buffer"), (quan, alpha), (table, "bias"), (quan, "index")]
            return [Segment(owner, field, field == "bias", inline_wins=True) for owner, field in fields]
        case Convolution2D() | Convolution3D():
            return [Segment(table, "weight"), Segment(table, "bias")]
        case Scale():
            return [Segment(table, "scaleData"), Segment(table, "biasData")]
        case LayerNorm():
            return [Segment(table, "gamma"), Segment(table, "beta", implied_zeros=True)]
        case GroupNorm():
            return [Segment(table, "gamma"), Segment(table, "beta")]
        case Blob() if table.dataType in BLOB_TYPES:
            return [Segment(table, BLOB_TYPES[table.dataType].field)]
    # The rest have no external form, and the order means nothing.
    return [Segment(table, field.name) for field in table.FIELDS if field.kind is Kind.BULK]


def external_of(table: Table) -> list[int] | None:
    """The table's `external` vector, if it is long enough for the runtime to follow."""
    external: list[int] | None = vars(table).get("external")
    return external if external and len(external) > 1 else None


class Record(NamedTuple):
    scope: Scope
    op: Op
    table: Table  # the op's `main`, or a table below it

    @property
    def segments(self) -> list[Segment]:
        return segments(self.table)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    @property
    def name(self) -> str:
        return self.scope.op_name(self.op)

    def __str__(self) -> str:
        return self.scope.describe(self.op)


def records(net: Net) -> Iterator[Record]:
    """Every table under an op that has weights, in op order, subgraphs last."""
    for scope in scopes(net):
        for op in scope.ops:
            if type(op.main) in _MAY_HOLD_WEIGHTS:
                yield from op_records(scope, op)


def op_records(scope: Scope, op: Op) -> list[Record]:
    return [Record(scope, op, table) for table in _candidates(op.main) if _has_weights(table)] if op.main else []


def _has_weights(table: Table) -> bool:
    if isinstance(table, Convolution2D) and table.bias and table.bias.nbytes:  # the usual case, told quickly
        return True
    return bool(external_of(table)) or any(part.nbytes for part in segments(table))


def _candidates(table: Table) -> list[Table]:
    # A convolution's encoded weights are part of its own record.
    below = [table.symmetricQuan, table.sparseParameter] if isinstance(table, Convolution2D) else children(table)
    found = [table]
    for child in below:
        if child:
            found += _candidates(child)
    return found


def _reaches_bulk(cls: type[Table]) -> bool:
    reached, waiting = {cls}, [cls]
    while waiting:
        for field in waiting.pop().FIELDS:
            if field.kind is Kind.BULK:
                return True
            children = (
                set(OpParameter.values()) if field.kind is Kind.UNION else {field.table} if field.table else set()
            )
            waiting += children - reached
            reached |= children
    return False


_MAY_HOLD_WEIGHTS = frozenset(filter(_reaches_bulk, OpParameter.values()))
