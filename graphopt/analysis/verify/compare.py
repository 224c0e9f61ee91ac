"""Run two models on the same inputs, and judge how far apart their outputs are."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from graphopt.analysis.verify.blame import layer_behind, lossier_encodings
from graphopt.analysis.verify.branches import has_ifs, notes_on_branches
from graphopt.analysis.verify.divergence import first_difference
from graphopt.analysis.verify.expectation import EXACT, Expectation
from graphopt.analysis.verify.inputs import matched, samples_for, with_same_state
from graphopt.analysis.verify.measure import Measurement, Standard, measure
from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.report import OutputComparison, VerifyReport
from graphopt.analysis.verify.rounding import (
    LIKE_ROUNDING,
    MOST_ROUNDING,
    Rounding,
    cannot_be_judged,
    is_zeroed,
    samples_in_range,
    tensors_before_tails,
    worst_error,
)
from graphopt.analysis.verify.synthetic_inputs import lifelike_samples, measure_on_noise, measure_with_advice
from graphopt.analysis.verify.tails import SharedTails
from graphopt.errors import RunError, option
from graphopt.runtime.capability import examine
from graphopt.runtime.metrics import noise_floor
from graphopt.runtime.options import EXACT_ERROR, FLOAT16_ARITHMETIC_ERROR, INTEGER_ERROR, Verify, default_limit
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress


def compare(
    reference: Runnable,
    candidate: Runnable,
    options: Verify,
    progress: Progress | None = None,
    *,
    expected: Expectation = EXACT,
    old_names: Mapping[str, str] | None = None,
    on_worst_sample: Callable[[Pair, Arrays], None] | None = None,
) -> VerifyReport:
    """The reference runs here in float32, and the candidate where `options` says.

    If the candidate is lossy, they are compared before their tails.
    With `old_names`, the candidate is a part of the reference, which called its renamed tensors so.
    `on_worst_sample` is called last, while both models can still be run.
    """
    target, notes, quantized, drawn = options.target, [], None, None
    if not target.is_here:
        candidate.refuse_mnn_settings(target)
    if old_names is None:
        reference, candidate = with_same_state(reference, candidate)
        reference, options = matched(reference, candidate, options)
    lossier = lossier_encodings(candidate, reference)
    is_lossy = not reference.unrounded and (expected.error > EXACT_ERROR or bool(lossier))
    if is_lossy and lossier - {"float16"}:  # integers are judged as `quantize` judges them
        expected = expected._replace(is_pooled=True)
    if reference.unrounded and options.tolerance is None and candidate.is_mnn:
        quantized, reference = reference, replace(reference, path=reference.unrounded, unrounded=None)
        notes.append(f"{reference.name} is quantized, so the reference is its weights on unrounded activations")
        if options.low_memory or not quantized.is_dynamic_range:
            drawn = samples_in_range(quantized, options)
            rounding = _own_rounding(reference, quantized, candidate, options, drawn, progress)
            is_lossy = rounding.is_before_tails
            reference = reference.giving([name for name in reference.outputs if name not in rounding.zeroed])
            expected = expected.at_least(LIKE_ROUNDING * rounding.error)._replace(is_pooled=bool(drawn))
            notes[-1] += f"; {rounding.in_words(quantized.runtime)}"
    # Low-memory mode rounds activations, each processor in its own way, so only here do two models round alike.
    rounds_alike = target.is_here and candidate is not reference
    here = Target(low_memory=options.low_memory and rounds_alike, timeout=options.timeout)
    if options.low_memory and not rounds_alike:
        expected = expected.at_least(INTEGER_ERROR)
    lifelike = lifelike_samples(reference.on(here), options) if is_lossy and not quantized else None
    in_range = (SampleSet(drawn, reference.inputs), "seeded pictures or noise") if drawn else None
    samples, values = lifelike or in_range or (samples_for(reference.inputs, options), None)
    with Pair(reference.on(here), candidate.on(target), old_names) as pair:
        report, measured = _judge(pair, samples, values, options, expected, is_lossy, progress)
        if on_worst_sample:
            on_worst_sample(pair, measured.worst_sample)
    if report.ok and (old_names is None or has_ifs(candidate)):  # a part may have left every If behind
        watched = next(filter(has_ifs, (reference, candidate)), None)
        notes += notes_on_branches(watched.on(here), measured.samples) if watched else []
    return replace(report, notes=[*report.notes, *notes])


def _standard(pair: Pair, options: Verify, expected: Expectation, is_lossy: bool, in_float16: bool) -> Standard:
    if in_float16:
        expected = expected.at_least(FLOAT16_ARITHMETIC_ERROR)
    metric, is_default = options.metric or expected.metric or "l2", options.tolerance is None
    tolerance = default_limit(metric, expected.error)
    if metric == expected.metric != "l2":
        tolerance = max(tolerance, expected.by_metric)
    # A tail that ranks or selects leaves no classes to count.
    looks_before_tails = (is_lossy or metric == "top1") and not callable(metric) and pair.candidate.is_mnn
    return Standard(
        metric,
        tolerance if options.tolerance is None else options.tolerance,
        expected.is_pooled or metric == "top1",
        {name: noise_floor(source) * is_default for name, source in pair.reference.sources.items()},
        SharedTails(pair) if looks_before_tails else None,
        FLOAT16_ARITHMETIC_ERROR if in_float16 else 2 * EXACT_ERROR,  # its constants may be stored in float16
    )


def _judge(
    pair: Pair,
    samples: SampleSet,
    values: str | None,
    options: Verify,
    expected: Expectation,
    is_lossy: bool,
    progress: Progress | None,
) -> tuple[VerifyReport, Measurement]:
    """`values` says what the samples are, if they were made up to be like real ones."""
    reference, candidate = pair.reference, pair.candidate
    capability = None if options.target.is_here else examine(pair.candidate_runtime, options.target)
    in_float16 = any(
        (capability and capability.is_float16, reference.computes_in_float16, candidate.computes_in_float16)
    )
    standard = _standard(pair, options, expected, is_lossy, in_float16)
    tolerance, pooled = standard.tolerance, standard.pooled

    measure_on = partial(measure, pair, standard, progress)
    if values:
        measured = measure_with_advice(pair, measure_on, samples, options.input_shapes)
    elif options.inputs is None:
        measured, values = measure_on_noise(pair, measure_on, samples, options.input_shapes)
    else:
        measured = measure_on(samples)

    distances, outputs = measured.distances.values(), measured.outputs
    is_ok, notes, first = measured.is_within, list(measured.notes), None
    if not is_ok:
        has_new_non_finite = any(distance.lost_finite_values for distance in distances)
        has_new_non_finite |= any(output.measured_at and output.problem for output in outputs)
        first = first_difference(pair, measured.worst_sample, standard.relative_l2, has_new_non_finite)
    elif not any(distance.values for distance in distances):
        compared = "what the tails select was not compared" if measured.judge.tails else "only shapes were compared"
        notes.append(f"every output is empty, so {compared}; try other {option('Verify.inputs')}")
    elif not any(distance.finite_values for distance in distances):
        raise RunError(f"{reference.name} gives no finite output to compare; pass other {option('Verify.inputs')}")
    notes += [
        f"'{output.name}' is near zero, and differs by no more than the rounding error of its "
        f"{reference.sources[output.name]}"
        for output in outputs
        if output.ok
        and standard.metric == "l2"
        and not pooled
        and not output.measured_at
        and measured.distances[output.name].worst_relative_l2 > tolerance
    ]
    report = VerifyReport(
        ok=is_ok,
        tolerance=tolerance,
        samples=len(measured.samples),
        input_shapes={name: list(array.shape) for name, array in next(iter(measured.samples)).items()},
        outputs=outputs,
        first_difference=first,
        runtime=capability.description if capability else None,
        pooled=pooled,
        notes=notes,
        first_layer=first and layer_behind(pair, first),
        worst_sample=measured.worst_name,
        made_up_inputs=values,
        metric="function" if callable(standard.metric) else standard.metric,
        measure=measured.judge.description,
    )
    return report, measured


def _own_rounding(
    exact: Runnable,
    quantized: Runnable,
    candidate: Runnable,
    options: Verify,
    drawn: list[Arrays] | None,
    progress: Progress | None,
) -> Rounding:
    here = replace(options, low_memory=False, python=None, precision="high", backend="cpu")
    settings = replace(here, tolerance=1, metric=None, inputs=drawn or options.inputs)
    is_pooled = bool(drawn)

    def measured_at(tensors: list[str]) -> list[OutputComparison]:
        return compare(exact.giving(tensors), quantized.giving(tensors), settings, progress).outputs

    outputs, earlier, zeroed = measured_at(exact.outputs), [], []
    if worst_error(outputs, is_pooled) > MOST_ROUNDING and quantized.engine == "tflite":
        # A ranking or a selection magnifies the error.
        earlier = tensors_before_tails(exact, candidate, samples_for(exact.inputs, settings))
        outputs = measured_at(earlier) if earlier else outputs
        zeroed = [output.name for output in outputs if is_zeroed(output) and output.name in exact.outputs]
        outputs = [output for output in outputs if output.name not in zeroed] or outputs
    if (error := worst_error(outputs, is_pooled)) > MOST_ROUNDING:
        raise cannot_be_judged(quantized, outputs, is_pooled)
    return Rounding(error, bool(earlier), zeroed)
