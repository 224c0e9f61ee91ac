"""Where in a model each tensor lives, and what it is called. docs/reference/weights.md promises these names."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from graphopt.errors import FormatError, naming
from graphopt.external.placement import NEWER_FIELDS
from graphopt.mnn import tables as t
from graphopt.mnn.contents import weights_in
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.records import Record, Segment, records, size_of
from graphopt.mnn.weights import Weights
from graphopt.storage.elements import ITEMSIZES, MAX_AXES
from graphopt.storage.payload import Chunk, Computed, Payload, Unavailable
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import LazyTensor, Shape, Widened, unique_name
from graphopt.wire.flatbuf.table import Kind, Table, has_unknown, present

# PyTorch's words, where it has one. Other tensors are called after their fields.
_WORDS = {
    **dict.fromkeys(("scaleData", "gamma", "slope", "slopeData"), "weight"),
    **dict.fromkeys(("biasData", "beta"), "bias"),
    "meanData": "running_mean",
    "varData": "running_var",
}


class Slot(NamedTuple):
    record: Record
    field: str  # of the record's table; `weight` also stands for a convolution's encoded weights
    owner: str  # the op's unique name

    @property
    def encoded_weights(self) -> Weights | None:
        weights = weights_in(self.record) if self.field == "weight" else None
        return weights if weights and weights.encoding != FLOAT32 else None

    @property
    def stored_dtype(self) -> str:
        return Segment(self.record.table, self.field).dtype


class Slots(NamedTuple):
    by_name: dict[str, Slot]
    left_out: list[LeftOut]


def find_slots(document: Document) -> Slots:
    """Every tensor, in op order. No weights are read."""
    slots = Slots({}, [])
    owners: dict[t.Op, str] = {}
    taken: set[str] = set()
    for record in records(document.net):
        op = record.op
        if is_first := op not in owners:
            owners[op] = unique_name(record.name, taken)
            taken.add(owners[op])
        if has_unknown(op) or record.table in document.opaque:
            reason = NEWER_FIELDS if has_unknown(op) else "its op or its element type is unknown to MNN 3.6.1"
            slots.left_out.extend([LeftOut(owners[op], reason)] if is_first else [])
            continue
        for field in _fields(record):
            name = ".".join([owners[op], *_words(record, field)])
            slots.by_name[unique_name(name, slots.by_name)] = Slot(record, field, owners[op])
    return slots


def _fields(record: Record) -> list[str]:
    if weights := weights_in(record):
        if weights.are_inputs:
            return []
        has_weights = weights.encoding != FLOAT32 or weights.nbytes > 0
        return ["weight"] * has_weights + ["bias"] * (size_of(weights.table.bias) > 0)
    return [segment.field for segment in record.segments if segment.nbytes and segment.field != "info"]


def _words(record: Record, field: str) -> list[str]:
    main, table = record.op.main, record.table
    assert main is not None
    if isinstance(main, t.Convolution2D) and table is main.symmetricQuan:
        return ["symmetricQuan", field] if field in _fields(record._replace(table=main)) else [field]
    path = _path(main, table) or []
    return path if isinstance(table, t.Blob) else [*path, _WORDS.get(field, field)]


def _path(start: Table, table: Table) -> list[str] | None:
    """The fields that lead from one table down to another."""
    if start is table:
        return []
    for field, value in present(start):
        if field.kind in (Kind.TABLE, Kind.UNION, Kind.TABLES):
            for index, child in enumerate(value if field.kind is Kind.TABLES else [value]):
                if (rest := _path(child, table)) is not None:
                    return [field.name, *([str(index)] if field.kind is Kind.TABLES else []), *rest]
    return None


def tensor_in(slot: Slot, model: str) -> LazyTensor:
    """The slot's values as the runtime computes with them. If they are damaged, reading them says so."""
    record, table = slot.record, slot.record.table
    if weights := slot.encoded_weights:
        return _decoded(weights, record, model)
    stored: Payload = getattr(table, slot.field)
    encoding = slot.stored_dtype
    dtype = "float32" if encoding.endswith("float16") else encoding
    count = stored.nbytes // ITEMSIZES[encoding]
    shape = _natural_shape(slot, count)
    data = stored if dtype == encoding else Widened(stored, encoding)
    if math.prod(shape) != count or min(shape, default=1) < 1 or len(shape) > MAX_AXES:
        fault = FormatError(f"{record} has {count:,} values, which do not fill its shape {list(shape)}").naming(model)
        shape, data = (count,), Unavailable(count * ITEMSIZES[dtype], fault)
    elif stored.nbytes % ITEMSIZES[encoding]:
        data = Unavailable(count * ITEMSIZES[dtype], FormatError(f"{record} ends in part of a value").naming(model))
    is_nhwc = isinstance(table, t.Blob) and table.dataFormat == t.MNN_DATA_FORMAT.NHWC
    return LazyTensor(shape, dtype, data, encoding, stored.nbytes, "fixed" if is_nhwc else "nchw")


def _natural_shape(slot: Slot, count: int) -> Shape:
    op, table = slot.record.op, slot.record.table
    if isinstance(table, t.Blob):
        dims = tuple(table.dims or ())
        is_interleaved = table.dataFormat == t.MNN_DATA_FORMAT.NC4HW4 and len(dims) > 1
        return (count,) if is_interleaved and not dims[1] == math.prod(dims) == count else dims
    shape: Shape | None = None
    match op.main if slot.field == "weight" else None:
        case t.Convolution2D() as conv:
            shape = Weights(op, conv).shape
        case t.InnerProduct(outputCount=outputs) if outputs > 0:
            shape = outputs, count // outputs
        case t.Convolution3D(common=t.Convolution3DCommon(outputCount=outputs, kernels=[*kernel])):
            if min(outputs, *kernel, 1) > 0:
                inputs = count // (outputs * math.prod(kernel))
                shape = (
                    (inputs, outputs, *kernel) if op.type == t.OpType.ConvTranspose3D else (outputs, inputs, *kernel)
                )
    return shape if shape and math.prod(shape) == count else (count,)


def _decoded(weights: Weights, record: Record, model: str) -> LazyTensor:
    is_sound = weights.shape and math.prod(weights.shape) < 2**31  # MNN counts elements in 32 bits
    shape = weights.shape if is_sound else (0,)
    size = math.prod(shape)

    def chunks() -> Iterator[Chunk]:
        from graphopt.weights.arrays import bytes_of

        with naming(model), naming(record):
            values = weights.values()
            if not size or values.size != size:
                raise FormatError(f"its {values.size:,} weights do not fit its channels and kernel")
            yield from map(bytes_of, values.chunks(multiple_of=size // shape[0]))

    return LazyTensor(shape, "float32", Computed(4 * size, chunks), weights.encoding.name, weights.nbytes)
