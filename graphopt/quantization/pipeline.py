"""The stages of `quantize`, in order: plan, calibrate, round, search if there is a target, and apply.

Every layer is encoded before the first is replaced, so a refusal changes nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from graphopt.errors import OptionError, option
from graphopt.graph.program import Program
from graphopt.mnn.encodings import FLOAT16, FLOAT32
from graphopt.mnn.version import Release
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.nearest import encode
from graphopt.quantization.apply import put_weights
from graphopt.quantization.calibration import CalibrationSet, Calibrator, calibrate
from graphopt.quantization.int8.layers import Int8Layers
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.plan import Plan, make_plan
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.reports import QuantizeReport
from graphopt.quantization.rounding import Rounding, round_layers
from graphopt.quantization.search import Search
from graphopt.quantization.trials import SearchErrors, Trials
from graphopt.runtime.options import FLOAT16_ERROR, INTEGER_ERROR
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples
from graphopt.storage.stream import Progress

# Samples vary, so a model that meets its target on some may be this much worse on others.
_TARGET_MARGIN = 1.3
_SAMPLES_FOR_A_QUICK_CHECK = 4


class Outcome(NamedTuple):
    program: Program  # the one that was given, or for int8 a copy
    report: QuantizeReport
    expected_error: float  # that the outputs should stay within


def no_progress(label: str, done: int, total: int) -> None:
    pass


def quantize(
    program: Program,
    options: QuantizeOptions,
    calibration: Samples | Calibrator | None = None,
    *,
    min_runtime: Release | None = None,
    external: bool = True,
    progress: Progress = no_progress,
) -> Outcome:
    """`external` says how the model will be saved, which a search for a size must know."""
    plan = make_plan(program, options, min_runtime, has_samples=calibration is not None)
    if calibration is None or callable(calibration):
        if plan.int8:
            raise OptionError(f"{options.recipe} makes layers compute in int8, which cannot be calibrated on text")
        compensations = calibration(plan, progress) if calibration else None
        return _apply(plan, round_layers(plan, compensations, progress), [])
    data = CalibrationSet.of(calibration, plan)
    if plan.int8:
        return _quantize_to_int8(plan, data, progress)
    with snapshot(plan.program.document) as original:
        rounding = round_layers(plan, calibrate(plan, original, data, progress), progress)
        if not options.searches:
            return _apply(plan, rounding, data.notes)
        chosen, errors = Search(plan, rounding, Trials(plan.program, original), external, progress).run(data)
    rounding.results |= chosen
    return _with_search_errors(_apply(plan, rounding, data.notes), options, errors, data)


def _apply(plan: Plan, rounding: Rounding, notes: list[str]) -> Outcome:
    report = report_on(plan, rounding, notes)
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
    with calibrated_for_int8(plan, data, progress) as (layers, rounding):
        results, notes = plan.with_tied(rounding.results), data.notes
        chosen = possible = [layer for layer in plan.int8 if layer in results]
        if plan.options.max_error is not None:
            chosen, errors = layers.within(plan.options.max_error, results, data.choosing, data.unseen)
        else:  # no one should first learn on a phone that int8 harms the model
            usual = (sample for number, sample in enumerate(data.samples) if number not in data.outliers)
            error = layers.error(results, chosen, [layers.reference(list(islice(usual, _SAMPLES_FOR_A_QUICK_CHECK)))])
            advice = f"; {option('max_error')} keeps the worst layers in float" if error > INTEGER_ERROR / 2 else ""
            notes.append(f"the output error is {error:.3g} on the first calibration samples{advice}")
    for layer in set(possible).difference(chosen):
        rounding.layer_notes[layer] = f"it computes in float, to meet {option('max_error')}"
        rounding.results[layer] = Rounded(encode(layer.values, layer.rows, FLOAT32, plan.program.spill), None, 0)
    report = report_on(plan, rounding, notes, set(chosen))
    report = replace(report, int8=layers.apply(plan.with_tied(rounding.results), chosen))
    outcome = Outcome(plan.program, report, INTEGER_ERROR)
    return _with_search_errors(outcome, plan.options, errors, data) if plan.options.searches else outcome


def _with_search_errors(
    outcome: Outcome, options: QuantizeOptions, errors: SearchErrors, data: CalibrationSet
) -> Outcome:
    report = replace(outcome.report, output_error=errors.unseen, held_out_samples=len(data.unseen))
    if options.max_error and errors.unseen > options.max_error:
        report.notes.append(
            f"the error is {errors.choosing:.3g} on the samples that the search used, but above {option('max_error')} "
            "on those that it did not; more samples would narrow the gap"
        )
    return Outcome(outcome.program, report, _TARGET_MARGIN * (options.max_error or max(errors)))
