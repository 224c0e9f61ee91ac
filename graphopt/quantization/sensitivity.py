"""How far each layer moves the outputs, if it alone is quantized."""

from collections.abc import Sequence

from graphopt.errors import OptionError, option
from graphopt.graph.program import Program
from graphopt.quantization.calibration import CalibrationSet
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.pipeline import calibrated_for_int8, no_progress
from graphopt.quantization.plan import make_plan
from graphopt.quantization.rounding import round_layers
from graphopt.quantization.trials import Trials, errors_alone
from graphopt.runtime.process import Arrays
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import snapshot
from graphopt.storage.stream import Progress


def layer_errors(
    program: Program, options: QuantizeOptions, samples: Sequence[Arrays], progress: Progress | None
) -> dict[str, float]:
    """By layer name. `program` is not changed. Only int8 is calibrated, and on the same samples."""
    if not (options.bit_width or options.int8):
        raise OptionError(f"{option('block')} and {option('symmetric')} need {option('bits')}")
    plan, progress = make_plan(program.copy(), options, None, has_samples=options.int8), progress or no_progress
    if options.int8:
        with calibrated_for_int8(plan, CalibrationSet.of(samples, plan), progress) as (layers, rounding):
            errors = layers.errors_alone(rounding.results, layers.reference(samples))
    else:
        results = round_layers(plan, None, progress).results
        with snapshot(plan.program.document) as original:
            trials, reference = Trials(plan.program, original), Reference.of(original, samples)
            changes = {layer: plan.with_tied({layer: result}) for layer, result in results.items()}
            errors = errors_alone(changes, trials.patched, reference, progress)
    return {layer.name: error for layer, error in errors.items()}
