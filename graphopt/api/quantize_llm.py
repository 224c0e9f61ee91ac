"""`quantize` for a language model, which has its own defaults and is calibrated on text."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.api.options import CalibrationOptions
from graphopt.api.state import ModelState
from graphopt.compat.releases import HALF_SCALES, uses
from graphopt.errors import OptionError, option
from graphopt.mnn.version import Release
from graphopt.quantization.options import QuantizeOptions
from graphopt.runtime.options import FLOAT16_ERROR, INTEGER_ERROR, INTEGER_KL
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.quantization.outcome import Outcome

_BITS, _BLOCK = 4, 64
# Texts differ, so a KL that was measured on one may be this much higher on another.
_MARGIN = 1.5


def with_checkpoint_defaults(options: QuantizeOptions, release: Release) -> QuantizeOptions:
    _refuse_what_does_not_apply(options)
    if options.bit_width in (16, 32):
        return options
    return replace(
        options,
        bits=_BITS if options.bits is None and not options.has_target else options.bits,
        block=_BLOCK if options.block is None else options.block,
        fp16_scales=options.fp16_scales or release >= HALF_SCALES.first,
    )


def quantize_language_model(
    state: ModelState, options: QuantizeOptions, samples: CalibrationOptions, is_external: bool, progress: Progress
) -> Outcome:
    from graphopt.llm.quantize import quantize_on_text, quantize_plainly
    from graphopt.quantization.outcome import Outcome

    _refuse_what_does_not_apply(options)
    if options.max_size is not None and not is_external:
        raise OptionError(f"for a language model, {option('max_size')} needs {option('external', True)}")
    text = None if samples.calibration is None else str(samples.calibration)
    options.refuse_incomplete(has_samples=text is not None)
    if options.plain or (options.bit_width in (16, 32) and options.recipe is None):
        report = quantize_plainly(state.program, options, state.min_runtime, progress)
    else:
        # Float16 scales cost no release that could run the folder before.
        needed = (state.min_runtime,) if state.min_runtime else (use.bug.first for use in uses(state.document))
        is_recent = any(release >= HALF_SCALES.first for release in needed)
        block = _BLOCK if options.block is None else options.block
        options = replace(options, block=block, fp16_scales=options.fp16_scales or is_recent)
        report = quantize_on_text(state.program, options, text, state.min_runtime, progress)
    encodings = {layer.encoding_after for layer in report.layers}
    if encodings <= {"float16", "float32"}:
        return Outcome(state.program, report, FLOAT16_ERROR if "float16" in encodings else 0)
    measured = report.language.kl_divergence if report.language else 0
    state.expected_kl = max(state.expected_kl, INTEGER_KL, _MARGIN * measured)
    return Outcome(state.program, report, INTEGER_ERROR)


def quantize_embedding_folder(
    state: ModelState, options: QuantizeOptions, samples: CalibrationOptions, is_external: bool, progress: Progress
) -> Outcome:
    from graphopt.llm.quantize_embeddings import quantize_embedding_model

    if options.max_size is not None and not is_external:
        raise OptionError(f"for an embedding model, {option('max_size')} needs {option('external', True)}")
    if samples.calibration == "self":
        raise OptionError(f"an embedding model writes no text; give {option('calibration')} a file, or leave it out")
    text = None if samples.calibration is None else Path(str(samples.calibration))
    return quantize_embedding_model(state.program, options, text, state.min_runtime, progress)


def _refuse_what_does_not_apply(options: QuantizeOptions) -> None:
    if options.int8:
        raise OptionError(f"{option('int8')} cannot be used with a language model; use {option('bits')}")
    if "metric" in options.given():
        raise OptionError(f"{option('metric')} cannot be used with a language model, which is measured by its KL")
