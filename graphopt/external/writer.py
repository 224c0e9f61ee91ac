"""Write a model, its weight file and its companions as one safe write."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import xxhash

from graphopt.errors import FileError, OptionError, naming
from graphopt.external.fingerprint import Fingerprint, stamped
from graphopt.external.ownership import StoredModel, WeightFileOwnership, model_objection
from graphopt.external.stored_form import encode_model, refuse_uncarriable_fields, stored_form
from graphopt.external.weight_files import default_weight_path
from graphopt.llm.output import LlmOutput, remove_stale_caches
from graphopt.mnn.document import Document
from graphopt.mnn.records import records
from graphopt.storage.atomic_write import AtomicWrite, atomic_write
from graphopt.storage.journal import recover
from graphopt.storage.overwrite import Objection, OverwritePolicy, is_same_name
from graphopt.storage.source import checked_meanwhile
from graphopt.storage.stream import Progress
from graphopt.wire.flatbuf.table import changed

MAX_ALIGN = 1 << 24


@dataclass
class Written:
    model_bytes: int = 0
    weight_bytes: int | None = None  # None without a weight file
    shared_bytes: int = 0
    other_files: list[str] = field(default_factory=list)
    removed_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def save_document(
    document: Document,
    path: Path,
    policy: OverwritePolicy | None = None,
    *,
    align: int = 1,
    always_weight_file: bool = False,
    prepare: Callable[[], None] = lambda: None,
    approve: Callable[[AtomicWrite], None] = lambda write: None,
    progress: Progress | None = None,
) -> Written:
    """Write each record where `document.external` puts it. Without a `policy`, it is a copy in a temporary folder.

    `prepare` runs first, while the input's fingerprint is being checked. `approve` gets the finished files before
    anything is replaced, and raises to stop that.
    """
    refuse_unsavable(document, align)
    with atomic_write(path, policy or OverwritePolicy(), progress) as write:
        with checked_meanwhile(document.sources):
            prepare()
            written = _stage(document, path, write, align, always_weight_file)
        if policy:
            written.notes += remove_stale_caches(document.llm, path, write, policy.force)
        approve(write)
        # If we die between two renames, a new model beside old weights is caught by its fingerprint. But an
        # inline model does not mind what lies beside it, so it stays until its successor's weights are in place.
        replaces_inline_model = document.is_stored_at(path) and not document.weight_sources
        write.commit(main_first=not replaces_inline_model)
    note_removals(written, write)
    return written


def note_removals(written: Written, write: AtomicWrite) -> None:
    written.removed_files = list(map(str, write.removed))
    for path, reason in write.kept.items():
        written.notes.append(f"the new model does not use {path}, which was left as it is: {reason}")


def overwrite_policy(outputs: Iterable[tuple[Document, Path]], force: bool) -> OverwritePolicy:
    """For writing each document to its path."""
    in_place, inputs = [], dict[Path, str]()
    for document, path in outputs:
        if document.is_stored_at(path):
            in_place += document.sources
        else:
            inputs |= {source.absolute: document.name for source in document.sources}
    return OverwritePolicy(force, in_place, inputs)


def refuse_early(document: Document, path: Path, policy: OverwritePolicy, is_external: bool) -> None:
    """What the save would refuse, as far as that can be told before minutes of work."""
    recover(path)
    model, weights = _objections(document, path, is_external)
    policy.check(path, model)
    if is_external and not path.exists():  # an earlier run may have left the very bytes that this one will write
        policy.check(default_weight_path(path), weights)
    for name in document.llm.configs if document.llm and document.checkpoint else ():
        policy.check(path.with_name(name), LlmOutput(document, path).objection)


def place_for(document: Document, output: Path) -> Path:
    """Where the model goes. A language model may be given a folder, which need not exist yet."""
    came_so = document.came_as_a_folder or document.checkpoint
    is_folder = output.is_dir() or (came_so and output.suffix.lower() != ".mnn")
    if not (document.llm and is_folder) or output == document.path:
        return output
    if output.is_file():
        raise FileError(f"cannot write the folder {output}: it is a file")
    return output / document.llm.model_path.name


def refuse_unsavable(document: Document, align: int) -> None:
    if not 1 <= align <= MAX_ALIGN:
        raise OptionError(f"--align must be between 1 and {MAX_ALIGN:,}, not {align}")
    with naming(document.name):
        refuse_uncarriable_fields(document.net)


def _objections(document: Document, path: Path, is_external: bool) -> tuple[Objection, Objection]:
    """To replacing the model at `path`, and its weight file."""
    in_place = document.is_stored_at(path)
    llm = LlmOutput(document, path) if document.llm else None
    replaces_llm = llm is not None and llm.replaces_the_same_model
    weights = WeightFileOwnership([path.name], document.sources if in_place else (), is_llm=replaces_llm)
    if llm and replaces_llm:
        return llm.objection, weights
    return partial(model_objection, is_loaded=in_place, becomes_external=is_external), weights


def _stage(document: Document, path: Path, write: AtomicWrite, align: int, always_weight_file: bool) -> Written:
    net, weight_path = document.net, default_weight_path(path)
    external = [record for record in records(net) if document.is_external(record)]
    form = stored_form(document, external, align)
    written = Written(shared_bytes=form.shared_bytes)
    needs_weight_file = bool(external) or always_weight_file
    llm = LlmOutput(document, path) if document.llm else None
    if llm and not needs_weight_file and not llm.finds_its_table_in_the_old_files:
        written.notes.append(f"{weight_path} holds no weights of the model, but MNN's LLM engine needs it")
        needs_weight_file = True
    model_owner, weights_owner = _objections(document, path, needs_weight_file)

    # With nothing external, the model can pass MNN's limits; that must show before a byte is written.
    with naming(path):
        model = None if external else encode_model(net)
    if llm and needs_weight_file:
        with naming(document.name):
            written.other_files = llm.stage(form, write)
        written.notes += llm.notes
    if llm:
        written.other_files += llm.stage_json_form(form, write)
    if needs_weight_file:
        written.weight_bytes = form.layout.size
        write.write(weight_path.name, form.layout.payloads, weights_owner, hasher := xxhash.xxh3_128())
        if external and (info := stamped(net, Fingerprint(form.layout.size, hasher.hexdigest()))):
            form.substitutes[net] = changed(net, extraInfo=info)
        elif external:
            written.notes.append("no fingerprint was stored: the model's metadata is in a form that is not MNN's")
    with naming(path):
        model = model or encode_model(net, form.substitutes)
    write.write(path.name, model, model_owner)
    written.model_bytes = sum(payload.nbytes for payload in model)

    if not llm and path.is_file():
        old_weights = StoredModel(path).weight_path
        if os.path.lexists(old_weights) and not (needs_weight_file and old_weights == weight_path):
            write.remove_if_possible(old_weights.name, weights_owner)
        # These were named by an option or by single ops, so they may be anything.
        others = [file.path for file in document.weight_sources if not is_same_name(file.absolute, old_weights)]
        if others and document.is_stored_at(path):
            written.notes.append(f"the new model does not use {others[0]}, which was left as it is")
    return written
