"""`--verify`: judge a finished model against what it was made from, by what was done to it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from graphopt.analysis.reports import VerifyReport
from graphopt.analysis.verify.compare import compare
from graphopt.analysis.verify.text import EXACT_KL, INTEGER_KL, compare_on_text
from graphopt.api.history import History, fixed_shapes
from graphopt.compat.releases import NEWEST
from graphopt.errors import VerificationError
from graphopt.external.reader import load_document
from graphopt.frontends.huggingface.importer import import_checkpoint
from graphopt.llm.engine import runnable_of, written_out
from graphopt.llm.texts import is_text
from graphopt.mnn.document import Document
from graphopt.runtime.options import FLOAT16_ERROR, Verify
from graphopt.runtime.runnable import Runnable, as_stored
from graphopt.storage.stream import Progress


def approve(
    document: Document, history: History, staged: Path, path: Path, options: Verify, progress: Progress | None
) -> VerifyReport:
    """Raises VerificationError unless it passes. `staged` is the document on disk, on its way to `path`."""
    if options.inputs is None and not options.input_shapes:  # noise is not what it was rounded for
        options = replace(options, inputs=history.calibration)
    came_whole = document.checkpoint or (document.came_as_a_folder and options.inputs is None)
    if document.llm and (came_whole or is_text(options.inputs)):
        # Only the files that change are staged, and the engine needs them all.
        with as_it_came(document) as original, written_out(document) as result:
            expected = INTEGER_KL if history.expected_error > FLOAT16_ERROR else EXACT_KL
            report = compare_on_text(original, result, options, progress, expected)
    else:
        report = _compare(document, history, Runnable.of(staged, f"the new {path}"), options, progress)
    if not report.ok:
        where = f"; they first part at {report.culprit}" if report.culprit else ""
        where += "; the inputs were made up, so try real ones with --inputs" if report.made_up_inputs else ""
        there = f"on {report.runtime}, " if report.runtime else ""
        name, how = _worst(report)
        raise VerificationError(
            f"{path} was not written: {there}its output '{name}' differs from {document.name}'s ({how}){where}",
            report,
        )
    return report


def as_it_came(document: Document) -> AbstractContextManager[Runnable]:
    """An LLM folder, whatever has been done to it since."""
    if document.checkpoint:
        return written_out(import_checkpoint(document.checkpoint, NEWEST, may_tie=False))
    assert document.path is not None
    return nullcontext(runnable_of(load_document(document.path, ignore_fingerprint=True)))


def _compare(
    document: Document, history: History, result: Runnable, options: Verify, progress: Progress | None
) -> VerifyReport:
    if (built_in := history.built_in) is not None:
        options = replace(options, mean=built_in.mean, std=built_in.std, bgr=built_in.bgr)
    shapes = fixed_shapes(options.input_shapes) if document.original else options.input_shapes
    with as_stored(document) as original:
        return compare(
            original,
            result,
            replace(options, input_shapes={**history.input_shapes, **shapes}),
            progress,
            expected_error=history.expected_error,
            pooled=history.is_pooled,
            old_names=history.old_names,
        )


def _worst(report: VerifyReport) -> tuple[str, str]:
    worst = next(output for output in report.outputs if not output.ok)
    if worst.problem:
        return worst.name, worst.problem
    error = worst.relative_l2 if report.pooled else worst.worst_relative_l2
    measure, error = ("KL", worst.kl_divergence) if report.perplexity else ("relative L2 error", error)
    return worst.name, f"{measure} {error:.3g}, tolerance {report.tolerance:g}"
