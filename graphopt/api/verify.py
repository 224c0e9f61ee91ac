"""Run two models, and compare their outputs."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from graphopt.analysis.html.writer import page_at
from graphopt.analysis.verify.compare import compare
from graphopt.analysis.verify.divergence import TensorError, errors_along
from graphopt.analysis.verify.page import verify_page
from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.report import VerifyReport
from graphopt.analysis.verify.text import compare_on_text
from graphopt.analysis.verify.vectors import compare_vectors
from graphopt.api.checkpoint_folders import reference_for
from graphopt.api.options import PageOptions
from graphopt.api.run import runnable_of
from graphopt.api.signature import public
from graphopt.api.state import HasState, ModelSource, document_of
from graphopt.errors import OptionError, RunError, option
from graphopt.files.load import LoadOptions
from graphopt.files.tflite_file import is_tflite
from graphopt.llm import engine
from graphopt.llm.folder import MODULES, VECTOR, is_checkpoint, llm_folder_around
from graphopt.llm.texts import is_text
from graphopt.mnn.model_file import is_onnx
from graphopt.runtime.options import Verify
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.storage.stream import Progress


@public(page=PageOptions, loading=LoadOptions.without("weights"))
def verify(
    a: ModelSource,
    b: ModelSource | None = None,
    settings: Verify | None = None,
    *,
    page: PageOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> VerifyReport:
    """Run two models on the same inputs, and compare their outputs.

    Args:
        a: The reference: a path, bytes or a Model. It runs here in float32; an ONNX model runs on onnxruntime,
            and a TFLite one on LiteRT.
            It may be an LLM folder or a checkpoint, which are compared on text.
        b: The model under test, which runs where `settings` says. Without it, `a` is compared with itself there.
        settings: A Verify, with the samples, the tolerance and the place to run.
        progress: Called with a label, the work done and the total.

    Returns:
        A VerifyReport. Its `ok` is False if an output is outside the tolerance.

    Raises:
        OptionError: The samples do not fit the models.
        RunError: A model cannot be run, or the two have different inputs or outputs.
    """
    settings = Verify() if settings is None else settings
    if not isinstance(settings, Verify):
        raise OptionError(f"`settings` must be a Verify, not {type(settings).__name__}")
    if b is None and settings.target.is_here and not settings.low_memory:
        places = f"{option('python')}, {option('precision')} or {option('backend')}"
        raise OptionError(f"give a second model, or say where to run this one with {places}")
    a = reference_for(a, b, progress)
    with page_at(page.html, page.force) as write, ExitStack() as stack:
        on_text = _are_compared_on_text([a] if b is None else [a, b], settings)
        if on_text:
            settings.refuse_metric_for_text()
        opened = _llm_folder if on_text else runnable_of
        reference = stack.enter_context(opened(a, loading))
        candidate = reference if b is None else stack.enter_context(opened(b, loading))
        errors: list[TensorError] = []

        def measure_tensors(pair: Pair, sample: Arrays) -> None:
            with suppress(RunError):  # the page then shows only the outputs
                errors.extend(errors_along(pair, sample))

        if on_text and VECTOR in (*reference.outputs, *candidate.outputs):
            report = compare_vectors(reference, candidate, settings, progress)
        elif on_text:
            report = compare_on_text(reference, candidate, settings, progress)
        else:
            on_worst_sample = measure_tensors if write else None
            report = compare(reference, candidate, settings, progress, on_worst_sample=on_worst_sample)
        if write:
            write(verify_page(report, reference.name, candidate.name, errors))
    return report


def _are_compared_on_text(models: list[ModelSource], settings: Verify) -> bool:
    """Folders are. So are their language models, if the inputs are text."""

    def is_language_model(model: ModelSource) -> bool:
        if isinstance(model, HasState):
            return document_of(model).companions is not None
        is_foreign = is_onnx(model) or is_tflite(model)
        return isinstance(model, str | os.PathLike) and not is_foreign and bool(llm_folder_around(Path(model)))

    if any(isinstance(model, str | os.PathLike) and os.path.isdir(model) for model in models):
        return True
    return is_text(settings.inputs) and all(map(is_language_model, models))


def _llm_folder(model: ModelSource, loading: LoadOptions) -> AbstractContextManager[Runnable]:
    if isinstance(model, str | os.PathLike) and is_checkpoint(model):
        from graphopt.frontends.huggingface.embeddings.importer import float_embedding_folder
        from graphopt.frontends.huggingface.importer import float_folder

        return (float_embedding_folder if Path(model, MODULES).exists() else float_folder)(Path(model))
    document = document_of(model, loading)
    if document.companions is None:
        raise OptionError(f"{document.name} is not in an LLM folder, so it cannot be compared with one")
    for file in document.source.files:
        file.check_digest()
    if isinstance(model, HasState) or document.path is None:
        return engine.written_out(document)
    return nullcontext(engine.runnable_of(document.path))
