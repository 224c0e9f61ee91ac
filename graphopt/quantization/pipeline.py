"""The stages of `quantize`, in order: plan, calibrate, round, measure and search, and apply.

Every layer is encoded before the first is replaced, so a refusal changes nothing.
"""

from dataclasses import replace

from graphopt.errors import RunError, option
from graphopt.graph.program import Program
from graphopt.mnn.encodings import FLOAT16, FLOAT32
from graphopt.mnn.version import Release
from graphopt.quantization.algorithms.threads import one_blas_thread
from graphopt.quantization.apply import put_weights
from graphopt.quantization.calibration import calibrate
from graphopt.quantization.calibration_set import CalibrationSet, InputHints
from graphopt.quantization.float16.overflow import keep_in_range
from graphopt.quantization.graph_changes import with_graph_changes
from graphopt.quantization.idle_branches import spare_idle_branches
from graphopt.quantization.int8_pipeline import quantize_to_int8
from graphopt.quantization.options import SAFE_BITS, QuantizeOptions
from graphopt.quantization.outcome import Outcome
from graphopt.quantization.plan import Plan, make_plan
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.rounding import Rounding, round_layers
from graphopt.quantization.search import Search
from graphopt.quantization.trials import Gate, Trials
from graphopt.runtime.options import FLOAT16_ERROR, INTEGER_ERROR
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples
from graphopt.runtime.synthetic import NoSamplesError
from graphopt.storage.stream import Progress


def no_progress(label: str, done: int, total: int) -> None:
    pass


def quantize(
    program: Program,
    options: QuantizeOptions,
    calibration: Samples | None = None,
    *,
    hints: InputHints | None = None,
    min_runtime: Release | None = None,
    external: bool = True,
    is_float16_safe: bool = False,
    progress: Progress = no_progress,
) -> Outcome:
    """`external` says how the model will be saved, which a search for a size must know."""
    plan = make_plan(program, options, min_runtime, has_samples=calibration is not None)
    is_lossy = plan.narrowest <= SAFE_BITS or (options.searches and plan.encodings)
    unmeasured = None
    if not options.plain and (is_lossy or options.has_target):
        try:
            return _measured(program, plan, calibration, hints, external, is_float16_safe, progress)
        except NoSamplesError as error:
            _refuse_if_unsafe_unmeasured(plan, error)
            unmeasured = str(error)
    changed, notes = (program, []) if is_float16_safe else with_graph_changes(program, plan, None)
    if changed is not program:
        plan = make_plan(changed, options, min_runtime, has_samples=calibration is not None)
    plan.notes += notes
    outcome = _without_running(plan, progress)
    return outcome._replace(report=replace(outcome.report, unmeasured=unmeasured))


@one_blas_thread()  # so that no sum depends on the number of cores, and no idle thread competes with the runtime
def _measured(
    program: Program,
    plan: Plan,
    calibration: Samples | None,
    hints: InputHints | None,
    external: bool,
    is_float16_safe: bool,
    progress: Progress,
) -> Outcome:
    if calibration is None:
        data = CalibrationSet.made_up_for(program, hints or InputHints(Preprocessing(), {}))
    else:
        data = CalibrationSet.given(calibration, program)
    if not is_float16_safe:
        changed, graph_notes = with_graph_changes(program, plan, data)
        mended, range_notes = keep_in_range(changed, data.samples, progress)
        if mended is not program:
            plan = make_plan(mended, plan.options, plan.min_runtime, has_samples=not data.made_up)
        plan.notes += graph_notes + range_notes
    return quantize_to_int8(plan, data, progress) if plan.int8 else _quantize_weights(plan, data, external, progress)


def _quantize_weights(plan: Plan, data: CalibrationSet, external: bool, progress: Progress) -> Outcome:
    with snapshot(plan.program.document) as original, Runtime() as runtime:
        with data.running_the_original():
            gate = Gate(runtime, original, data, plan.options)
            rounding = round_layers(plan, calibrate(plan, original, data, progress), progress)
        trials = Trials(plan.program, original)
        spare_idle_branches(rounding, trials, gate)
        results, score = Search(plan, rounding, trials, gate, external, progress).run()
    rounding.results |= results
    widened = [
        layer
        for layer in rounding.candidates
        if plan.options.bits and results[layer].encoded.encoding.bits > plan.searched[layer][0].bits
    ]
    widened += [twin for twin, layer in plan.tied.items() if layer in widened]
    return _apply(plan, rounding).measured(data, gate, score, widened)


def _refuse_if_unsafe_unmeasured(plan: Plan, cause: NoSamplesError) -> None:
    if plan.options.has_target:
        raise RunError(f"{plan.program.name} must be run to meet a target, and it cannot be: {cause}") from cause
    if plan.narrowest < SAFE_BITS:
        raise RunError(
            f"{plan.program.name} was not quantized, because {plan.narrowest} bits can ruin a model and this one "
            f"cannot be run to check: {cause}. {option('plain')} rounds it without a check"
        ) from cause


def _without_running(plan: Plan, progress: Progress) -> Outcome:
    plan.fixed |= {layer: encodings[0] for layer, encodings in plan.searched.items()}
    plan.searched.clear()
    return _apply(plan, round_layers(plan, None, progress))


def _apply(plan: Plan, rounding: Rounding) -> Outcome:
    report = report_on(plan, rounding, [])
    put_weights(plan.program, plan.with_tied(rounding.results))
    encodings = {result.encoded.encoding for result in rounding.results.values()}
    error = INTEGER_ERROR if encodings - {FLOAT16, FLOAT32} else FLOAT16_ERROR if FLOAT16 in encodings else 0
    return Outcome(plan.program, report, error)
