"""Quantize an embedding model: calibrate it on sentences, and measure its vectors on the engine."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphopt.errors import OptionError, RunError, UnsupportedError, option
from graphopt.graph.program import Program
from graphopt.llm.embedding import LEAST_COSINE, VECTOR_ERROR, EmbeddingEngine, EmbeddingRuntime, Likeness, arrays_for
from graphopt.llm.embedding_table import BLOCK, bytes_beside_the_model, folder_of, put_table, table_bits_for, with_table
from graphopt.llm.engine import written_out
from graphopt.llm.folder import CONFIG, LlmFolder
from graphopt.llm.sentences import Sentences, sentences_for
from graphopt.mnn.document import Document
from graphopt.mnn.values import Array
from graphopt.mnn.version import Release
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.outcome import Outcome
from graphopt.quantization.pipeline import quantize
from graphopt.quantization.reports import EmbeddingReport
from graphopt.runtime.target import calibration_target
from graphopt.storage.stream import Progress

_BITS = 8
# Other texts, and float16 arithmetic, may leave a vector this much further off than the worst that was measured.
_MARGIN = 1.5


class _Attempt(NamedTuple):
    options: QuantizeOptions
    table_bits: int  # 16 leaves it as it is


def quantize_embedding_model(
    program: Program, options: QuantizeOptions, text: Path | None, min_runtime: Release | None, progress: Progress
) -> Outcome:
    """Without a bit width or a limit, it gets 8 bits if its vectors stay close enough, and float16 if not."""
    _refuse_what_does_not_apply(options, folder_of(program.document))
    is_default = not (options.bit_width or options.has_target or options.recipe is not None)
    if options.bit_width not in (16, 32):
        options = replace(options, block=BLOCK if options.block is None else options.block)
    if is_default:
        options = replace(options, bits=_BITS, max_error=math.inf, widths=())
    options.refuse_incomplete(has_samples=text is not None)
    if options.plain:
        return _quantized(program, _Attempt(options, table_bits_for(program, options)), None, min_runtime, progress)

    sentences = sentences_for(text)
    try:
        judge = _Judge(program.document, sentences.held_out, progress)
    except RunError as error:
        raise RunError(f"{error}. {option('plain', True)} quantizes it without running it") from error
    notes = []
    for attempt in _attempts(program, options, is_default):
        outcome = _quantized(program, attempt, sentences, min_runtime, progress)
        likeness = judge.likeness(outcome.program.document)
        if is_default and not likeness.worst_error * _MARGIN <= VECTOR_ERROR and not attempt.options.fp16:
            notes.append(
                f"it has float16 weights: at 8 bits its worst cosine was {likeness.worst_cosine:.5f}, which leaves no "
                f"safe margin above {LEAST_COSINE:g}; {option('bits', 8)} takes 8 bits all the same"
            )
        elif likeness.error <= (options.max_error or math.inf):
            return _finished(outcome, options, likeness, judge, sentences, notes)
    if not math.isfinite(likeness.error):
        raise UnsupportedError(f"{program.name}: once it is quantized, it gives NaN or infinity")
    raise UnsupportedError(
        f"{program.name} cannot meet {option('max_error', options.max_error)}: with float16 weights the error is "
        f"{likeness.error:.3g}; try {option('fp32', True)}"
    )


def _refuse_what_does_not_apply(options: QuantizeOptions, llm: LlmFolder) -> None:
    if options.int8:
        raise OptionError(f"{option('int8')} cannot be used with an embedding model; use {option('bits')}")
    if "metric" in options.given():
        raise OptionError(
            f"{option('metric')} cannot be used with an embedding model, which is measured by its vectors"
        )
    if options.embedding_bits == 32:
        raise OptionError(f"the engine reads no float32 embedding table; use {option('embedding_bits', 16)}")
    if llm.new_files is None and options.embedding_bits not in (None, "keep"):
        raise OptionError(f"for an embedding model, {option('embedding_bits')} works only as a checkpoint is converted")


def _attempts(program: Program, options: QuantizeOptions, is_default: bool) -> Iterator[_Attempt]:
    """The smallest first. A search does not see the error of the embedding table, so a limit leaves room for that."""
    table_bits, limit = table_bits_for(program, options), options.max_error or math.inf
    wider_table = 16 if options.embedding_bits is None else table_bits
    if limit == math.inf:
        yield _Attempt(options, table_bits)
    else:
        yield _Attempt(replace(options, max_error=0.9 * limit), table_bits)
        yield _Attempt(replace(options, max_error=0.7 * limit), wider_table)
    if is_default or limit < math.inf:
        yield _Attempt(QuantizeOptions(fp16=True, skip=options.skip), wider_table)


def _quantized(
    program: Program, attempt: _Attempt, sentences: Sentences | None, min_runtime: Release | None, progress: Progress
) -> Outcome:
    """A copy."""
    # The tables inside the graph are those of positions. They are small, and a few huge channels make 8 bits coarse.
    version = program.copy()
    options = replace(attempt.options, embedding_bits=32 if attempt.options.bit_width == 32 else 16)
    table = put_table(version.document, attempt.table_bits)
    if options.max_size is not None:
        beside = bytes_beside_the_model(version.document)
        if beside >= options.max_size:
            raise UnsupportedError(
                f"{program.name} cannot fit in {options.max_size:,} bytes: its embedding table and tokenizer alone "
                f"take {beside:,}"
            )
        options = replace(options, max_size=options.max_size - beside)
    samples = None
    if sentences and options.bit_width not in (16, 32):
        samples = arrays_for(version.document, sentences.calibration)
    try:
        outcome = quantize(version, options, samples, min_runtime=min_runtime, progress=progress)
    except UnsupportedError as error:
        if options.max_size is None:
            raise
        raise UnsupportedError(f"{error}. That is beside {beside:,} bytes of embedding table and tokenizer") from error
    return outcome._replace(report=with_table(outcome.report, table))


def _finished(
    outcome: Outcome, options: QuantizeOptions, likeness: Likeness, judge: "_Judge", texts: Sentences, notes: list[str]
) -> Outcome:
    """`memory: low` saves an app memory, but rounds activations. So it is set only where that does no harm."""
    document, report = outcome.program.document, outcome.report
    llm, low = folder_of(document), None
    if llm.new_files is not None and any(layer.encoding_after.startswith("int") for layer in report.layers):
        low = judge.likeness(document, low_memory=True)
        # ARM's kernels lose more by it than those of x86.
        harmless = max(VECTOR_ERROR / _MARGIN**2, 1.05 * likeness.worst_error)
        if low.worst_error <= harmless and low.error <= (options.max_error or math.inf):
            llm.configs, likeness = llm.configs | {CONFIG: llm.configs[CONFIG] | {"memory": "low"}}, low
    measured = EmbeddingReport(
        worst_cosine=likeness.worst_cosine,
        mean_cosine=likeness.mean_cosine,
        worst_cosine_in_low_memory=low.worst_cosine if low and low is not likeness else None,
        measured_on="given" if texts.are_measured_on_given_text else "default",
    )
    report = replace(
        report,
        embedding=measured,
        output_error=likeness.error,
        held_out_samples=len(texts.held_out),
        measure="relative L2 error of the vectors",
        measured_on=f"{len(texts.held_out)} held-out sentences",
        max_error=options.max_error if options.has_target else None,
        notes=[*notes, *report.notes],
    )
    return Outcome(
        outcome.program, report, max(_MARGIN * likeness.worst_error, min(outcome.expected_error, VECTOR_ERROR))
    )


class _Judge:
    """Compares the vectors of versions of a folder with its own."""

    def __init__(self, original: Document, texts: Sequence[str], progress: Progress) -> None:
        self._texts, self._progress = texts, progress
        self._expected = self._vectors(original, False, "Running the original")
        if not np.isfinite(self._expected).all():
            raise UnsupportedError(f"{original.name} gives NaN or infinity")

    def likeness(self, version: Document, low_memory: bool = False) -> Likeness:
        low_memory |= folder_of(version).setting("memory", "low") == "low"
        return Likeness.of(self._expected, self._vectors(version, low_memory, "Measuring"))

    def _vectors(self, document: Document, low_memory: bool, label: str) -> Array:
        with written_out(document) as folder, EmbeddingRuntime() as runtime:
            engine = EmbeddingEngine(runtime, folder, calibration_target(low_memory=low_memory))
            return engine.vectors(self._texts, self._progress, label)
