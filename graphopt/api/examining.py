"""Ask about models without changing them."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from graphopt.analysis.html.writer import page_at
from graphopt.api.model import Model, ModelSource, Shapes, document_of
from graphopt.api.options import PictureOptions, take
from graphopt.compat.releases import NEWEST, Release
from graphopt.errors import OptionError, RunError, naming
from graphopt.external.reader import Loader, LoadOptions, PathLike
from graphopt.llm.folder import is_checkpoint, llm_folder_around
from graphopt.mnn.model_file import is_onnx
from graphopt.runtime.options import Verify, target_of
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspect import InspectReport
    from graphopt.analysis.profile.report import ProfileReport
    from graphopt.analysis.reports import CheckReport, DiffReport, VerifyReport
    from graphopt.analysis.verify.pair import Pair
    from graphopt.runtime.process import Arrays
    from graphopt.runtime.runnable import Runnable
    from graphopt.runtime.samples import Samples


def inspect(model: ModelSource) -> InspectReport:
    """Describe a model. Its weight file is not opened, and need not exist. Of an ONNX model, say if it converts."""
    from graphopt.analysis.inspect import inspect_document

    if not isinstance(model, Model) and is_onnx(model):
        from graphopt.frontends.onnx.inspection import inspect_onnx
        from graphopt.frontends.onnx.model import OnnxModel, name_of

        with naming(name_of(model)):
            return inspect_onnx(OnnxModel(model))
    return model.inspect() if isinstance(model, Model) else inspect_document(Loader(open_weights=False).load(model))


def check(model: ModelSource, *, min_runtime: str | None = None, **options: Unpack[LoadOptions]) -> CheckReport:
    """Look for anything that would crash the runtime or mislead it, without running it.

    A form that the release `min_runtime` lacks is an error.
    """
    from graphopt.analysis.check import check_model

    source = document_of(model, **options) if isinstance(model, Model) else model
    return check_model(source, None if min_runtime is None else Release.parse(min_runtime), **options)


def diff(
    a: ModelSource,
    b: ModelSource,
    *,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
    html: PathLike | None = None,
    force: bool = False,
) -> DiffReport:
    """Compare two models' ops and weights, however each is stored."""
    from graphopt.analysis.diff.compare import diff_documents

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    with page_at(html, force) as write:
        comparison = diff_documents(document_of(a, **options), document_of(b, **options))
        if write:
            from graphopt.analysis.html.contents import diff_page

            write(diff_page(comparison))
    return comparison.report


def verify(
    a: ModelSource,
    b: ModelSource | None = None,
    settings: Verify | None = None,
    *,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
    progress: Progress | None = None,
    html: PathLike | None = None,
    force: bool = False,
) -> VerifyReport:
    """Run two models and compare their outputs. `a` is the reference. An .onnx file runs on onnxruntime.

    `b` runs where `settings` says. Without `b`, `a` is compared with itself there.
    """
    from graphopt.analysis.verify.compare import compare
    from graphopt.analysis.verify.divergence import TensorError, errors_along
    from graphopt.analysis.verify.text import compare_on_text

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    settings = settings or Verify()
    if b is None and target_of(settings).is_here and not settings.low_memory:
        raise OptionError("give a second model, or say where to run this one: --python, --precision or --backend")
    with page_at(html, force) as write, ExitStack() as stack:
        on_text = _are_compared_on_text([a] if b is None else [a, b], settings)
        opened = _folder if on_text else _runnable
        reference = stack.enter_context(opened(a, options))
        candidate = reference if b is None else stack.enter_context(opened(b, options))
        errors: list[TensorError] = []

        def measure_tensors(pair: Pair, sample: Arrays) -> None:
            with suppress(RunError):  # the page then shows only the outputs
                errors.extend(errors_along(pair, sample))

        if on_text:
            report = compare_on_text(reference, candidate, settings, progress)
        else:
            report = compare(
                reference, candidate, settings, progress, on_worst_sample=measure_tensors if write else None
            )
        if write:
            from graphopt.analysis.html.contents import verify_page

            write(verify_page(report, reference.name, candidate.name, errors))
    return report


class _ProfileOptions(LoadOptions, PictureOptions, total=False):
    inputs: Samples | None
    input_shapes: Shapes
    python: PathLike | None
    precision: str
    backend: str
    low_memory: bool
    timeout: float | None


def profile(
    model: ModelSource,
    *,
    bits: int | None = None,
    block: int = 0,
    symmetric: bool = False,
    int8: bool = False,
    html: PathLike | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[_ProfileOptions],
) -> ProfileReport:
    """Each layer's size, time and range; with `bits` or `int8`, how far quantising it alone moves the outputs.

    `inputs`, `python` and the rest are as in `Verify`.
    """
    from graphopt.analysis.html.contents import profile_page
    from graphopt.analysis.profile import profiler
    from graphopt.graph.program import Program
    from graphopt.llm.inputs import arrays_of
    from graphopt.llm.texts import is_text
    from graphopt.quantization.recipe import Setting

    running: dict[str, Any] = dict(options)
    loading = take(running, LoadOptions)
    settings = Verify(**running)
    with page_at(html, force) as write:
        program = Program(document_of(model, **loading).copy())
        if program.document.llm and is_text(settings.inputs):
            settings = replace(settings, inputs=arrays_of(program.document, str(settings.inputs)))
        report = profiler.profile(program, Setting(bits, block, symmetric, int8=int8), settings, progress)
        if write:
            write(profile_page(report, running))
    return report


def _are_compared_on_text(models: list[ModelSource], settings: Verify) -> bool:
    """Folders are. So are their language models, if the inputs are text."""
    from graphopt.llm.texts import is_text

    def is_language_model(model: ModelSource) -> bool:
        if isinstance(model, Model):
            return document_of(model).llm is not None
        return isinstance(model, str | os.PathLike) and not is_onnx(model) and bool(llm_folder_around(Path(model)))

    if any(isinstance(model, str | os.PathLike) and os.path.isdir(model) for model in models):
        return True
    return is_text(settings.inputs) and all(map(is_language_model, models))


def _folder(model: ModelSource, options: LoadOptions) -> AbstractContextManager[Runnable]:
    from graphopt.frontends.huggingface.importer import import_checkpoint
    from graphopt.llm.engine import runnable_of, written_out

    if isinstance(model, str | os.PathLike) and is_checkpoint(model):
        return written_out(import_checkpoint(Path(model), NEWEST, may_tie=False))
    document = document_of(model, **options)
    if document.llm is None:
        raise OptionError(f"{document.name} is not in an LLM folder, so it cannot be compared with one")
    for source in document.sources:
        source.check_digest()
    return written_out(document) if isinstance(model, Model) else nullcontext(runnable_of(document))


def _runnable(model: ModelSource, options: LoadOptions) -> AbstractContextManager[Runnable]:
    from graphopt.runtime.runnable import as_stored, snapshot

    if isinstance(model, Model):
        return snapshot(document_of(model))
    if not is_onnx(model):
        return as_stored(document_of(model, **options))
    from graphopt.frontends.onnx.model import OnnxModel, name_of

    with naming(name_of(model)):
        return as_stored(OnnxModel(model, allow_outside_paths=options["allow_outside_paths"]).as_original())
