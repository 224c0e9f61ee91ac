"""Run two models on the same inputs, and measure how far apart their outputs are."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.analysis.reports import OutputComparison, VerifyReport
from graphopt.analysis.verify import synthetic_inputs as made_up
from graphopt.analysis.verify.blame import layer_behind
from graphopt.analysis.verify.branches import has_ifs, notes_on_branches
from graphopt.analysis.verify.divergence import first_difference, first_non_finite
from graphopt.analysis.verify.feed import matched, samples_for
from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.ties import in_the_references_order
from graphopt.errors import OptionError, RunError, TimeLimitError
from graphopt.runtime.capability import examine
from graphopt.runtime.metrics import Distance, noise_floor
from graphopt.runtime.options import EXACT_ERROR, FLOAT16_ARITHMETIC_ERROR, INTEGER_ERROR, Verify
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

_ONLY_THE_ORDER = "only the order of near-equal scores differs; the figures are for the rows in the reference's order"
_AGAINST_FLOAT = "{} is quantized, so the reference is its weights on unrounded activations; onnxruntime errs by {:.3g}"
# Two runtimes that round alike still err differently by chance, above all on a few outputs.
_LIKE_ROUNDING = 2
_MOST_ROUNDING = 0.4


def compare(
    reference: Runnable,
    candidate: Runnable,
    options: Verify,
    progress: Progress | None = None,
    *,
    expected_error: float = EXACT_ERROR,
    pooled: bool = False,
    old_names: Mapping[str, str] | None = None,
    on_worst_sample: Callable[[Pair, Arrays], None] | None = None,
) -> VerifyReport:
    """The reference runs here in float32, and the candidate where `options` says.

    With `pooled`, `expected_error` is that of all samples together.
    With `old_names`, the candidate is a part of the reference, which called its renamed tensors so.
    `on_worst_sample` is called last, while both models can still be run.
    """
    if old_names is None:
        reference, options = matched(reference, candidate, options)
    if reference.unrounded and options.tolerance is None and not candidate.is_onnx:
        exact = replace(reference, path=reference.unrounded, unrounded=None)
        rounding = _own_rounding(exact, reference, options, progress)
        expected_error = max(expected_error, _LIKE_ROUNDING * rounding)
        report = compare(
            exact,
            candidate,
            options,
            progress,
            expected_error=expected_error,
            old_names=old_names,
            on_worst_sample=on_worst_sample,
        )
        return replace(report, notes=[*report.notes, _AGAINST_FLOAT.format(reference.name, rounding)])
    target = options.target
    if candidate.is_onnx and not target.is_here:
        raise OptionError(f"--python, --precision and --backend are for MNN, and {candidate.name} is an ONNX model")
    # Low-memory mode rounds activations, each processor in its own way, so only here do two models round alike.
    rounds_the_same = target.is_here and candidate is not reference
    pooled = pooled and options.tolerance is None
    here = Target(low_memory=options.low_memory and rounds_the_same, timeout=options.timeout)
    samples = samples_for(reference.inputs, options)

    with Pair(reference.on(here), candidate.on(target), old_names) as pair:
        capability = None if target.is_here else examine(pair.candidate_runtime, target)
        if (capability and capability.is_float16) or reference.computes_in_float16 or candidate.computes_in_float16:
            expected_error = max(expected_error, FLOAT16_ARITHMETIC_ERROR)
        if options.low_memory and not rounds_the_same:
            expected_error = max(expected_error, INTEGER_ERROR)
        tolerance = expected_error if options.tolerance is None else options.tolerance
        is_default = options.tolerance is None
        floors = {name: noise_floor(source) * is_default for name, source in reference.sources.items()}
        measure = partial(_measure, pair, tolerance, floors, progress)
        if options.inputs is None:
            measured, values = _on_made_up_inputs(pair, measure, samples, options.input_shapes)
        else:
            measured, values = measure(samples), None
        samples, distances, notes = measured.samples, measured.distances, list(measured.notes)
        outputs = [summary_of(name, distance, tolerance, pooled) for name, distance in distances.items()]
        is_ok = all(output.ok for output in outputs)
        if is_ok and not any(distance.values for distance in distances.values()):
            notes.append("every output is empty, so only shapes were compared; try other --inputs")
        elif is_ok and not any(distance.finite_values for distance in distances.values()):
            raise RunError(f"{reference.name} gives no finite output to compare; pass other --inputs")
        first = None if is_ok else _culprit(pair, measured.worst_sample, distances, tolerance)
        layer = first and layer_behind(pair, first)
        if on_worst_sample:
            on_worst_sample(pair, measured.worst_sample)
    # A part may have left every If behind.
    if is_ok and (old_names is None or has_ifs(candidate)):
        watched = next(filter(has_ifs, (reference, candidate)), None)
        notes += notes_on_branches(watched.on(here), samples) if watched else []
    runtime = capability.description if capability else None
    notes += [
        f"'{output.name}' is near zero, and differs by no more than its {reference.sources[output.name]} is exact to"
        for output in outputs
        if output.ok and not pooled and distances[output.name].worst_relative_l2 > tolerance
    ]
    shapes = {name: list(array.shape) for name, array in next(iter(samples)).items()}
    report = VerifyReport(is_ok, tolerance, len(samples), shapes, outputs, first, runtime, pooled, notes)
    return replace(report, first_layer=layer, worst_sample=measured.worst_name, made_up_inputs=values)


class _Measured(NamedTuple):
    samples: SampleSet
    distances: dict[str, Distance]
    is_within: bool  # on each sample
    worst_name: str
    worst_sample: Arrays
    notes: Sequence[str]


def _measure(
    pair: Pair, tolerance: float, floors: Mapping[str, float], progress: Progress | None, samples: SampleSet
) -> _Measured:
    def ordered_by(rankings: Sequence[str]) -> _Measured:
        sources = pair.reference.sources
        distances = {name: Distance(name, sources.get(name, ""), floors.get(name, 0)) for name in pair.outputs}
        worst: tuple[tuple[float, float], str, Arrays] = (-1, -1), "", {}
        pair.load(pair.outputs, rankings)
        for number, (sample_name, sample) in enumerate(zip(samples.names, samples, strict=True), 1):
            expected, found = pair.run(sample)
            for name in reversed(rankings):
                found = in_the_references_order(expected, found, expected[name], tolerance, floors[name])
            for name, distance in distances.items():
                distance.add(expected[name], found[name])
                if distance.last_errors > worst[0]:
                    worst = distance.last_errors, sample_name, sample
            if progress:
                progress("Comparing outputs", number, len(samples))
        is_within = all(distance.is_within(tolerance) for distance in distances.values())
        return _Measured(samples, distances, is_within, worst[1], worst[2], samples.notes)

    measured = ordered_by(())
    if not measured.is_within and pair.reference.rankings and tolerance:
        with suppress(RunError):  # the verdict stands
            if (reordered := ordered_by(pair.reference.rankings)).is_within:
                return reordered._replace(notes=[*reordered.notes, _ONLY_THE_ORDER])
    return measured


def _on_made_up_inputs(
    pair: Pair, measure: Callable[[SampleSet], _Measured], guess: SampleSet, given: made_up.Shapes
) -> tuple[_Measured, str]:
    """On the first guess, unless that does not suit the reference and another does. Also gives what the values were."""
    outcome: _Measured | RunError
    try:
        outcome = measure(guess)
        if outcome.is_within and all(each.finite_values == each.values for each in outcome.distances.values()):
            return outcome, made_up.NOISE
    except RunError as error:
        if not pair.has_run or isinstance(error, TimeLimitError):
            raise _told_of_the_guess(error, pair, guess, given) from None
        outcome = error
    (first,) = guess
    found = made_up.search(pair.reference.giving(pair.outputs), pair.reference_runtime, given)
    if found and not all(np.array_equal(first[name], found.sample[name]) for name in first):
        other = SampleSet(found.sample, pair.reference.inputs)
        try:
            return measure(other), found.values
        except RunError as error:
            raise _told_of_the_guess(error, pair, other, given) from None
    if isinstance(outcome, RunError):
        raise _told_of_the_guess(outcome, pair, guess, given)
    return outcome, made_up.NOISE


def _told_of_the_guess(error: RunError, pair: Pair, samples: SampleSet, given: made_up.Shapes) -> RunError:
    if not pair.has_run:
        return error
    (sample,) = samples
    guessed = [port.name for port in pair.reference.inputs if port.is_open and port.name not in given]
    if not guessed:
        return type(error)(f"{error}; the inputs were made up: pass --inputs")
    sizes = ", ".join(f"'{name}' {list(sample[name].shape)}" for name in guessed)
    return type(error)(
        f"{error}; the inputs were made up, and the shape of {sizes} was a guess: pass --input-shape or --inputs"
    )


def _own_rounding(exact: Runnable, quantized: Runnable, options: Verify, progress: Progress | None) -> float:
    """How far onnxruntime's result is from the model that does not round its activations."""
    settings = replace(options, tolerance=1, low_memory=False, python=None, precision="high", backend="cpu")
    errors = [output.worst_relative_l2 for output in compare(exact, quantized, settings, progress).outputs]
    worst = max(math.inf if error is None else error for error in errors)
    if worst > _MOST_ROUNDING:
        raise RunError(
            f"on these inputs, onnxruntime's own rounding moves the outputs of {quantized.name} by {worst:.3g}, so a "
            "conversion cannot be judged; pass --inputs like those that it was calibrated on"
        )
    return worst


def _culprit(pair: Pair, sample: Arrays, distances: Mapping[str, Distance], tolerance: float) -> str | None:
    with suppress(RunError):  # the verdict stands without this detail
        is_spoilt = any(distance.lost_finite_values for distance in distances.values())
        return (first_non_finite(pair, sample) if is_spoilt else None) or first_difference(pair, sample, tolerance)
    return None


def summary_of(name: str, distance: Distance, tolerance: float, pooled: bool) -> OutputComparison:
    def figure(value: float | None) -> float | None:
        return value if distance.problem is None and value is not None and math.isfinite(value) else None

    return OutputComparison(
        name=name,
        ok=distance.is_within(tolerance, pooled=pooled),
        relative_l2=figure(distance.relative_l2),
        worst_relative_l2=figure(distance.worst_relative_l2),
        max_error=figure(distance.max_error),
        cosine=figure(distance.cosine),
        top1_agreement=figure(distance.top1_agreement),
        kl_divergence=figure(distance.kl_divergence),
        problem=distance.problem or ("the reference is all zeros" if math.isinf(distance.worst_relative_l2) else None),
    )
