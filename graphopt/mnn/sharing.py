"""Write several models and one weight file for them all, as one safe publication."""

from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from graphopt.errors import FileError, OptionError, UnsupportedError, naming
from graphopt.flatbuf.table import changed
from graphopt.mnn.document import Document
from graphopt.mnn.fingerprint import Fingerprint, stamped
from graphopt.mnn.records import records
from graphopt.mnn.saving import (
    Written,
    folder_for,
    is_input,
    refuse_to_break_a_set,
    refuse_to_replace_a_language_model,
    refuse_unsavable,
)
from graphopt.mnn.stored_form import encode_model, extents_of, pointing_tables
from graphopt.mnn.weight_files import default_weight_path
from graphopt.mnn.weight_layout import plan_weight_file
from graphopt.storage.publish import Publication, is_plain_name, publishing
from graphopt.storage.source import checked_meanwhile
from graphopt.storage.stream import Progress


def shared_path(folder: Path, name: str) -> Path:
    if not is_plain_name(name) or not name.endswith(".weight") or name.lower().endswith(".mnn.weight"):
        raise OptionError(
            f"--shared takes a file name such as all.weight, which no model takes for its own, not {name!r}"
        )
    return folder / name


def save_set(
    documents: Mapping[str, Document],
    weights: Path,
    align: int,
    approve: Callable[[Path], None],
    progress: Progress | None,
) -> dict[str, Written]:
    """`documents` are by file name. `approve` gets the folder of finished files before anything is replaced."""
    for document in documents.values():
        refuse_unsavable(document, align)
        if document.llm:
            raise UnsupportedError(f"{document.name} is the model of an LLM folder, whose engine names its weight file")
    with folder_for(weights), publishing(weights, progress) as publication:
        _protect_others(documents, weights)
        with checked_meanwhile([source for document in documents.values() for source in document.sources]):
            written = _stage(documents, weights, align, publication)
        approve(publication.staged)
        publication.commit(main_first=False)  # a new model beside the old weights is caught by its fingerprint
    return written


def _protect_others(documents: Mapping[str, Document], weights: Path) -> None:
    refuse_to_break_a_set(weights, documents.keys())
    owner = weights.with_suffix("")
    if owner.is_file() and (owner.name in documents or weights.exists()):
        raise FileError(f"cannot write {weights}: {owner} takes that for its own weight file; choose another name")
    replaced = [target for target in (weights, *map(weights.with_name, documents)) if target.exists()]
    for name, document in documents.items():
        if weights.with_name(name).exists():
            refuse_to_replace_a_language_model(weights.with_name(name))
        for source in () if is_input(document, weights.with_name(name)) else document.sources:
            if target := next((target for target in replaced if target.samefile(source.path)), None):
                raise FileError(f"cannot write {target}: {document.name} still needs it; choose another output")


def _stage(
    documents: Mapping[str, Document], weights: Path, align: int, publication: Publication
) -> dict[str, Written]:
    external = {name: list(filter(each.is_external, records(each.net))) for name, each in documents.items()}
    extents = [extent for name, each in documents.items() for extent in extents_of(each, external[name], align)]
    layout, first, written = plan_weight_file(extents), 0, {}
    publication.write(weights.name, layout.payloads, hasher := xxhash.xxh3_128())
    for name, document in documents.items():
        net, own = document.net, range(first, first + len(external[name]))
        substitutes = pointing_tables(document, external[name], layout.offsets[first:])
        if (info := stamped(net, Fingerprint(layout.size, hasher.hexdigest()), weights.name)) is None:
            raise UnsupportedError(f"{document.name} cannot name its weight file: its metadata is not in MNN's form")
        with naming(weights.with_name(name)):
            model = encode_model(net, substitutes | {net: changed(net, extraInfo=info)})
        publication.write(name, model)
        shared = sum(piece.nbytes for index in layout.guests if index in own for piece in extents[index].pieces)
        written[name] = Written(sum(payload.nbytes for payload in model), layout.size, shared)
        if (stale := default_weight_path(weights.with_name(name))).exists():
            written[name].notes.append(f"delete {stale}: it is out of date, and MNN reads it unless told otherwise")
        first = own.stop
    return written
