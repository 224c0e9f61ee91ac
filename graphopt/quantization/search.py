"""Choose each layer's width to meet a target for the output error, or for the size.

Each layer is tried alone, to see how much its error moves the outputs. Taking those effects to add up ranks all the
mixtures from smallest to best, and real runs then pick one of them.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphopt.errors import UnsupportedError
from graphopt.quantization.algorithms.allocation import Allocation, Option, filled, frontier, size_of
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.trials import Reference, Trials, on_two_cores
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.target import TWO_THREADS
from graphopt.storage.stream import Progress

# Coarse enough to stand out from float noise, and fine enough that the effect is still about linear.
_PROBE_BITS = 4
# Ranking needs only the order of magnitude, and trying each layer is most of the time.
_PROBE_SAMPLES = 3

Candidates = Mapping[Layer, Sequence[Rounded]]


class Goal(NamedTuple):
    max_error: float | None
    max_size: int | None
    external: bool


class Trial(NamedTuple):
    nbytes: int
    error: float


class Found(NamedTuple):
    chosen: dict[Layer, Rounded]
    choosing_error: float  # on the samples that it was chosen by
    unseen_error: float  # on those that had no part in anything


Measure = Callable[[Allocation], Trial]


def _bits(rounded: Rounded) -> int:
    return rounded.encoded.encoding.bits


@dataclass
class Search:
    trials: Trials
    candidates: Candidates
    fixed: Mapping[Layer, Rounded]  # the layers whose width is given
    with_followers: Callable[[Mapping[Layer, Rounded]], Mapping[Layer, Rounded]]  # adds those that are tied to a table
    progress: Progress

    def run(self, goal: Goal, choosing: Sequence[Arrays], unseen: Sequence[Arrays]) -> Found:
        original, half = self.trials.original, (len(choosing) + 1) // 2
        with Runtime() as runtime:
            runtime.load(original.on(TWO_THREADS))
            # Each half must meet the goal, which leaves a margin for the samples to come.
            halves = [Reference(runtime, original.name, part) for part in (choosing[:half], choosing[half:]) if part]
            last = Reference(runtime, original.name, unseen)
            options = self._options(halves[0], goal.external)
            ranked = frontier(options)

            def attempt(allocation: Allocation, references: Sequence[Reference]) -> Trial:
                results = self.with_followers({**self.fixed, **self._chosen(allocation)})
                with self.trials.whole(results, external=goal.external) as model:
                    runtime.load(model.on(TWO_THREADS))
                    error = 0.0
                    for reference in references:
                        if error <= (goal.max_error or math.inf):
                            error = max(error, reference.error(runtime))
                    return Trial(model.nbytes, error)

            @cache
            def measured(allocation: Allocation) -> Trial:
                self.progress("Trying mixtures", min(measured.cache_info().currsize, 11), 12)
                return attempt(allocation, halves)

            if goal.max_error is not None:
                best = self._smallest_within(goal.max_error, options, ranked, measured)
            else:
                best = self._best_that_fits(goal.max_size or 0, options, ranked, measured)
            return Found(self._chosen(best), measured(best).error, attempt(best, [last]).error)

    def _chosen(self, allocation: Allocation) -> dict[Layer, Rounded]:
        return {
            layer: versions[choice]
            for (layer, versions), choice in zip(self.candidates.items(), allocation, strict=True)
        }

    def _single_widths(self) -> list[Allocation]:
        """Each width for every layer that can have it, with tables at their usual 8 bits."""

        def nearest(versions: Sequence[Rounded], bits: int) -> int:
            return min(
                range(len(versions)), key=lambda at: (_bits(versions[at]) < bits, abs(_bits(versions[at]) - bits))
            )

        return [
            tuple(
                nearest(versions, max(bits, 8) if layer.role == "embedding" else bits)
                for layer, versions in self.candidates.items()
            )
            for bits in (*range(2, 9), 16)
        ]

    def _options(self, reference: Reference, external: bool) -> list[list[Option]]:
        def options_of(layer: Layer, runtime: Runtime) -> list[Option]:
            versions = self.candidates[layer]
            probe = min(versions, key=lambda version: abs(_bits(version) - _PROBE_BITS))
            alone = self.with_followers({layer: probe})
            with self.trials.patched(alone) as model:
                runtime.load(model)
                damage = min(reference.error(runtime, _PROBE_SAMPLES), 1e3) ** 2 + 1e-14
            copies = 1 if external else len(alone)

            def share(version: Rounded) -> float:
                """Its loss, relative to the probe's. Losses compare only if they were rounded the same way."""
                if (version.bias_change is None) == (probe.bias_change is None) and probe.loss:
                    return version.loss / probe.loss
                return (version.encoded.error / probe.encoded.error) ** 2 if probe.encoded.error else 0.0

            return [Option(version.encoded.nbytes * copies, damage * share(version)) for version in versions]

        return list(on_two_cores(options_of, self.candidates, self.progress).values())

    def _smallest_within(
        self,
        limit: float,
        options: list[list[Option]],
        ranked: list[Allocation],
        measured: Measure,
    ) -> Allocation:
        def passes(allocation: Allocation) -> bool:
            return measured(allocation).error <= limit

        at = bisect_left(ranked, True, key=passes)
        if at == len(ranked):
            raise UnsupportedError(
                f"{self.trials.original.name}: an error of {limit:g} cannot be met: "
                f"the most accurate choice has {measured(ranked[-1]).error:.3g}"
            )
        best = ranked[at]
        for single in reversed([s for s in self._single_widths() if size_of(options, s) < size_of(options, best)]):
            if not passes(single):
                break
            best = single
        return best

    def _best_that_fits(
        self,
        limit: int,
        options: list[list[Option]],
        ranked: list[Allocation],
        measured: Measure,
    ) -> Allocation:
        smallest = measured(ranked[0]).nbytes
        if smallest > limit:
            raise UnsupportedError(
                f"{self.trials.original.name}: {limit:,} bytes cannot be met: the least is {smallest:,}"
            )
        # Tables and padding vary a little with the choice, so the real size has the last word.
        budget = limit - (smallest - size_of(options, ranked[0]))
        while (best := filled(options, ranked, budget) or ranked[0]) and (excess := measured(best).nbytes - limit) > 0:
            budget = min(budget, size_of(options, best)) - excess
        singles = [single for single in self._single_widths() if size_of(options, single) <= budget][-1:]
        return min((a for a in (best, *singles) if measured(a).nbytes <= limit), key=lambda a: measured(a).error)
