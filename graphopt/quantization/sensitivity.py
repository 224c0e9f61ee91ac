"""How far each layer moves the outputs, if it alone is quantized."""

from collections.abc import Sequence
from dataclasses import replace

from graphopt.errors import OptionError, option
from graphopt.graph.program import Program
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.int8_pipeline import calibrated_for_int8
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.pipeline import no_progress
from graphopt.quantization.plan import make_plan
from graphopt.quantization.probes import Version, scores_of
from graphopt.quantization.rounding import round_layers
from graphopt.quantization.trials import Results, Trials
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Judge
from graphopt.runtime.process import Arrays
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.storage.stream import Progress


def layer_errors(
    program: Program, options: QuantizeOptions, samples: Sequence[Arrays], progress: Progress | None
) -> dict[str, float]:
    """By layer name. `program` is not changed. Only int8 is calibrated, and on the same samples."""
    if not (options.bit_width or options.int8):
        raise OptionError(f"{option('block')} and {option('symmetric')} need {option('bits')}")
    options = options if options.int8 else replace(options, plain=True)
    plan, progress = make_plan(program.copy(), options, None, has_samples=options.int8), progress or no_progress

    def errors(changes: dict[Layer, Results], version: Version, original: Runnable) -> dict[str, float]:
        reference = Reference.of(original, samples, Judge.of(original, options.metric))
        scores = scores_of(list(changes.values()), version, reference, progress)
        return {layer.name: score.error for layer, score in zip(changes, scores, strict=True)}

    if options.int8:
        data = CalibrationSet.given(samples, plan.program, holds_out=False)
        with calibrated_for_int8(plan, data, progress) as (layers, rounding):
            results = rounding.results
            return errors({x: {x: results[x]} for x in plan.int8 if x in results}, layers.alone, layers.model)
    results = round_layers(plan, None, progress).results
    with snapshot(plan.program.document) as original:
        changes: dict[Layer, Results] = {layer: plan.with_tied({layer: own}) for layer, own in results.items()}
        return errors(changes, Trials(plan.program, original).patched, original)
