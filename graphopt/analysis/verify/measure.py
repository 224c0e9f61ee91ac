"""Run a pair of models on samples, and measure the distance between their outputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.report import OutputComparison
from graphopt.analysis.verify.ties import in_the_references_order
from graphopt.errors import RunError
from graphopt.runtime.metrics import Distance
from graphopt.runtime.process import Arrays
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress

_ONLY_THE_ORDER = "only the order of near-equal scores differs; the figures are for the rows in the reference's order"


class Measurement(NamedTuple):
    samples: SampleSet
    distances: dict[str, Distance]  # by output
    is_within: bool  # on each sample
    worst_name: str
    worst_sample: Arrays
    notes: Sequence[str]


def measure(
    pair: Pair, tolerance: float, noise_floors: Mapping[str, float], progress: Progress | None, samples: SampleSet
) -> Measurement:
    """If the outputs differ, they are measured again with the ties of each TopK in the reference's order."""

    def ordered_by(rankings: Sequence[str]) -> Measurement:
        sources = pair.reference.sources
        distances = {name: Distance(name, sources.get(name, ""), noise_floors.get(name, 0)) for name in pair.outputs}
        worst_errors, worst_name, worst_sample = (-1.0, -1.0), "", Arrays()
        pair.load(pair.outputs, rankings)
        for number, (sample_name, sample) in enumerate(zip(samples.names, samples, strict=True), 1):
            expected, found = pair.run(sample)
            for name in reversed(rankings):
                found = in_the_references_order(expected, found, expected[name], tolerance, noise_floors[name])
            for name, distance in distances.items():
                distance.add(expected[name], found[name])
                if distance.last_errors > worst_errors:
                    worst_errors, worst_name, worst_sample = distance.last_errors, sample_name, sample
            if progress:
                progress("Comparing outputs", number, len(samples))
        is_within = all(distance.is_within(tolerance) for distance in distances.values())
        return Measurement(samples, distances, is_within, worst_name, worst_sample, samples.notes)

    measured = ordered_by(())
    if not measured.is_within and pair.reference.rankings and tolerance:
        with suppress(RunError):  # the verdict stands
            if (reordered := ordered_by(pair.reference.rankings)).is_within:
                return reordered._replace(notes=[*reordered.notes, _ONLY_THE_ORDER])
    return measured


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
