"""Ask about models without changing them."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from graphopt.analysis.options import Verify, target_of
from graphopt.errors import OptionError
from graphopt.mnn.document import Document
from graphopt.mnn.loading import Loader, LoadOptions, Source, load_document
from graphopt.mnn.releases import Release
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspection import InspectReport
    from graphopt.analysis.reports import CheckReport, DiffReport, VerifyReport


def inspect(model: Source) -> InspectReport:
    """Describe a model. Its weight file is not opened, and need not exist."""
    from graphopt.analysis.inspection import inspect_document

    return inspect_document(Loader(open_weights=False).load(model))


def check(model: Source, *, min_runtime: str | None = None, **options: Unpack[LoadOptions]) -> CheckReport:
    """Look for anything that would crash the runtime or mislead it, without running it.

    A form that the release `min_runtime` lacks is an error.
    """
    from graphopt.analysis.checking import check_model

    return check_model(model, None if min_runtime is None else Release.parse(min_runtime), **options)


def diff(a: Source, b: Source, *, ignore_fingerprint: bool = False, allow_outside_paths: bool = False) -> DiffReport:
    """Compare two models' ops and weights, however each is stored."""
    from graphopt.analysis.difference import diff_documents

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    return diff_documents(load_document(a, **options), load_document(b, **options))


def verify(
    a: Source,
    b: Source | None = None,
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
    from graphopt.runtime.runnable import as_stored

    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    settings = settings or Verify()
    if b is None and target_of(settings).is_here and not settings.low_memory:
        raise OptionError("give a second model, or say where to run this one: --python, --precision or --backend")
    with ExitStack() as stack:
        reference = stack.enter_context(as_stored(_runnable(a, options)))
        candidate = reference if b is None else stack.enter_context(as_stored(_runnable(b, options)))
        return compare(reference, candidate, settings, progress)


def _runnable(model: Source, options: LoadOptions) -> Document:
    if isinstance(model, bytes | bytearray | memoryview) or Path(model).suffix.lower() != ".onnx":
        return load_document(model, **options)
    from graphopt.onnx_import.outline import read_original

    return read_original(Path(model))
