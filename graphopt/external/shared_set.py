"""Write several models and one weight file for them all, as one safe write."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import xxhash

from graphopt.errors import FileError, OptionError, UnsupportedError, naming
from graphopt.external.fingerprint import Fingerprint, stamped
from graphopt.external.offsets import plan_weight_file
from graphopt.external.ownership import StoredModel, WeightFileOwnership, model_objection
from graphopt.external.stored_form import encode_model, extents_of, pointing_tables
from graphopt.external.weight_files import default_weight_path
from graphopt.external.writer import Written, note_removals, overwrite_policy, refuse_unsavable
from graphopt.mnn.document import Document
from graphopt.mnn.records import records
from graphopt.storage.atomic_write import AtomicWrite, atomic_write, folder_for
from graphopt.storage.journal import is_plain_name, recover
from graphopt.storage.source import checked_meanwhile
from graphopt.storage.stream import Progress
from graphopt.wire.flatbuf.table import changed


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
    force: bool,
    approve: Callable[[AtomicWrite], None],
    progress: Progress | None,
) -> dict[str, Written]:
    """`documents` are by file name. `approve` gets the finished files before anything is replaced."""
    for document in documents.values():
        refuse_unsavable(document, align)
        if document.llm:
            raise UnsupportedError(f"{document.name} is the model of an LLM folder, whose engine names its weight file")
    if (owner := weights.with_suffix("")).name in documents:
        raise FileError(f"cannot write {weights}: {owner} takes that for its own weight file; choose another name")
    paths = {name: weights.with_name(name) for name in documents}
    policy = overwrite_policy(((documents[name], path) for name, path in paths.items()), force)
    owners = WeightFileOwnership(paths.keys(), policy.in_place)
    with folder_for(weights), atomic_write(weights, policy, progress) as write:
        for path in paths.values():
            recover(path)
            # MNN would read a model's own weight file in place of the shared one.
            write.remove(default_weight_path(path).name, owners)
            if (earlier := StoredModel(path).weight_path) not in (weights, default_weight_path(path)):
                write.remove_if_possible(earlier.name, owners)
        with checked_meanwhile([source for document in documents.values() for source in document.sources]):
            written = _stage(documents, weights, align, write, owners)
        approve(write)
        write.commit(main_first=False)  # a new model beside the old weights is caught by its fingerprint
    note_removals(next(iter(written.values())), write)
    return written


def _stage(
    documents: Mapping[str, Document], weights: Path, align: int, write: AtomicWrite, owners: WeightFileOwnership
) -> dict[str, Written]:
    external = {name: list(filter(each.is_external, records(each.net))) for name, each in documents.items()}
    extents = [extent for name, each in documents.items() for extent in extents_of(each, external[name], align)]
    layout, first, written = plan_weight_file(extents), 0, {}
    write.write(weights.name, layout.payloads, owners, hasher := xxhash.xxh3_128())
    for name, document in documents.items():
        net, own = document.net, range(first, first + len(external[name]))
        substitutes = pointing_tables(document, external[name], layout.offsets[first:])
        if (info := stamped(net, Fingerprint(layout.size, hasher.hexdigest()), weights.name)) is None:
            raise UnsupportedError(f"{document.name} cannot name its weight file: its metadata is not in MNN's form")
        with naming(weights.with_name(name)):
            model = encode_model(net, substitutes | {net: changed(net, extraInfo=info)})
        is_loaded = document.is_stored_at(weights.with_name(name))
        write.write(name, model, partial(model_objection, is_loaded=is_loaded))
        shared = sum(piece.nbytes for index in layout.guests if index in own for piece in extents[index].pieces)
        written[name] = Written(sum(payload.nbytes for payload in model), layout.size, shared)
        first = own.stop
    return written
