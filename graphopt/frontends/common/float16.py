"""Keep a float16 model in float16. Lowering computes in float32, and so widens each weight that it touches."""

import numpy as np

from graphopt.mnn.contents import weights_in
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT16, Encoded
from graphopt.mnn.records import blob_of, records
from graphopt.mnn.tables import Blob, DataType
from graphopt.mnn.values import Values, segment_values
from graphopt.storage.payload import Memory

_SMALL = 64  # shapes, scalars and the like


def store_halves(document: Document) -> None:
    """Store as float16 each tensor that loses nothing by it."""
    for record in records(document.net):
        blob, weights = record.table, weights_in(record)
        if not weights and not (isinstance(blob, Blob) and blob.dataType == DataType.DT_FLOAT):
            continue
        values = segment_values(record.segments[0])
        if (weights or values.size > _SMALL) and _are_halves(values):
            halves = document.spill.store(chunk.astype(np.float16).tobytes() for chunk in values.chunks())
            if weights:
                weights.replace(Encoded(FLOAT16, halves, 0, Memory(b""), 0.0))
            elif isinstance(blob, Blob):
                record.op.main = blob_of(halves, "float16", blob.dims or ())


def _are_halves(values: Values) -> bool:
    with np.errstate(over="ignore"):
        return all(np.array_equal(chunk.astype(np.float16), chunk) for chunk in values.chunks())
