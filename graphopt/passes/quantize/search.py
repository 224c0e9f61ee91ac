"""Choose each layer's width to meet a target for the output error, or for the size.

Each layer is tried alone, to see how much its error moves the outputs. Taking those effects to add up ranks all the
mixtures from smallest to best, and real runs then pick one of them.
"""

import math
import queue
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from graphopt.errors import UnsupportedError
from graphopt.graph.program import Program
from graphopt.passes.quantize.layers import Layer
from graphopt.passes.quantize.trials import TWO_THREADS, Judge, trial
from graphopt.quant.allocation import Allocation, Option, filled, frontier, size_of
from graphopt.quant.compensated import Rounded
from graphopt.quant.grid import Format
from graphopt.runtime.process import Arrays, Runtime
from graphopt.storage.stream import Progress

# Coarse enough to stand out from float noise, and fine enough that the effect is still about linear.
_PROBE_BITS = 4
# Ranking needs only the order of magnitude, and trying each layer is most of the time.
_PROBE_SAMPLES = 3

Candidates = Mapping[Layer, Sequence[Rounded]]
# A mixture's size, its error on the steering samples, and its error on the confirming ones.
Measure = Callable[[Allocation], tuple[int, float, float]]


class Target(NamedTuple):
    max_error: float | None
    max_size: int | None
    external: bool


def _bits(rounded: Rounded) -> int:
    form = rounded.encoded.form
    return form.bits if isinstance(form, Format) else form


class Search:
    def __init__(
        self,
        program: Program,
        candidates: Candidates,
        with_the_rest: Callable[[Mapping[Layer, Rounded]], Mapping[Layer, Rounded]],
        tie: Callable[[Mapping[Layer, Rounded]], Mapping[Layer, Rounded]],
        progress: Progress | None,
    ) -> None:
        """`tie` adds the layers that follow a table, and `with_the_rest` those whose width is given."""
        self._program, self._candidates = program, candidates
        self._with_the_rest, self._tie = with_the_rest, tie
        self._progress = progress or (lambda label, done, total: None)

    def run(
        self, target: Target, steering: Sequence[Arrays], confirming: Sequence[Arrays]
    ) -> tuple[dict[Layer, Rounded], float]:
        """The choice, and its error on `confirming`, which had no part in the rounding or in the ranking."""
        with Runtime() as runtime:
            with trial(self._program, {}) as (original, _):
                steer, confirm = Judge(runtime, original, steering), Judge(runtime, original, confirming)
            options = self._options(runtime, steer, target.external)
            ranked = frontier(options)

            @cache
            def measured(allocation: Allocation) -> tuple[int, float, float]:
                with trial(
                    self._program, self._tie(self._with_the_rest(self._chosen(allocation))), external=target.external
                ) as (job, size):
                    runtime.load(job.on(TWO_THREADS))
                    self._progress("Trying mixtures", min(measured.cache_info().currsize, 11), 12)
                    error = steer.error(runtime)
                    return size, error, error if error > (target.max_error or math.inf) else confirm.error(runtime)

            if target.max_error is not None:
                best = self._smallest_within(target.max_error, options, ranked, measured)
            else:
                best = self._best_that_fits(target.max_size or 0, options, ranked, measured)
            return self._chosen(best), measured(best)[2]

    def _chosen(self, allocation: Allocation) -> dict[Layer, Rounded]:
        return {
            layer: versions[choice]
            for (layer, versions), choice in zip(self._candidates.items(), allocation, strict=True)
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
                for layer, versions in self._candidates.items()
            )
            for bits in (*range(2, 9), 16)
        ]

    def _options(self, runtime: Runtime, judge: Judge, external: bool) -> list[list[Option]]:
        idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()

        def options_of(layer: Layer) -> list[Option]:
            versions = self._candidates[layer]
            probe = min(versions, key=lambda version: abs(_bits(version) - _PROBE_BITS))
            alone, own = self._tie({layer: probe}), idle.get()
            try:
                with trial(self._program, alone) as (job, _):
                    own.load(job)
                    damage = min(judge.error(own, _PROBE_SAMPLES), 1e3) ** 2 + 1e-14
            finally:
                idle.put(own)
            copies = 1 if external else len(alone)

            def share(version: Rounded) -> float:
                """Its loss, relative to the probe's. Losses compare only if they were rounded the same way."""
                if (version.bias_change is None) == (probe.bias_change is None) and probe.loss:
                    return version.loss / probe.loss
                return (version.encoded.error / probe.encoded.error) ** 2 if probe.encoded.error else 0.0

            return [Option(version.encoded.nbytes * copies, damage * share(version)) for version in versions]

        with Runtime() as second, ThreadPoolExecutor(2) as pool:
            idle.put(runtime)
            idle.put(second)
            options = []
            for found in pool.map(options_of, self._candidates):
                options.append(found)
                self._progress("Trying each layer", len(options), len(self._candidates))
            return options

    def _smallest_within(
        self,
        limit: float,
        options: list[list[Option]],
        ranked: list[Allocation],
        measured: Measure,
    ) -> Allocation:
        def passes(allocation: Allocation) -> bool:
            return max(measured(allocation)[1:]) <= limit

        at = bisect_left(ranked, True, key=passes)
        if at == len(ranked):
            raise UnsupportedError(
                f"{self._program.document.name}: an error of {limit:g} cannot be met: "
                f"the most accurate choice has {max(measured(ranked[-1])[1:]):.3g}"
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
        smallest = measured(ranked[0])[0]
        if smallest > limit:
            raise UnsupportedError(
                f"{self._program.document.name}: {limit:,} bytes cannot be met: the least is {smallest:,}"
            )
        # Tables and padding vary a little with the choice, so the real size has the last word.
        budget = limit - (smallest - size_of(options, ranked[0]))
        while (best := filled(options, ranked, budget) or ranked[0]) and (excess := measured(best)[0] - limit) > 0:
            budget = min(budget, size_of(options, best)) - excess
        singles = [single for single in self._single_widths() if size_of(options, single) <= budget][-1:]
        return min((a for a in (best, *singles) if measured(a)[0] <= limit), key=lambda a: measured(a)[1])
