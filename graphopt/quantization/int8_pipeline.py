"""The stages of `quantize` for a model that is to compute in int8. A layer is widened by leaving it in float."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphopt.mnn.encodings import FLOAT32
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.nearest import encode
from graphopt.quantization.calibration import calibrate
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.int8.layers import Int8Layers
from graphopt.quantization.outcome import Outcome
from graphopt.quantization.plan import Plan
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.rounding import Rounding, round_layers
from graphopt.quantization.trials import Gate
from graphopt.runtime.options import INTEGER_ERROR
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot
from graphopt.storage.stream import Progress


@contextmanager
def calibrated_for_int8(plan: Plan, data: CalibrationSet, progress: Progress) -> Iterator[tuple[Int8Layers, Rounding]]:
    """The stages up to the rounding. Equalization changes the weights, so it comes first."""
    layers = Int8Layers(plan.program, plan.int8, data.samples, progress)
    data.outliers |= layers.equalize(plan.equalizable)
    with snapshot(plan.program.document) as original:
        layers.calibrate(original)
        yield layers, round_layers(plan, calibrate(plan, original, data, progress), progress)


def quantize_to_int8(plan: Plan, data: CalibrationSet, progress: Progress) -> Outcome:
    with calibrated_for_int8(plan, data, progress) as (layers, rounding), Runtime() as runtime:
        rounding.results |= {layer: first for layer, (first, *_) in rounding.candidates.items()}
        gate = Gate(runtime, layers.model, data, plan.options)
        chosen, score = layers.within(gate, plan.with_tied(rounding.results))
    widened = [layer for layer in plan.int8 if layer in rounding.results and layer not in chosen]
    for layer in widened:
        rounding.results[layer] = Rounded(encode(layer.values, layer.rows, FLOAT32, plan.program.spill), None, 0)
    report = report_on(plan, rounding, [], set(chosen))
    report = replace(report, int8=layers.apply(plan.with_tied(rounding.results), chosen))
    return Outcome(plan.program, report, INTEGER_ERROR).measured(data, gate, score, widened)
