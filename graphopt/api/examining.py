"""Ask about models without changing them."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Unpack

from graphopt.analysis.options import Verify, target_of
from graphopt.errors import OptionError, naming
from graphopt.mnn.loading import Loader, LoadOptions
from graphopt.mnn.model_file import is_onnx
from graphopt.mnn.releases import Release
from graphopt.model import Model, ModelSource, document_of
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspection import InspectReport
    from graphopt.analysis.reports import CheckReport, DiffReport, VerifyReport
    from graphopt.runtime.runnable import Runnable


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
    a: ModelSource, b: ModelSource, *, ignore_fingerprint: bool = False, allow_outside_paths: bool = False
) -> DiffReport:
    """Compare two models' ops and weights, however each is stored."""
    from graphopt.analysis.difference import diff_documents

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    return diff_documents(document_of(a, **options), document_of(b, **options))


def verify(
    a: ModelSource,
    b: ModelSource | None = None,
    settings: Verify | None = None,
    *,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
    progress: Progress | None = None,
) -> VerifyReport:
    """Run two models and compare their outputs. `a` is the reference. An .onnx file runs on onnxruntime.

    `b` runs where `settings` says. Without `b`, `a` is compared with itself there.
    """
    from graphopt.analysis.verification import compare

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    settings = settings or Verify()
    if b is None and target_of(settings).is_here and not settings.low_memory:
        raise OptionError("give a second model, or say where to run this one: --python, --precision or --backend")
    with ExitStack() as stack:
        reference = stack.enter_context(_runnable(a, options))
        candidate = reference if b is None else stack.enter_context(_runnable(b, options))
        return compare(reference, candidate, settings, progress)


def _runnable(model: ModelSource, options: LoadOptions) -> AbstractContextManager[Runnable]:
    from graphopt.runtime.runnable import as_stored, snapshot

    if isinstance(model, Model):
        return snapshot(document_of(model))
    if not is_onnx(model):
        return as_stored(document_of(model, **options))
    from graphopt.onnx_import.model import OnnxModel, name_of

    with naming(name_of(model)):
        return as_stored(OnnxModel(model, allow_outside_paths=options["allow_outside_paths"]).as_original())
