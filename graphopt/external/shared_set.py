"""Write several models and one weight file for them all."""

from collections.abc import Mapping
from pathlib import Path

import xxhash

from graphopt.errors import UnsupportedError, naming
from graphopt.external.fingerprint import Fingerprint, stamped
from graphopt.external.offsets import plan_weight_file
from graphopt.external.stored_form import encode_model, extents_of, pointing_tables, split_records
from graphopt.external.writer import Written
from graphopt.mnn.document import Document
from graphopt.storage.atomic_write import AtomicWrite
from graphopt.storage.overwrite import Objection
from graphopt.wire.flatbuf.table import changed


def stage_set(
    documents: Mapping[str, Document],
    weights: Path,
    align: int,
    write: AtomicWrite,
    to_models: Mapping[str, Objection],
    to_weights: Objection,
) -> dict[str, Written]:
    """The documents, the objections to replacing each, and the result are all by file name."""
    split = {name: split_records(each) for name, each in documents.items()}
    external = {name: records for name, (records, _) in split.items()}
    extents = [extent for name, each in documents.items() for extent in extents_of(each, external[name], align)]
    layout, first, written = plan_weight_file(extents), 0, {}
    write.write(weights.name, layout.payloads, to_weights, hasher := xxhash.xxh3_128())
    for name, document in documents.items():
        net, own = document.net, range(first, first + len(external[name]))
        substitutes = pointing_tables(document, external[name], layout.offsets[first:])
        if (info := stamped(net, Fingerprint(layout.size, hasher.hexdigest()), weights.name)) is None:
            raise UnsupportedError(f"{document.name} cannot name its weight file: its metadata is not in MNN's form")
        with naming(weights.with_name(name)):
            model = encode_model(net, substitutes | {net: changed(net, extraInfo=info)})
        write.write(name, model, to_models[name])
        shared = sum(piece.nbytes for index in layout.guests if index in own for piece in extents[index].pieces)
        written[name] = Written(
            sum(payload.nbytes for payload in model), layout.size, shared, len(own), len(split[name][1])
        )
        first = own.stop
    return written
