"""The inline pass: mark every record for the model file."""

from graphopt.errors import LimitError, UnsupportedError
from graphopt.external.placement import NEWER_FIELDS
from graphopt.external.stored_form import encode_model
from graphopt.mnn.document import Document
from graphopt.mnn.records import records
from graphopt.wire.flatbuf.table import MAX_BYTES, has_unknown


def inline(document: Document) -> None:
    for record in records(document.net) if document.opaque else ():
        if record.table in document.opaque:
            reason = NEWER_FIELDS if has_unknown(record.op) else "MNN 3.6.1 has no inline form for its weights"
            raise UnsupportedError(f"{document.name}: cannot inline {record}: {reason}")
    document.external = dict.fromkeys(document.external, False)


def fits_in_one_file(document: Document) -> bool:
    if sum(record.nbytes for record in records(document.net)) < MAX_BYTES // 2:
        return True
    try:
        encode_model(document.net)
    except LimitError:
        return False
    return True
