"""Run two models on the same inputs, and measure how far apart their outputs are."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from graphopt.analysis.divergence import first_difference, first_non_finite
from graphopt.analysis.feeding import matched, samples_for
from graphopt.analysis.options import EXACT_ERROR, FLOAT16_ARITHMETIC_ERROR, INTEGER_ERROR, Verify, target_of
from graphopt.analysis.pair import Pair
from graphopt.analysis.reports import OutputComparison, VerifyReport
from graphopt.analysis.ties import in_the_references_order
from graphopt.errors import OptionError, RunError
from graphopt.runtime.capability import examine
from graphopt.runtime.metrics import Distance, noise_floor
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

_ONLY_THE_ORDER = "only the order of near-equal scores differs; the figures are for the rows in the reference's order"
_AGAINST_FLOAT = "{} is quantised, so the reference is its weights on unrounded activations; onnxruntime errs by {:.3g}"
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
) -> VerifyReport:
    """The reference runs here in float32, and the candidate where `options` says.

    With `pooled`, `expected_error` is that of all samples together.
    With `old_names`, the candidate is a part of the reference, which called its renamed tensors so.
    """
    if old_names is None:
        reference, options = matched(reference, candidate, options)
    if reference.unrounded and options.tolerance is None and not candidate.is_onnx:
        exact = replace(reference, path=reference.unrounded, unrounded=None)
        rounding = _own_rounding(exact, reference, options, progress)
        expected_error = max(expected_error, _LIKE_ROUNDING * rounding)
        report = compare(exact, candidate, options, progress, expected_error=expected_error, old_names=old_names)
        return replace(report, notes=[*report.notes, _AGAINST_FLOAT.format(reference.name, rounding)])
    target = target_of(options)
    if candidate.is_onnx and not target.is_here:
        raise OptionError(f"--python, --precision and --backend are for MNN, and {candidate.name} is an ONNX model")
    # Low-memory mode rounds activations, each processor in its own way, so only here do two models round alike.
    rounds_the_same = target.is_here and candidate is not reference
    pooled = pooled and options.tolerance is None
    here = Target(low_memory=options.low_memory and rounds_the_same, timeout=options.timeout)
    is_seeded = options.inputs is None
    samples = samples_for(reference.inputs, options)
    shapes = {name: list(array.shape) for name, array in next(iter(samples)).items()}
    guessed = [port.name for port in reference.inputs if port.is_open and port.name not in options.input_shapes]

    with Pair(reference.on(here), candidate.on(target), old_names) as pair:
        capability = None if target.is_here else examine(pair.candidate_runtime, target)
        if (capability and capability.is_float16) or reference.computes_in_float16 or candidate.computes_in_float16:
            expected_error = max(expected_error, FLOAT16_ARITHMETIC_ERROR)
        if options.low_memory and not rounds_the_same:
            expected_error = max(expected_error, INTEGER_ERROR)
        tolerance = expected_error if options.tolerance is None else options.tolerance
        is_default = options.tolerance is None

        def measure(rankings: Sequence[str]) -> tuple[dict[str, Distance], Arrays | None]:
            """The distances, and the first sample that is outside the tolerance."""
            floors = {name: noise_floor(source) * is_default for name, source in reference.sources.items()}
            distances = {
                name: Distance(name, reference.sources.get(name, ""), floors.get(name, 0)) for name in pair.outputs
            }
            failing = None
            pair.load(pair.outputs, rankings)
            for number, sample in enumerate(samples, 1):
                expected, found = pair.run(sample)
                for name in reversed(rankings):
                    found = in_the_references_order(expected, found, expected[name], tolerance, floors[name])
                for name, distance in distances.items():
                    distance.add(expected[name], found[name])
                if failing is None and not all(distance.is_within(tolerance) for distance in distances.values()):
                    failing = sample
                if progress:
                    progress("Comparing outputs", number, len(samples))
            return distances, failing

        try:
            distances, failing_sample = measure(())
        except RunError as error:
            if not (is_seeded and guessed and pair.has_run):
                raise
            sizes = ", ".join(f"'{name}' {shapes[name]}" for name in guessed)
            raise RunError(f"{error}; the shape of {sizes} was a guess: pass --input-shape or --inputs") from None
        notes = list(samples.notes)
        if failing_sample is not None and reference.rankings and tolerance:
            with suppress(RunError):  # the verdict stands
                reordered, still_failing = measure(reference.rankings)
                if still_failing is None:
                    distances, failing_sample, notes = reordered, None, [*notes, _ONLY_THE_ORDER]
        outputs = [summary_of(name, distance, tolerance, pooled) for name, distance in distances.items()]
        if is_ok := all(output.ok for output in outputs):
            failing_sample = None
        if is_ok and not any(distance.values for distance in distances.values()):
            notes.append("every output is empty, so only shapes were compared; try other --inputs")
        elif is_ok and not any(distance.finite_values for distance in distances.values()):
            raise RunError(f"{reference.name} gives no finite output to compare; pass other --inputs")
        first = None if failing_sample is None else _culprit(pair, failing_sample, distances, tolerance)
    runtime = capability.description if capability else None
    notes += [
        f"'{output.name}' is near zero, and differs by no more than its {reference.sources[output.name]} is exact to"
        for output in outputs
        if output.ok and not pooled and distances[output.name].worst_relative_l2 > tolerance
    ]
    return VerifyReport(is_ok, tolerance, len(samples), shapes, outputs, first, runtime, pooled, notes)


def _own_rounding(exact: Runnable, quantised: Runnable, options: Verify, progress: Progress | None) -> float:
    """How far onnxruntime's result is from the model that does not round its activations."""
    settings = replace(options, tolerance=1, low_memory=False, python=None, precision="high", backend="cpu")
    errors = [output.worst_relative_l2 for output in compare(exact, quantised, settings, progress).outputs]
    worst = max(math.inf if error is None else error for error in errors)
    if worst > _MOST_ROUNDING:
        raise RunError(
            f"on these inputs, onnxruntime's own rounding moves the outputs of {quantised.name} by {worst:.3g}, so a "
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
