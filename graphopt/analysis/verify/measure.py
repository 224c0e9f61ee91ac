"""Run a pair of models on samples, and measure the distance between their outputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.report import OutputComparison
from graphopt.analysis.verify.tails import Run, SharedTails
from graphopt.analysis.verify.ties import in_the_references_order
from graphopt.errors import RunError, TimeLimitError
from graphopt.runtime.judge import Judge
from graphopt.runtime.metrics import Distance, noise_floor
from graphopt.runtime.options import EXACT_ERROR, Metric, relative_l2_at
from graphopt.runtime.process import Arrays
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.tails import Reading, in_words
from graphopt.storage.stream import Progress

_ONLY_THE_ORDER = "only the order of near-equal scores differs; the figures are for the rows in the reference's order"


class Standard(NamedTuple):
    """What the candidate is held to."""

    metric: Metric
    tolerance: float
    pooled: bool  # the tolerance is for all samples together
    noise_floors: Mapping[str, float]
    tails: SharedTails | None  # if it is to be measured before them
    arithmetic_error: float  # the relative L2 error that a tail may have by itself

    @property
    def relative_l2(self) -> float:
        """The tolerance for what the metric does not apply to, such as inner tensors."""
        return relative_l2_at(self.metric, self.tolerance)


class Measurement(NamedTuple):
    samples: SampleSet
    judge: Judge
    outputs: list[OutputComparison]
    distances: dict[str, Distance]  # at the outputs; of one with a tail, that is the error of the tail alone
    worst_name: str
    worst_sample: Arrays
    notes: Sequence[str]

    @property
    def is_within(self) -> bool:
        return all(output.ok for output in self.outputs)


def measure(pair: Pair, standard: Standard, progress: Progress | None, samples: SampleSet) -> Measurement:
    """Before the tails if that is asked for, unless they do not agree. The outputs then show what is wrong."""
    shared, notes = standard.tails, []
    if shared and shared.tails:
        try:
            shared.match(next(iter(samples)))
            measured = _measure_with_ties(pair, standard, progress, samples)
            if _tails_agree(measured, standard):
                return measured
            why = "it gives other results in the two, even from the same values"
        except TimeLimitError:
            raise
        except RunError as error:  # if a whole model cannot be run either, that is told below
            why = str(error)
        notes.append(f"the error is that of the outputs, and not before {in_words(shared.tails.values())}: {why}")
    measured = _measure_with_ties(pair, standard._replace(tails=None), progress, samples)
    return measured._replace(notes=[*measured.notes, *notes])


def _tails_agree(measured: Measurement, standard: Standard) -> bool:
    """The tolerance is for the weights' rounding. A tail has no weights, so it gets only what its arithmetic needs."""
    in_int8 = standard.tails is not None and standard.tails.has_int8
    limit = max(standard.relative_l2, EXACT_ERROR) if in_int8 else standard.arithmetic_error
    return all(measured.distances[name].is_within(limit) for name in measured.judge.tails)


def _measure_with_ties(pair: Pair, standard: Standard, progress: Progress | None, samples: SampleSet) -> Measurement:
    """If the outputs differ, they are measured again with the ties of each TopK in the reference's order."""

    def passes(measured: Measurement) -> bool:
        after_tails = [output for output in measured.outputs if output.name not in measured.judge.tails]
        return _tails_agree(measured, standard) and all(output.ok for output in after_tails)

    measured = _measure(pair, standard, (), progress, samples)
    if not passes(measured) and pair.reference.rankings and standard.tolerance and not callable(standard.metric):
        with suppress(RunError):  # the verdict stands
            if passes(reordered := _measure(pair, standard, pair.reference.rankings, progress, samples)):
                return reordered._replace(notes=[*reordered.notes, _ONLY_THE_ORDER])
    return measured


def _measure(
    pair: Pair, standard: Standard, rankings: Sequence[str], progress: Progress | None, samples: SampleSet
) -> Measurement:
    shared, floors, function = standard.tails, standard.noise_floors, standard.metric
    judge = Judge.at_outputs(pair.reference.giving(pair.outputs), standard.metric)
    judge = replace(judge, tails=shared.tails if shared else {})
    metric = "l2" if callable(standard.metric) else standard.metric
    at_outputs = {
        name: Distance(name, source, noise_floor(source))
        if name in judge.tails
        else Distance(name, source, floors.get(name, 0), metric=metric)
        for name, source in judge.sources.items()
    }
    inner = {each: Distance.of(each, metric=metric) for tail in judge.tails.values() for each in tail.readings}
    distances = {Reading(name): each for name, each in at_outputs.items() if name not in judge.tails} | inner
    worst_errors, worst_name, worst_sample, called = (-1.0, -1.0), "", Arrays(), []
    if shared:
        shared.load(rankings)
    else:
        pair.load(pair.outputs, rankings)
    for number, (sample_name, sample) in enumerate(zip(samples.names, samples, strict=True), 1):
        run = shared.run(sample) if shared else Run(*pair.run(sample), {}, {})
        expected, found = run.expected, {name: run.found[name] for name in pair.outputs}
        for name in reversed(rankings):
            found = in_the_references_order(expected, found, expected[name], standard.relative_l2, floors[name])
        for name, distance in at_outputs.items():
            distance.add(expected[name], found[name])
        for reading, distance in inner.items():
            distance.add(run.expected_readings[reading.tensor], run.found_readings[reading.tensor])
        errors = max((distance.last_errors for distance in distances.values()), default=(0.0, 0.0))
        if callable(function):
            called.append(judge.call(function, expected, found))
            errors = called[-1], errors[1]
        if errors > worst_errors:
            worst_errors, worst_name, worst_sample = errors, sample_name, sample
        if progress:
            progress("Comparing outputs", number, len(samples))
    outputs = _summaries(judge, distances, standard)
    if called:  # the function has one verdict for all the outputs
        error = sum(called) / len(called) if standard.pooled else max(called)
        figure = error if math.isfinite(error) else None
        outputs = [replace(output, ok=error <= standard.tolerance, error=figure, problem=None) for output in outputs]
    return Measurement(samples, judge, outputs, at_outputs, worst_name, worst_sample, samples.notes)


def _summaries(judge: Judge, distances: Mapping[Reading, Distance], standard: Standard) -> list[OutputComparison]:
    """An output with a tail has the figures of the worst tensor that goes into it."""
    counted, summaries = set(judge.counted(distances)), []

    def rank(reading: Reading) -> tuple[bool, float, float]:
        return reading in counted, distances[reading].error(pooled=standard.pooled), distances[reading].relative_l2

    for name in judge.sources:
        worst = max(judge.readings_of(name), key=rank)
        summary = summary_of(name, distances[worst], standard.tolerance, standard.pooled)
        if worst not in counted:
            summary = replace(summary, ok=True, error=None)
        summaries.append(replace(summary, measured_at=worst.tensor) if name in judge.tails else summary)
    return summaries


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
        error=figure(distance.error(pooled=pooled)),
    )
