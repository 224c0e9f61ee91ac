"""Stage 4, if there is a target for the output error or for the size: choose each layer's bit width.

Each layer is tried alone, to see how much its error moves the outputs. Combinations of bit widths are then ranked,
assuming that the errors of layers add up, and real runs pick one of them.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphopt.errors import UnsupportedError
from graphopt.quantization.algorithms.allocation import Allocation, Option, filled, frontier, size_of
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.calibration import CalibrationSet
from graphopt.quantization.options import SEARCHED_BIT_WIDTHS
from graphopt.quantization.plan import Plan
from graphopt.quantization.rounding import Rounding
from graphopt.quantization.trials import PROBE_SAMPLES, SearchErrors, Trials, errors_alone
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Judge
from graphopt.runtime.reference import Reference, loaded
from graphopt.runtime.target import calibration_target
from graphopt.storage.stream import Progress

# Coarse enough to stand out from float noise, and fine enough that the effect is still about linear.
_PROBE_BITS = 4


class Trial(NamedTuple):
    nbytes: int
    error: float


Measure = Callable[[Allocation], Trial]


def _bits(rounded: Rounded) -> int:
    return rounded.encoded.encoding.bits


def _relative_loss(version: Rounded, probe: Rounded) -> float:
    """Losses compare only if both were rounded the same way."""
    if (version.bias_change is None) == (probe.bias_change is None) and probe.loss:
        return version.loss / probe.loss
    return (version.encoded.error / probe.encoded.error) ** 2 if probe.encoded.error else 0.0


@dataclass
class Search:
    plan: Plan
    rounding: Rounding
    trials: Trials
    external: bool  # whether the result will have a weight file
    progress: Progress

    def run(self, data: CalibrationSet) -> tuple[dict[Layer, Rounded], SearchErrors]:
        original, target, half = self.trials.original, self.plan.options, (len(data.choosing) + 1) // 2
        judge = Judge.of(original, target.metric)
        with loaded(original.giving(judge.outputs)) as runtime:
            # Each half must meet the target, which leaves a margin for the samples to come.
            parts = data.choosing[:half], data.choosing[half:]
            halves = [Reference(runtime, judge, part) for part in parts if part]
            unseen = Reference(runtime, judge, data.unseen)
            options = self._options(halves[0])

            def attempt(allocation: Allocation, references: Sequence[Reference]) -> Trial:
                results = self.plan.with_tied(self.rounding.results | self._chosen(allocation))
                with self.trials.whole(results, external=self.external) as model:
                    runtime.load(model.giving(judge.outputs).on(calibration_target()))
                    error = 0.0
                    for reference in references:
                        if error <= (target.max_error or math.inf):
                            error = max(error, reference.error(runtime))
                    return Trial(model.nbytes, error)

            @cache
            def measured(allocation: Allocation) -> Trial:
                self.progress("Trying combinations", min(measured.cache_info().currsize, 11), 12)
                return attempt(allocation, halves)

            if target.max_error is not None:
                best = self._smallest_within(target.max_error, options, measured)
            else:
                best = self._best_that_fits(target.max_size or 0, options, measured)
            return self._chosen(best), SearchErrors(measured(best).error, attempt(best, [unseen]).error)

    def _chosen(self, allocation: Allocation) -> dict[Layer, Rounded]:
        candidates = self.rounding.candidates
        return {layer: candidates[layer][choice] for layer, choice in zip(candidates, allocation, strict=True)}

    def _uniform_allocations(self) -> list[Allocation]:
        """Each bit width for every layer that can have it, with embedding tables at their usual 8 bits."""

        def nearest(layer: Layer, bits: int) -> int:
            bits = max(bits, 8) if layer.role == "embedding" else bits
            possible = list(map(_bits, self.rounding.candidates[layer]))
            return possible.index(min(possible, key=lambda own: (own < bits, abs(own - bits))))

        return [tuple(nearest(layer, bits) for layer in self.rounding.candidates) for bits in SEARCHED_BIT_WIDTHS]

    def _options(self, reference: Reference) -> list[list[Option]]:
        """The size and the expected damage of each candidate. Only one of each layer, the probe, is run."""
        candidates, options = self.rounding.candidates, []
        probes = {layer: min(candidates[layer], key=lambda x: abs(_bits(x) - _PROBE_BITS)) for layer in candidates}
        changes = {layer: self.plan.with_tied({layer: probe}) for layer, probe in probes.items()}
        for layer, error in errors_alone(changes, self.trials.patched, reference, self.progress, PROBE_SAMPLES).items():
            damage, copies = min(error, 1e3) ** 2 + 1e-14, 1 if self.external else len(changes[layer])
            options.append(
                [
                    Option(x.encoded.nbytes * copies, damage * _relative_loss(x, probes[layer]))
                    for x in candidates[layer]
                ]
            )
        return options

    def _smallest_within(self, limit: float, options: list[list[Option]], measured: Measure) -> Allocation:
        def passes(allocation: Allocation) -> bool:
            return measured(allocation).error <= limit

        ranked = frontier(options)
        at = bisect_left(ranked, True, key=passes)
        if at == len(ranked):
            raise UnsupportedError(
                f"{self.trials.original.name}: an error of {limit:g} cannot be met: "
                f"the most accurate choice has {measured(ranked[-1]).error:.3g}"
            )
        best = ranked[at]
        smaller = [each for each in self._uniform_allocations() if size_of(options, each) < size_of(options, best)]
        for uniform in reversed(smaller):
            if not passes(uniform):
                break
            best = uniform
        return best

    def _best_that_fits(self, limit: int, options: list[list[Option]], measured: Measure) -> Allocation:
        ranked = frontier(options)
        smallest = measured(ranked[0]).nbytes
        if smallest > limit:
            raise UnsupportedError(
                f"{self.trials.original.name}: a size of {limit:,} bytes cannot be met: the least is {smallest:,}"
            )
        # Flatbuffer tables and padding vary a little with the choice, so the real size has the last word.
        budget = limit - (smallest - size_of(options, ranked[0]))
        while (best := filled(options, ranked, budget) or ranked[0]) and (excess := measured(best).nbytes - limit) > 0:
            budget = min(budget, size_of(options, best)) - excess
        uniform = [each for each in self._uniform_allocations() if size_of(options, each) <= budget][-1:]
        return min((a for a in (best, *uniform) if measured(a).nbytes <= limit), key=lambda a: measured(a).error)
