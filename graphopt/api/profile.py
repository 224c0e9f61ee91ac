"""Measure each layer of a model, or compare the speed of two models."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from graphopt.analysis.html.writer import page_at
from graphopt.analysis.profile import profiler
from graphopt.analysis.profile.comparison import compare_speed
from graphopt.analysis.profile.page import profile_page
from graphopt.analysis.profile.report import ProfileReport, SpeedReport
from graphopt.api.options import PageOptions
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, state_of
from graphopt.errors import OptionError, option
from graphopt.files.load import LoadOptions
from graphopt.llm.embedding import arrays_for, is_embedding_folder
from graphopt.llm.inputs import arrays_of
from graphopt.llm.sentences import sentences_in
from graphopt.llm.texts import is_text
from graphopt.mnn.document import Document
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
    other: ModelSource | None = None,
    *,
    trial: QuantizeOptions,
    settings: Verify,
    page: PageOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> ProfileReport | SpeedReport:
    """Measure each layer's size, time and range of values, or compare the speed of two models.

    With `bits` or `int8`, also measure how far quantizing that layer alone moves the outputs. Times are those of the
    runtime that `python`, `precision` and `backend` name. All else is measured here in float32.

    Args:
        model: A path, bytes or a Model.
        other: A second model. The two are then timed in alternating runs, in total and by op type.
        progress: Called with a label, the work done and the total.

    Returns:
        A ProfileReport, or for two models a SpeedReport.

    Raises:
        OptionError: The samples do not fit the model.
        RunError: The model cannot be run.
    """
    if other is not None:
        for_one = [*trial.given(), *page.given(), *({"metric", "weights"} & {*settings.given(), *loading.given()})]
        if for_one:
            raise OptionError(f"{option(for_one[0])} is for one model; leave it out to compare the speed of two")
        programs = [state_of(each, loading).program for each in (model, other)]
        if isinstance(settings.inputs, Iterator):  # both models read it
            settings = replace(settings, inputs=list(settings.inputs))
        return compare_speed(programs, [_with_text_read(each.document, settings) for each in programs], progress)
    with page_at(page.html, page.force) as write:
        program, given = state_of(model, loading).program, settings.given()
        report = profiler.profile(program, trial, _with_text_read(program.document, settings), progress)
        if write:
            write(profile_page(report, given))
    return report


def _with_text_read(document: Document, settings: Verify) -> Verify:
    """Text as the arrays that the model of an LLM folder takes."""
    if is_embedding_folder(document) and is_text(settings.inputs):
        sentences = sentences_in(Path(str(settings.inputs)))[:_SENTENCES]
        return replace(settings, inputs=arrays_for(document, sentences))
    if document.companions and is_text(settings.inputs):
        return replace(settings, inputs=arrays_of(document, str(settings.inputs)))
    return settings
