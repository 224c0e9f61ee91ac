"""The last step of every command that writes a model: place its weights, verify it if asked, and write it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.api.options import SaveOptions
from graphopt.api.reports import SaveReport, SetReport, portability_of, save_report, set_report
from graphopt.api.state import ModelState
from graphopt.errors import OptionError, option, path_of
from graphopt.external.externalize import LeftInline, externalize
from graphopt.external.inline import fits_in_one_file, inline
from graphopt.external.weight_files import MnnSource, default_weight_path
from graphopt.files import save as files
from graphopt.mnn.document import Document
from graphopt.options import PathLike
from graphopt.storage.atomic_write import AtomicWrite, folder_for, refuse_unwritable
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.verify.report import VerifyReport


def refuse_early(state: ModelState, output: PathLike, options: SaveOptions) -> None:
    """Raise now what `save` would raise after minutes of work."""
    given = path_of(output, "the output")
    path = files.model_path_for(state.document, given)
    refuse_unwritable(path if given.is_dir() else given)
    files.refuse_early(state.document, path, options.force, state.is_external(options.external))


def document_to_save(state: ModelState) -> Document:
    """With marks of its own: how one copy is stored does not change the model."""
    state.program.compact()
    state.refuse_newer_features()
    return replace(state.document, external=dict(state.document.external))


def save(
    state: ModelState,
    output: PathLike,
    options: SaveOptions,
    progress: Progress | None,
    before_commit: Callable[[Path, Path], None] | None = None,
) -> SaveReport:
    """`before_commit` gets the model's path and its staged file, once that has passed every check."""
    given, document = path_of(output, "the output"), document_to_save(state)
    path = files.model_path_for(document, given)
    if options.min_elements is not None and not options.external:
        raise OptionError(f"{option('min_elements')} applies only with {option('external', True)}")
    left_inline, verification, portability = list[LeftInline](), None, None

    def place() -> None:
        is_free_to_choose = options.external is None and not isinstance(document.source, MnnSource)
        if state.is_external(options.external) or (is_free_to_choose and not fits_in_one_file(document)):
            left_inline.extend(externalize(document, options.min_elements, keep_choices=options.external is None))
        else:
            inline(document)

    def approve(write: AtomicWrite) -> None:
        nonlocal verification, portability
        portability = portability_of(document)
        verification = _verify(state, write, path, options, progress)
        if before_commit:
            before_commit(path, write.staged / path.name)

    with nullcontext() if path == given else folder_for(path):
        saved = files.save_model(
            document,
            path,
            place=place,
            approve=approve,
            align=options.align,
            with_weights=bool(options.external),
            force=options.force,
            progress=progress,
        )
    assert portability is not None
    return save_report(document, path, default_weight_path(path), saved, left_inline, verification, portability)


def save_together(
    states: Mapping[str, ModelState], weights: Path, options: SaveOptions, progress: Progress | None
) -> SetReport:
    """Write each model under its name, beside the one weight file."""
    documents = {name: document_to_save(state) for name, state in states.items()}
    left_inline = {name: externalize(document, options.min_elements) for name, document in documents.items()}
    portability = {name: portability_of(document) for name, document in documents.items()}
    verified = {}

    def approve(write: AtomicWrite) -> None:
        for name, state in states.items():
            verified[name] = _verify(state, write, weights.with_name(name), options, progress)

    saved = files.save_set(
        documents, weights, approve=approve, align=options.align, force=options.force, progress=progress
    )
    reports = []
    for name, document in documents.items():
        facts = saved[name], left_inline[name], verified[name], portability[name]
        reports.append(save_report(document, weights.with_name(name), weights, *facts))
    return set_report(weights, reports)


def _verify(
    state: ModelState, write: AtomicWrite, path: Path, options: SaveOptions, progress: Progress | None
) -> VerifyReport | None:
    if not options.verify:
        return None
    from graphopt.api.verify_result import verify_result

    write.check()  # before the long part
    return verify_result(document_to_save(state), state, write.staged / path.name, path, options.verify, progress)
