"""Turn the inline form of a model into what its files hold: the inverse of `binding`."""

from collections.abc import Mapping
from typing import NamedTuple

from graphopt.errors import UnsupportedError, naming
from graphopt.external.offsets import Extent, WeightLayout, plan_weight_file
from graphopt.mnn.contents import weights_in
from graphopt.mnn.document import Document
from graphopt.mnn.records import Record, Segment, records
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Blob, DataType, Net, OpType, Scale, Usage
from graphopt.storage.payload import Memory, Payload, Zeros
from graphopt.wire.flatbuf.table import Table, changed, has_unknown, unknown_fields, walk
from graphopt.wire.flatbuf.writer import encode

# The runtime rejects a float16 blob without `uint8s`, external or not, and drops an empty one in a subgraph.
_HALF_STUB = Memory(b"\0")


class StoredForm(NamedTuple):
    substitutes: dict[Table, Table]  # tables to write in place of the model's own
    layout: WeightLayout
    external_records: int
    inline_records: int
    token_table_offset: int | None
    shared_bytes: int  # what storing equal records once has saved


def stored_form(document: Document, align: int = 1) -> StoredForm:
    """Lay out the external records, and make the tables that point at them. The model is not changed."""
    external, inline = split_records(document)
    extents = extents_of(document, external, align)
    table = document.companions.token_table if document.companions else None
    if table:
        # Normally this lands inside the output layer's record. The engine reads an offset of 0 as "elsewhere".
        extents.append(Extent([table.stream, table.scales], min_offset=1))
    layout = plan_weight_file(extents)
    shared = sum(piece.nbytes for index in layout.guests if index < len(external) for piece in extents[index].pieces)
    substitutes = pointing_tables(document, external, layout.offsets)
    return StoredForm(substitutes, layout, len(external), len(inline), layout.offsets[-1] if table else None, shared)


def split_records(document: Document) -> tuple[list[Record], list[Record]]:
    """The external ones and the inline ones. Raises UnsupportedError if the model cannot be written at all."""
    with naming(document.name):
        _refuse_uncarriable_fields(document.net)
    external, inline = list[Record](), list[Record]()
    for record in records(document.net):
        (external if document.is_external(record) else inline).append(record)
    return external, inline


def extents_of(document: Document, external: list[Record], align: int) -> list[Extent]:
    return [Extent(_pieces(document, record), align) for record in external]


def pointing_tables(document: Document, external: list[Record], offsets: list[int]) -> dict[Table, Table]:
    """The substitutes by which each record points at its offset."""
    substitutes: dict[Table, Table] = {}
    for record, offset in zip(external, offsets, strict=False):
        if record.table in document.opaque:
            substitutes[record.table] = changed(record.table, external=[offset, *vars(record.table)["external"][1:]])
        else:
            substitutes.update(_emptied(record, offset))
        if record.op.externalPath is not None:
            substitutes[record.op] = changed(record.op, externalPath=None)
    return substitutes


def encode_model(net: Net, substitutes: Mapping[Table, Table] | None = None) -> list[Payload]:
    """Equal weights are written once, except in a model that is to be trained: that overwrites them in place."""
    is_trained = net.usage == Usage.TRAIN or any(op.type == OpType.TrainableParam for op in net.oplists or ())
    return encode(net, substitutes, share=not is_trained)


def _stored_size(segment: Segment) -> int:
    return 0 if segment.implied_zeros and isinstance(segment.payload, Zeros) else segment.nbytes


def _pieces(document: Document, record: Record) -> list[Payload]:
    if record.table in document.opaque:
        return [document.opaque[record.table]]
    pieces = [segment.payload for segment in record.segments if segment.payload and _stored_size(segment)]
    if (weights := weights_in(record)) and (header := weights.encoding.header_bytes(weights.table)):
        # Apart from its header, the stream may be an embedding table too.
        pieces[:1] = pieces[0].slice(0, header), pieces[0].slice(header, pieces[0].nbytes - header)
    return pieces


def _emptied(record: Record, offset: int) -> dict[Table, Table]:
    table, parts = record.table, record.segments
    sizes = [_stored_size(part) for part in parts]
    if isinstance(table, Scale) and not sizes[1]:
        sizes.pop()
    copies: dict[Table, Table] = {part.owner: changed(part.owner) for part in parts}
    for part in parts:
        if part.nbytes:
            setattr(copies[part.owner], part.field, None)  # absent, since an empty vector means something else
    vars(copies[table])["external"] = [offset, *sizes]
    if isinstance(table, Blob) and table.dataType == DataType.DT_HALF:
        vars(copies[table])["uint8s"] = _HALF_STUB
    return copies


def _refuse_uncarriable_fields(net: Net) -> None:
    """Raise if the model has a field from a newer MNN that may point at data which we would not copy."""
    if not has_unknown(net):
        return
    owners = [(scope.describe(op), op) for scope in scopes(net) for op in scope.ops if has_unknown(op)]
    for name, owner in [*owners, ("it", net)]:
        for table in walk(owner):
            for slot, data, _, what in unknown_fields(table):
                if data is None:
                    raise UnsupportedError(
                        f"{name} has an unknown {what} in slot {slot} of its {type(table).__name__} table, from a "
                        "newer MNN; the model can be inspected, but rewriting it could lose data"
                    )
