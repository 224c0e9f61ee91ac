"""Write a model and its weight file. Each record goes where `document.external` puts it."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from graphopt.errors import naming
from graphopt.external.fingerprint import Fingerprint, stamped
from graphopt.external.stored_form import StoredForm, encode_model, stored_form
from graphopt.external.weight_files import default_weight_path
from graphopt.mnn.document import Document
from graphopt.storage.atomic_write import AtomicWrite, atomic_write
from graphopt.storage.overwrite import Objection, OverwritePolicy, no_objection
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import changed


class Written(NamedTuple):
    model_bytes: int
    weight_bytes: int | None  # None without a weight file
    shared_bytes: int  # saved by storing equal bytes once
    external_records: int
    inline_records: int
    lacks_fingerprint: bool = False  # though it has external records


class Objections(NamedTuple):
    """To replacing the files that are there now."""

    model: Objection = no_objection
    weights: Objection = no_objection


def stage_model(
    document: Document, form: StoredForm, path: Path, write: AtomicWrite, objections: Objections, *, with_weights: bool
) -> Written:
    """The weight file comes first, because the model holds its fingerprint. `with_weights` writes even an empty one."""
    has_weight_file = with_weights or form.external_records > 0
    # With nothing external, the model can pass MNN's limits; that must show before a byte is written.
    with naming(path):
        model = None if form.external_records else encode_model(document.net)
    hasher, is_stamped = xxhash.xxh3_128(), True
    if has_weight_file:
        write.write(default_weight_path(path).name, form.layout.payloads, objections.weights, hasher)
    if model is None:
        with naming(path):
            model, is_stamped = _pointing_model(document, form, hasher.hexdigest())
    write.write(path.name, model, objections.model)
    weight_bytes = form.layout.size if has_weight_file else None
    model_bytes, counts = sum(payload.nbytes for payload in model), (form.external_records, form.inline_records)
    return Written(model_bytes, weight_bytes, form.shared_bytes, *counts, not is_stamped)


def _pointing_model(document: Document, form: StoredForm, digest: str) -> tuple[list[Payload], bool]:
    """The model's bytes, and whether they could take the fingerprint."""
    net = document.net
    if (info := stamped(net, Fingerprint(form.layout.size, digest))) is None:
        return encode_model(net, form.substitutes), False
    return encode_model(net, form.substitutes | {net: changed(net, extraInfo=info)}), True


def write_copy(document: Document, path: Path) -> None:
    """Into a temporary folder, where there is nothing to protect."""
    with atomic_write(path, OverwritePolicy()) as write:
        stage_model(document, stored_form(document), path, write, Objections(), with_weights=False)
        write.commit(main_first=True)


def pair_in_memory(document: Document, align: int) -> tuple[bytes, bytes]:
    """The bytes that the model file and the weight file would have."""
    form = stored_form(document, align)
    weights = b"".join(chunk for payload in form.layout.payloads for chunk in payload.chunks())
    if form.external_records:
        model, _ = _pointing_model(document, form, xxhash.xxh3_128_hexdigest(weights))
    else:
        model = encode_model(document.net)
    return b"".join(payload.read() for payload in model), weights
