"""`quantize` for a language model, which has its own defaults and is calibrated on text."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from graphopt.api.options import CalibrationOptions
from graphopt.api.state import ModelState
from graphopt.compat.releases import HALF_SCALES
from graphopt.mnn.version import Release
from graphopt.quantization.options import QuantizeOptions
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.quantization.pipeline import Outcome

_BITS, _BLOCK = 4, 64


def with_checkpoint_defaults(options: QuantizeOptions, release: Release) -> QuantizeOptions:
    options.refuse_for_language_model()
    if options.fp16 or options.fp32:
        return options
    return replace(
        options,
        bits=_BITS if options.bits is None else options.bits,
        block=_BLOCK if options.block is None else options.block,
        fp16_scales=options.fp16_scales or release >= HALF_SCALES.first,
    )


def quantize_language_model(
    state: ModelState, options: QuantizeOptions, samples: CalibrationOptions, progress: Progress
) -> Outcome:
    from graphopt.llm.calibration import calibrate_on_text
    from graphopt.quantization.pipeline import quantize

    if samples.calibration is None:
        return quantize(state.program, replace(options, plain=True), min_runtime=state.min_runtime, progress=progress)
    options.refuse_for_language_model()
    calibrator = partial(calibrate_on_text, str(samples.calibration))
    return quantize(state.program, options, calibrator, min_runtime=state.min_runtime, progress=progress)
