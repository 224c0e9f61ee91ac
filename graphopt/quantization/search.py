"""Stage 4: measure the rounded model, and choose each layer's bit width to meet a budget of error or of size.

Probes show how much each layer's error moves the outputs. Combinations of bit widths are then ranked, assuming that
the errors of layers add up, and real runs pick one of them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from graphopt.errors import UnsupportedError, option
from graphopt.quantization.algorithms.allocation import (
    Allocation,
    Option,
    best_that_fits,
    first_within,
    frontier,
    size_of,
)
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.options import SEARCHED_BIT_WIDTHS
from graphopt.quantization.plan import Plan
from graphopt.quantization.probes import Probe, damages
from graphopt.quantization.rounding import Rounding, rounded_plainly
from graphopt.quantization.trials import Gate, Results, Trials
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Score
from graphopt.storage.stream import Progress

# Coarse enough to stand out from float noise, and fine enough that the effect is still about linear.
_PROBE_BITS = 4
_USUAL_TRIALS = 8


class Trial(NamedTuple):
    nbytes: int
    score: Score


def _bits(rounded: Rounded) -> int:
    return rounded.encoded.encoding.bits


def _relative_loss(version: Rounded, probe: Rounded) -> float:
    """Losses compare only if both were found the same way."""
    if version.held_out and probe.held_out and probe.held_out.calibrated:
        return version.held_out.calibrated / probe.held_out.calibrated
    if (version.bias_change is None) == (probe.bias_change is None) and probe.loss:
        return version.loss / probe.loss
    return (version.encoded.error / probe.encoded.error) ** 2 if probe.encoded.error else 0.0


@dataclass
class Search:
    plan: Plan
    rounding: Rounding
    trials: Trials
    gate: Gate
    external: bool  # whether the result will have a weight file
    progress: Progress
    _tried: dict[Allocation, Trial] = field(default_factory=dict)

    def run(self) -> tuple[Results, Score]:
        """The weights of every layer that changes, and their error."""
        max_size = self.plan.options.max_size
        best = self._smallest_within(self.gate.limit) if max_size is None else self._best_that_fits(max_size)
        results, score = self._results(best), self._measured(best).score
        # Calibration is judged layer by layer, and here once more as a whole.
        plain = rounded_plainly(self.plan.program, results)
        plain_score = self._attempt(plain, limit=score.error).score
        return (plain, plain_score) if plain_score < score else (results, score)

    def _results(self, allocation: Allocation) -> Results:
        candidates = self.rounding.candidates
        chosen = {layer: candidates[layer][choice] for layer, choice in zip(candidates, allocation, strict=True)}
        return self.rounding.results | chosen

    def _attempt(self, results: Results, limit: float) -> Trial:
        with self.trials.whole(self.plan.with_tied(results), external=self.external) as model:
            return Trial(model.nbytes, self.gate.score(model, limit))

    def _measured(self, allocation: Allocation) -> Trial:
        if allocation not in self._tried:
            self.progress("Measuring the error", min(len(self._tried), _USUAL_TRIALS - 1), _USUAL_TRIALS)
            self._tried[allocation] = self._attempt(self._results(allocation), self.gate.limit)
        return self._tried[allocation]

    def _error(self, allocation: Allocation) -> float:
        return self._measured(allocation).score.error

    def _uniform_allocations(self) -> list[Allocation]:
        """Each bit width for every layer that can have it, with embedding tables at their usual 8 bits."""

        def nearest(layer: Layer, bits: int) -> int:
            bits = max(bits, 8) if layer.role == "embedding" else bits
            possible = list(map(_bits, self.rounding.candidates[layer]))
            return possible.index(min(possible, key=lambda own: (own < bits, abs(own - bits))))

        return [tuple(nearest(layer, bits) for layer in self.rounding.candidates) for bits in SEARCHED_BIT_WIDTHS]

    def _options(self) -> list[list[Option]]:
        """The size and the expected damage of each candidate. Only one of each layer, the probe, is run."""
        candidates = self.rounding.candidates
        tried = {layer: min(own, key=lambda x: abs(_bits(x) - _PROBE_BITS)) for layer, own in candidates.items()}
        probes = {layer: Probe(self.plan.with_tied({layer: own}), layer.values.size) for layer, own in tried.items()}
        damage = damages(probes, self.trials.patched, self.gate.references[0], self.progress)

        def option_of(layer: Layer, version: Rounded) -> Option:
            copies = len(probes[layer].changes) if layer.is_a_table and not self.external else 1
            return Option(version.encoded.nbytes * copies, damage[layer] * _relative_loss(version, tried[layer]))

        return [[option_of(layer, version) for version in own] for layer, own in candidates.items()]

    def _smallest_within(self, limit: float) -> Allocation:
        narrowest = (0,) * len(self.rounding.candidates)
        if self._error(narrowest) <= limit:
            return narrowest
        options = self._options()
        ranked = frontier(options)
        best = first_within(options, ranked, self._error, limit)
        if best is None:
            raise self._missed(limit, self._error(ranked[-1]))
        smaller = [each for each in self._uniform_allocations() if size_of(options, each) < size_of(options, best)]
        for uniform in reversed(smaller):
            if self._error(uniform) > limit:
                break
            best = uniform
        return best

    def _missed(self, limit: float, error: float) -> UnsupportedError:
        options = self.plan.options
        fixing = [option(name) for name in ("recipe", "embedding_bits", "widths") if name in options.given()]
        advice = f"raise {option('max_error')}" + (f", or change {' or '.join(fixing)}" if fixing else "")
        return UnsupportedError(
            f"{self.trials.original.name}: an error of {limit:g} cannot be met: "
            f"the most accurate choice has {error:.3g}; {advice}"
        )

    def _best_that_fits(self, limit: int) -> Allocation:
        options = self._options()
        ranked = frontier(options)
        smallest = self._measured(ranked[0]).nbytes
        if smallest > limit:
            advice = f"; {option('widths')} can allow 2 and 3 bits, which fail on some GPUs" * (self.plan.narrowest > 3)
            raise UnsupportedError(
                f"{self.trials.original.name}: a size of {limit:,} bytes cannot be met: "
                f"the least is {smallest:,}{advice}"
            )
        overhead = smallest - size_of(options, ranked[0])
        best, budget = best_that_fits(options, ranked, lambda each: self._measured(each).nbytes, limit, overhead)
        uniform = [each for each in self._uniform_allocations() if size_of(options, each) <= budget][-1:]
        fitting = (each for each in (best, *uniform) if self._measured(each).nbytes <= limit)
        return min(fitting, key=lambda each: self._measured(each).score)
