"""Save a model with all its files, or several that share a weight file: as a unit, and harming no other file."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from graphopt.errors import FileError, UnsupportedError
from graphopt.external.ownership import StoredModel, WeightFileOwnership, model_objection
from graphopt.external.shared_set import stage_set
from graphopt.external.stored_form import stored_form
from graphopt.external.weight_files import default_weight_path
from graphopt.external.writer import Objections, Written, stage_model
from graphopt.llm.folder import is_near_llm_folder, llm_folder_of
from graphopt.mnn.document import Document
from graphopt.storage.atomic_write import AtomicWrite, atomic_write, folder_for
from graphopt.storage.journal import recover
from graphopt.storage.overwrite import Objection, OverwritePolicy, is_same_name
from graphopt.storage.source import checked_meanwhile
from graphopt.storage.stream import Progress

Approve = Callable[[AtomicWrite], None]
"""Gets the finished files before anything is replaced, and raises to stop that."""


class Saved(NamedTuple):
    written: Written
    other_files: list[str]
    removed_files: list[str]
    notes: list[str]


def overwrite_policy(outputs: Iterable[tuple[Document, Path]], force: bool) -> OverwritePolicy:
    """For writing each document to its path."""
    in_place, inputs = [], dict[Path, str]()
    for document, path in outputs:
        if document.is_stored_at(path):
            in_place += document.source.files
        else:
            inputs |= {file.absolute: document.name for file in document.source.files}
    return OverwritePolicy(force, in_place, inputs)


def model_path_for(document: Document, output: Path) -> Path:
    """Where the model goes. A language model may be given a folder, which need not exist yet."""
    llm = llm_folder_of(document)
    if llm is None or output == document.path:
        return output
    if not output.is_dir() and not (llm.is_named_as_a_folder and output.suffix.lower() != ".mnn"):
        return output
    if output.is_file():
        raise FileError(f"cannot write the folder {output}: it is a file")
    return output / llm.model_path.name


def refuse_early(document: Document, path: Path, force: bool, is_external: bool) -> None:
    """What the save would refuse, as far as that can be told before minutes of work."""
    recover(path)
    policy, objections = overwrite_policy([(document, path)], force), _objections(document, path, is_external)
    policy.check(path, objections.model)
    if is_external and not path.exists():  # an earlier run may have left the very bytes that this one will write
        policy.check(default_weight_path(path), objections.weights)
    if document.companions:
        from graphopt.llm.output import LlmOutput

        LlmOutput(document, path).refuse_early(policy)
    if document.companions or is_near_llm_folder(path):
        from graphopt.llm.output import stale_caches

        stale_caches(llm_folder_of(document), path, force)


def save_model(
    document: Document,
    path: Path,
    *,
    place: Callable[[], None],
    approve: Approve,
    align: int,
    with_weights: bool,
    force: bool,
    progress: Progress | None,
) -> Saved:
    """`place` marks the records, while the input's fingerprint is being checked on another core."""
    other_files, notes = list[str](), list[str]()
    with atomic_write(path, overwrite_policy([(document, path)], force), progress) as write:
        with checked_meanwhile(document.source.files):
            place()
            form = stored_form(document, align)
            objections = _objections(document, path, with_weights or form.external_records > 0)
            if document.companions:
                from graphopt.llm.output import LlmOutput

                written, other_files, notes = LlmOutput(document, path).stage(form, write, objections, with_weights)
            else:
                written = stage_model(document, form, path, write, objections, with_weights=with_weights)
                notes = _remove_unused_weights(document, path, write, written, objections.weights)
        if document.companions or is_near_llm_folder(path):
            from graphopt.llm.output import remove_stale_caches

            notes += remove_stale_caches(llm_folder_of(document), path, write, force)
        approve(write)
        # The order matters if we are killed between two renames. Normally the model goes first, because its
        # fingerprint then exposes the old weights. An inline model goes last, because it still works until then.
        replaces_inline_model = document.is_stored_at(path) and not document.source.weight_files
        write.commit(main_first=not replaces_inline_model)
    if written.lacks_fingerprint:
        notes.append("no fingerprint was stored, because the model's metadata is not in MNN's own form")
    return Saved(written, other_files, list(map(str, write.removed)), [*notes, *_notes_on_kept_files(write)])


def save_set(
    documents: Mapping[str, Document],
    weights: Path,
    *,
    approve: Approve,
    align: int,
    force: bool,
    progress: Progress | None,
) -> dict[str, Saved]:
    """`documents` and the result are by file name. The first model's entry tells of the files that were removed."""
    for document in documents.values():
        if document.companions:
            raise UnsupportedError(f"{document.name} cannot share a weight file: it is the model of an LLM folder")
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
        objections = {name: _objections(documents[name], path, False).model for name, path in paths.items()}
        with checked_meanwhile([file for document in documents.values() for file in document.source.files]):
            written = stage_set(documents, weights, align, write, objections, owners)
        approve(write)
        write.commit(main_first=False)  # a new model beside the old weights is caught by its fingerprint
    saved = {name: Saved(each, [], [], []) for name, each in written.items()}
    first = next(iter(saved.values()))
    first.removed_files.extend(map(str, write.removed))
    first.notes.extend(_notes_on_kept_files(write))
    return saved


def _objections(document: Document, path: Path, is_external: bool) -> Objections:
    in_place = document.is_stored_at(path)
    loaded = document.source.files if in_place else ()
    if document.companions:
        from graphopt.llm.output import LlmOutput

        if (llm := LlmOutput(document, path)).replaces_the_same_model:
            return Objections(llm.objection, WeightFileOwnership([path.name], loaded, is_llm=True))

    def to_model(path: Path) -> str | None:
        reason = model_objection(path, is_loaded=in_place, becomes_external=is_external)
        if reason is None and is_near_llm_folder(path):
            from graphopt.llm.output import language_model_objection

            return language_model_objection(path)
        return reason

    return Objections(to_model, WeightFileOwnership([path.name], loaded))


def _remove_unused_weights(
    document: Document, path: Path, write: AtomicWrite, written: Written, objection: Objection
) -> list[str]:
    """Have the write remove the weight file of the model that it replaces. Returns a note on any other."""
    if not path.is_file():
        return []
    old = StoredModel(path).weight_path
    is_replaced = written.weight_bytes is not None and old == default_weight_path(path)
    if os.path.lexists(old) and not is_replaced:
        write.remove_if_possible(old.name, objection)
    # These were named by an option or by single ops, so they may be anything.
    others = [file.path for file in document.source.weight_files if not is_same_name(file.absolute, old)]
    if others and document.is_stored_at(path):
        return [f"the new model does not use {others[0]}, which was left as it is"]
    return []


def _notes_on_kept_files(write: AtomicWrite) -> list[str]:
    return [f"the new model does not use {path}, which was left as it is: {why}" for path, why in write.kept.items()]
