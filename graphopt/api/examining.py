"""Ask about models without changing them."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Unpack

from graphopt.analysis.options import Verify, target_of
from graphopt.api.options import PictureOptions, take
from graphopt.errors import OptionError, naming
from graphopt.mnn.loading import Loader, LoadOptions, PathLike
from graphopt.mnn.model_file import is_onnx
from graphopt.mnn.releases import Release
from graphopt.model import Model, ModelSource, Shapes, document_of
from graphopt.page.writing import page_at
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspection import InspectReport
    from graphopt.analysis.reports import CheckReport, DiffReport, VerifyReport
    from graphopt.profiling.report import ProfileReport
    from graphopt.runtime.runnable import Runnable
    from graphopt.runtime.samples import Samples


def inspect(model: ModelSource) -> InspectReport:
    """Describe a model. Its weight file is not opened, and need not exist. Of an ONNX model, say if it converts."""
    from graphopt.analysis.inspection import inspect_document

    if not isinstance(model, Model) and is_onnx(model):
        from graphopt.onnx_import.inspection import inspect_onnx
        from graphopt.onnx_import.model import OnnxModel, name_of

        with naming(name_of(model)):
            return inspect_onnx(OnnxModel(model))
    return model.inspect() if isinstance(model, Model) else inspect_document(Loader(open_weights=False).load(model))


def check(model: ModelSource, *, min_runtime: str | None = None, **options: Unpack[LoadOptions]) -> CheckReport:
    """Look for anything that would crash the runtime or mislead it, without running it.

    A form that the release `min_runtime` lacks is an error.
    """
    from graphopt.analysis.checking import check_model

    source = document_of(model, **options) if isinstance(model, Model) else model
    return check_model(source, None if min_runtime is None else Release.parse(min_runtime), **options)


def diff(
    a: ModelSource,
    b: ModelSource,
    *,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
    html: PathLike | None = None,
) -> DiffReport:
    """Compare two models' ops and weights, however each is stored."""
    from graphopt.analysis.difference import diff_documents

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    with page_at(html) as write:
        documents = document_of(a, **options), document_of(b, **options)
        report = diff_documents(*documents)
        if write:
            from graphopt.page.contents import diff_page

            write(diff_page(report, *documents))
    return report


def verify(
    a: ModelSource,
    b: ModelSource | None = None,
    settings: Verify | None = None,
    *,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
    progress: Progress | None = None,
    html: PathLike | None = None,
) -> VerifyReport:
    """Run two models and compare their outputs. `a` is the reference. An .onnx file runs on onnxruntime.

    `b` runs where `settings` says. Without `b`, `a` is compared with itself there.
    """
    from graphopt.analysis.verification import compare

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    settings = settings or Verify()
    if b is None and target_of(settings).is_here and not settings.low_memory:
        raise OptionError("give a second model, or say where to run this one: --python, --precision or --backend")
    with page_at(html) as write, ExitStack() as stack:
        reference = stack.enter_context(_runnable(a, options))
        candidate = reference if b is None else stack.enter_context(_runnable(b, options))
        report = compare(reference, candidate, settings, progress)
        if write:
            from graphopt.analysis.divergence import errors_along
            from graphopt.page.contents import verify_page

            write(verify_page(report, reference.name, candidate.name, errors_along(reference, candidate, settings)))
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
    progress: Progress | None = None,
    **options: Unpack[_ProfileOptions],
) -> ProfileReport:
    """Each layer's size, time and range; with `bits` or `int8`, how far quantising it alone moves the outputs.

    `inputs`, `python` and the rest are as in `Verify`.
    """
    from graphopt.graph.program import Program
    from graphopt.page.contents import profile_page
    from graphopt.passes.quantize.recipe import Setting
    from graphopt.profiling import profiler

    running: dict[str, Any] = dict(options)
    loading = take(running, LoadOptions)
    settings = Verify(**running)
    with page_at(html) as write:
        program = Program(document_of(model, **loading).copy())
        report = profiler.profile(program, Setting(bits, block, symmetric, int8=int8), settings, progress)
        if write:
            write(profile_page(report))
    return report


def _runnable(model: ModelSource, options: LoadOptions) -> AbstractContextManager[Runnable]:
    from graphopt.runtime.runnable import as_stored, snapshot

    if isinstance(model, Model):
        return snapshot(document_of(model))
    if not is_onnx(model):
        return as_stored(document_of(model, **options))
    from graphopt.onnx_import.model import OnnxModel, name_of

    with naming(name_of(model)):
        return as_stored(OnnxModel(model, allow_outside_paths=options["allow_outside_paths"]).as_original())
