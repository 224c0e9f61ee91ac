"""The externalize pass: mark the records that go to the weight file."""

from typing import NamedTuple

from graphopt.external.placement import UNJUDGED, obstacles
from graphopt.mnn.contents import element_count
from graphopt.mnn.document import Document
from graphopt.mnn.records import Record
from graphopt.mnn.tables import Blob, LayerNorm, Scale
from graphopt.wire.flatbuf.table import Table

# Smaller constants are mostly shapes and scalars, which belong with the graph. MNNConvert draws the same line.
# A small Scale or LayerNorm gains nothing by moving, and some back ends cannot read an external one.
DEFAULT_CONSTANT_ELEMENTS = 1024
_SMALL_KINDS: dict[type[Table], str] = {Blob: "constant", Scale: "Scale", LayerNorm: "LayerNorm"}


class LeftInline(NamedTuple):
    op: str
    bytes: int
    reason: str


def externalize(document: Document, min_elements: int | None = None, keep_choices: bool = False) -> list[LeftInline]:
    """Mark each record that the runtime can load from a weight file, and unmark each that it cannot.

    With `keep_choices`, records stay where they were loaded from, if that is safe.
    """
    left = []
    for record, reason in obstacles(document.net):
        was = document.external.get(record.table)
        if record.table in document.opaque or (was and record.op.type in UNJUDGED):
            continue
        if not reason and keep_choices and was is not None:
            continue
        reason = reason or _too_small(record, min_elements)
        document.external[record.table] = reason is None
        if reason:
            left.append(LeftInline(record.name, record.nbytes, reason))
    return left


def _too_small(record: Record, min_elements: int | None) -> str | None:
    if min_elements is not None:
        return f"the record has at most {min_elements} elements" if element_count(record) <= min_elements else None
    if (kind := _SMALL_KINDS.get(type(record.table))) and element_count(record) <= DEFAULT_CONSTANT_ELEMENTS:
        return f"the {kind} has at most {DEFAULT_CONSTANT_ELEMENTS} elements"
    return None
