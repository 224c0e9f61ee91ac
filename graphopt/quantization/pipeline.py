"""The stages of `quantize`, in order: plan, calibrate, round, measure and search, and apply.

Every layer is encoded before the first is replaced, so a refusal changes nothing.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from graphopt.errors import OptionError, RunError, option
from graphopt.graph.program import Program
from graphopt.mnn.encodings import FLOAT16, FLOAT32
from graphopt.mnn.version import Release
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.nearest import encode
from graphopt.quantization.apply import put_weights
from graphopt.quantization.calibration import Calibrator, calibrate
from graphopt.quantization.calibration_set import CalibrationSet, InputHints
from graphopt.quantization.float16.overflow import keep_in_range
from graphopt.quantization.int8.layers import Int8Layers
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.plan import Plan, make_plan
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.reports import QuantizeReport
from graphopt.quantization.rounding import Rounding, round_layers
from graphopt.quantization.search import Search
from graphopt.quantization.trials import Gate, Trials
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Score
from graphopt.runtime.options import FLOAT16_ERROR, INTEGER_ERROR, TARGET_MARGIN
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import MadeUp, Samples
from graphopt.storage.stream import Progress
from graphopt.text import count

# Below this, plain rounding ruins most models, so it is not done unmeasured unless it is asked for.
_SAFE_BITS = 8


class Outcome(NamedTuple):
    program: Program  # the one that was given, or a copy if the graph had to change
    report: QuantizeReport
    expected_error: float  # the relative L2 error that the outputs should stay within
    made_up: MadeUp | None = None  # the samples that it was measured on, if none were given


def no_progress(label: str, done: int, total: int) -> None:
    pass


def quantize(
    program: Program,
    options: QuantizeOptions,
    calibration: Samples | Calibrator | None = None,
    *,
    hints: InputHints | None = None,
    min_runtime: Release | None = None,
    external: bool = True,
    is_float16_safe: bool = False,
    progress: Progress = no_progress,
) -> Outcome:
    """`external` says how the model will be saved, which a search for a size must know."""
    plan = make_plan(program, options, min_runtime, has_samples=calibration is not None)
    if callable(calibration):
        if plan.int8:
            raise OptionError(f"{options.recipe} makes layers compute in int8, which cannot be calibrated on text")
        return _apply(plan, round_layers(plan, calibration(plan, progress), progress))
    if options.plain or (plan.narrowest > _SAFE_BITS and not options.has_target):
        return _without_running(plan, progress)
    if calibration is not None:
        data = CalibrationSet.given(calibration, plan.program)
    else:
        try:
            with snapshot(program.document) as model:
                data = CalibrationSet.make_up(program, model, hints or InputHints(Preprocessing(), {}))
        except RunError as error:
            return _unmeasured(plan, error, progress)
    if plan.int8:
        return _quantize_to_int8(plan, data, progress)
    if not is_float16_safe:
        plan = _within_float16(plan, data, progress)
    return _quantize_on(data, plan, external, progress)


def _within_float16(plan: Plan, data: CalibrationSet, progress: Progress) -> Plan:
    mended, notes = keep_in_range(plan.program, data.samples, progress)
    if mended is not plan.program:
        plan = make_plan(mended, plan.options, plan.min_runtime, has_samples=not data.made_up)
    plan.notes += notes
    return plan


def _without_running(plan: Plan, progress: Progress) -> Outcome:
    plan.fixed |= {layer: encodings[0] for layer, encodings in plan.searched.items()}
    plan.searched.clear()
    return _apply(plan, round_layers(plan, None, progress))


def _unmeasured(plan: Plan, cause: RunError, progress: Progress) -> Outcome:
    if plan.options.has_target:
        raise RunError(f"{plan.program.name} must be run to meet a target, and it cannot be: {cause}") from cause
    if plan.narrowest < _SAFE_BITS:
        raise RunError(
            f"{plan.program.name} was not quantized, because {plan.narrowest} bits can ruin a model and this one "
            f"cannot be run to check: {cause}. {option('plain')} rounds it without a check"
        ) from cause
    outcome = _without_running(plan, progress)
    return outcome._replace(report=replace(outcome.report, unmeasured=str(cause)))


def _quantize_on(data: CalibrationSet, plan: Plan, external: bool, progress: Progress) -> Outcome:
    with snapshot(plan.program.document) as original:
        rounding = round_layers(plan, calibrate(plan, original, data, progress), progress)
        with Runtime() as runtime:
            gate = Gate(runtime, original, data, plan.options)
            results, score = Search(plan, rounding, Trials(plan.program, original), gate, external, progress).run()
    rounding.results |= results
    widened = [
        layer
        for layer, (first, *_) in rounding.candidates.items()
        if plan.options.bits and results[layer].encoded.encoding != first.encoded.encoding
    ]
    rounding.layer_notes |= dict.fromkeys(widened)
    plan.notes += data.notes
    return _with_score(_apply(plan, rounding), data, gate, score, widened)


def _apply(plan: Plan, rounding: Rounding) -> Outcome:
    report = report_on(plan, rounding, [])
    put_weights(plan.program, plan.with_tied(rounding.results))
    encodings = {result.encoded.encoding for result in rounding.results.values()}
    error = INTEGER_ERROR if encodings - {FLOAT16, FLOAT32} else FLOAT16_ERROR if FLOAT16 in encodings else 0
    return Outcome(plan.program, report, error)


@contextmanager
def calibrated_for_int8(plan: Plan, data: CalibrationSet, progress: Progress) -> Iterator[tuple[Int8Layers, Rounding]]:
    """The stages for int8, up to the rounding. Equalization changes the weights, so it comes first."""
    layers = Int8Layers(plan.program, plan.int8, data.samples, progress)
    data.outliers |= layers.equalize(plan.equalizable)
    with snapshot(plan.program.document) as original:
        layers.calibrate(original)
        yield layers, round_layers(plan, calibrate(plan, original, data, progress), progress)


def _quantize_to_int8(plan: Plan, data: CalibrationSet, progress: Progress) -> Outcome:
    with calibrated_for_int8(plan, data, progress) as (layers, rounding), Runtime() as runtime:
        rounding.results |= {layer: first for layer, (first, *_) in rounding.candidates.items()}
        gate = Gate(runtime, layers.model, data, plan.options)
        chosen, score = layers.within(gate, plan.with_tied(rounding.results))
    widened = [layer for layer in plan.int8 if layer in rounding.results and layer not in chosen]
    for layer in widened:
        rounding.results[layer] = Rounded(encode(layer.values, layer.rows, FLOAT32, plan.program.spill), None, 0)
    report = report_on(plan, rounding, data.notes, set(chosen))
    report = replace(report, int8=layers.apply(plan.with_tied(rounding.results), chosen))
    return _with_score(Outcome(plan.program, report, INTEGER_ERROR), data, gate, score, widened)


def _with_score(
    outcome: Outcome, data: CalibrationSet, gate: Gate, score: Score, widened: Collection[Layer]
) -> Outcome:
    names, samples = {layer.name for layer in widened}, sum(map(len, data.measuring))
    if data.made_up:
        measured_on = f"{samples} samples of {data.made_up}"
    else:
        measured_on = count(samples, "held-out sample" if data.is_held_out else "calibration sample")
    report = replace(
        outcome.report,
        layers=[replace(layer, widened=layer.name in names) for layer in outcome.report.layers],
        output_error=score.error,
        held_out_samples=samples * data.is_held_out,
        measure=gate.judge.description,
        measured_on=measured_on,
        made_up_samples=data.made_up is not None,
        max_error=gate.limit if gate.limit < math.inf else None,
    )
    made_up = MadeUp([x for part in data.measuring for x in part], data.made_up) if data.made_up else None
    return Outcome(outcome.program, report, _expected_error(gate, score, outcome.expected_error), made_up)


def _expected_error(gate: Gate, score: Score, unchecked: float) -> float:
    if gate.options.max_size is not None:
        return TARGET_MARGIN * score.l2
    if gate.limit == math.inf:
        return unchecked
    return TARGET_MARGIN * (gate.limit if gate.judge.metric == "l2" else max(score.l2, INTEGER_ERROR))
