"""The `verify` option: judge a finished model against what it was made from, by what was done to it."""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from graphopt.analysis.verify.compare import compare
from graphopt.analysis.verify.expectation import Expectation
from graphopt.analysis.verify.report import VerifyReport
from graphopt.analysis.verify.text import compare_on_text
from graphopt.analysis.verify.vectors import compare_vectors
from graphopt.api.state import ModelState, fixed_shapes
from graphopt.errors import VerificationError, option
from graphopt.llm.embedding import is_embedding_folder
from graphopt.llm.engine import runnable_of, written_out
from graphopt.llm.folder import llm_folder_of
from graphopt.llm.texts import is_text
from graphopt.mnn.document import Document
from graphopt.runtime.options import Verify
from graphopt.runtime.runnable import ConvertedSource, Runnable, as_stored
from graphopt.storage.stream import Progress


def verify_result(
    document: Document, state: ModelState, staged: Path, path: Path, options: Verify, progress: Progress | None
) -> VerifyReport:
    """Raises VerificationError unless it passes. `staged` is the document on disk, on its way to `path`."""
    made_up = None
    if options.inputs is None and not options.input_shapes:  # noise is not what it was quantized for
        if state.calibration is None and state.made_up and state.made_up.fits(fixed_shapes(state.input_shapes)):
            made_up = state.made_up
        options = replace(options, inputs=made_up.samples if made_up else state.calibration)
    llm, is_converted = llm_folder_of(document), isinstance(document.source, ConvertedSource)
    if llm and (is_converted or is_text(options.inputs) or (llm.is_named_as_a_folder and options.inputs is None)):
        options.refuse_metric_for_text()
        # Only the files that change are staged, and the engine needs them all.
        before = as_stored(document.source) if is_converted else nullcontext(runnable_of(llm.model_path))
        with before as original, written_out(document) as result:
            if is_embedding_folder(document):
                report = compare_vectors(original, result, options, progress, state.expected_error)
            else:
                report = compare_on_text(original, result, options, progress, state.expected_kl)
    else:
        report = _compare(document, state, Runnable.of(staged, f"the new {path}"), options, progress)
        if made_up:
            report = replace(report, made_up_inputs=made_up.description.removeprefix("made-up "))
    if not report.ok:
        there = f"on {report.runtime}, " if report.runtime else ""
        raise VerificationError(f"{path} was not written: {there}{_failure(report, document.name)}", report)
    return report


def _compare(
    document: Document, state: ModelState, result: Runnable, options: Verify, progress: Progress | None
) -> VerifyReport:
    if (built_in := state.built_in) is not None:
        options = replace(options, mean=built_in.mean, std=built_in.std, bgr=built_in.bgr)
    is_converted = isinstance(document.source, ConvertedSource)
    shapes = fixed_shapes(options.input_shapes) if is_converted else options.input_shapes
    with as_stored(document.source) as original:
        return compare(
            original,
            result,
            replace(options, input_shapes={**state.input_shapes, **shapes}),
            progress,
            expected=Expectation(state.expected_error, state.is_pooled, state.metric, state.error_by_metric),
            old_names=state.old_names,
        )


def _failure(report: VerifyReport, original: str) -> str:
    output = next(output for output in report.outputs if not output.ok)
    measure, error = "KL" if report.perplexity else report.judged_by, report.judged_error(output)
    how = output.problem or f"{measure} {math.inf if error is None else error:.3g}, tolerance {report.tolerance:g}"
    parts = [f"its output '{output.name}' differs from {original}'s ({how})"]
    if report.culprit:
        parts.append(f"the difference starts at {report.culprit}")
    if report.made_up_inputs:
        parts.append(f"the inputs were made up, so try real ones with {option('Verify.inputs')}")
    return "; ".join(parts)
