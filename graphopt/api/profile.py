"""Measure each layer of a model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from graphopt.analysis.html.writer import page_at
from graphopt.analysis.profile import profiler
from graphopt.analysis.profile.page import profile_page
from graphopt.analysis.profile.report import ProfileReport
from graphopt.api.options import PageOptions
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, state_of
from graphopt.files.load import LoadOptions
from graphopt.llm.embedding import arrays_for, is_embedding_folder
from graphopt.llm.inputs import arrays_of
from graphopt.llm.sentences import sentences_in
from graphopt.llm.texts import is_text
from graphopt.quantization.options import QuantizeOptions
from graphopt.runtime.options import Verify
from graphopt.storage.stream import Progress

_SENTENCES = 4  # few, since the model is run on them once for each layer


@public(
    trial=QuantizeOptions.pick("bits", "block", "symmetric", "int8"),
    settings=Verify.without("tolerance"),
    page=PageOptions,
    loading=LoadOptions,
)
def profile(
    model: ModelSource,
    *,
    trial: QuantizeOptions,
    settings: Verify,
    page: PageOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> ProfileReport:
    """Measure each layer's size, time and range of values.

    With `bits` or `int8`, also measure how far quantizing that layer alone moves the outputs. Times are those of the
    runtime that `python`, `precision` and `backend` name. All else is measured here in float32.

    Args:
        model: A path, bytes or a Model.
        progress: Called with a label, the work done and the total.

    Returns:
        A ProfileReport.

    Raises:
        OptionError: The samples do not fit the model.
        RunError: The model cannot be run.
    """
    with page_at(page.html, page.force) as write:
        program, given = state_of(model, loading).program, settings.given()
        if is_embedding_folder(program.document) and is_text(settings.inputs):
            sentences = sentences_in(Path(str(settings.inputs)))[:_SENTENCES]
            settings = replace(settings, inputs=arrays_for(program.document, sentences))
        elif program.document.companions and is_text(settings.inputs):
            settings = replace(settings, inputs=arrays_of(program.document, str(settings.inputs)))
        report = profiler.profile(program, trial, settings, progress)
        if write:
            write(profile_page(report, given))
    return report
