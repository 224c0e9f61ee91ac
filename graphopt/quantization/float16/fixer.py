"""Make each fix that a model needs for float16, and keep it if the results in float32 stay as they were."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL, SMALLEST_SUBNORMAL
from graphopt.graph.op_graph import Graph
from graphopt.graph.program import Program
from graphopt.quantization.float16.epsilon_sites import COPIES, infinity_tests, lost_epsilons
from graphopt.quantization.float16.epsilons import bound_logarithms, raise_epsilons
from graphopt.quantization.float16.gates import bypass_gates, gated_activations
from graphopt.quantization.float16.masks import huge_masks, legalize_infinity_tests, soften_masks
from graphopt.quantization.float16.rescaling import Rescaling, near_poles
from graphopt.quantization.float16.simulation import failure_in_float16
from graphopt.runtime.judge import Judge
from graphopt.runtime.options import EXACT_ERROR
from graphopt.runtime.process import Runtime
from graphopt.runtime.ranges import Range, computed_tensors, inner_peak, ranges_of
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress
from graphopt.text import count, some

_SAMPLES_CHECKED = 8
# Real inputs gave peaks of up to three times those of made-up ones.
_HEADROOM, _HEADROOM_OF_A_GUESS = 4, 8
_RAISED_EPSILONS = SMALLEST_NORMAL, 2.0**-19, SMALLEST_SUBNORMAL  # the first that the samples allow
_UNNOTICED = EXACT_ERROR / 10
_IMMOVABLE = "rescaling it would change an input, an output or the result of a nonlinear op"


def at_most(limit: int, samples: SampleSet) -> SampleSet:
    """Spread over all of them."""
    return samples[:: -(-len(samples) // limit)]


class Fixer:
    """Each fix is made on a copy, which then becomes `program`. So the one that is given never changes.

    Samples that may be made up, or are very few, get less trust than those that `are_real`. Values get more headroom,
    and an epsilon is raised only as far as it must be. The error of float16 is measured before a final Sigmoid or the
    like, since a model that finds nothing in its input gives only scores near 0.
    """

    def __init__(self, program: Program, samples: SampleSet, progress: Progress | None, *, are_real: bool) -> None:
        self.program = self._original = program
        self._samples, self._progress = samples, progress
        self._are_real, self._headroom = are_real, _HEADROOM if are_real else _HEADROOM_OF_A_GUESS
        self._pinned: list[str] = []  # where errors are measured, such as before a final Softmax
        self._measured: tuple[Program, dict[str, Range]] | None = None
        self._problem: str | None = None
        self.changes = 0
        self.notes: list[str] = []

    def fix_constants(self) -> None:
        """The fixes that take no ranges."""
        if self._has(infinity_tests):
            self._attempt(legalize_infinity_tests, "test", "made {} for infinity treat 65,504 as infinite")
        if self._has(huge_masks):
            self._attempt(soften_masks, "mask", "limited {} to 10,000, to fit float16")
        if self._has(lost_epsilons):
            self._attempt(bound_logarithms, "logarithm", "gave {} a lower bound, since float16 loses the epsilon")
        self._raise_epsilons(_UNNOTICED)  # now, so that no power of two is spent on the inverse of an epsilon

    def is_at_risk(self) -> bool:
        """Whether anything on the samples is near enough to a limit of float16 to do harm."""
        ranges = self._ranges()
        return (
            self._has(lost_epsilons)
            or Rescaling(self.program.graphs[0], ranges, self._pinned, self._headroom).is_at_risk
        )

    def fix_ranges(self) -> None:
        self._bypass_tight_gates()
        self._rescale()
        self._raise_epsilons(_UNNOTICED)  # a power of two can shrink one
        self._raise_epsilons(EXACT_ERROR)

    def what_is_left(self) -> str | None:
        """Why the model still fails in float16, if it does."""
        if self._problem:
            return self._problem
        for graph in self.program.graphs:
            for epsilon in lost_epsilons(graph):
                return (
                    f"the epsilon {epsilon.value:.3g} of '{graph.scope.op_name(epsilon.op)}' is too small for float16, "
                    "and a larger one changes the outputs"
                )
            if not graph.scope.is_rewritable():
                return f"the ops of '{graph.scope.name or self.program.name}' cannot be simulated in float16"
        failure = failure_in_float16(self.program, self._samples, self._progress, before_tails=not self._are_real)
        return failure and f"with each value rounded to float16, {failure}"

    def _has(self, find: Callable[[Graph], Iterable[object]]) -> bool:
        return any(True for graph in self.program.graphs for _ in find(graph))

    @cached_property
    def _reference(self) -> Reference:
        with snapshot(self._original.document) as model:
            return Reference.of(model, list(at_most(_SAMPLES_CHECKED, self._samples)))

    def _error_of(self, version: Program) -> float:
        reference = self._reference
        with snapshot(version.document) as model, Runtime() as runtime:
            runtime.load(model)
            return reference.error(runtime)

    def _ranges(self) -> dict[str, Range]:
        """Of the program as it stands. A copy has the range of its source, and need not be measured."""
        if self._measured is None or self._measured[0] is not self.program:
            main = self.program.graphs[0]
            by_octave, tensors = {x.name for x in near_poles(main)}, computed_tensors(main)
            sources = {
                main.output(op).name: main.input(op).name
                for op in main
                if op.type in COPIES and main.is_editable(op) and op.inputs and main.input(op).is_data
            }
            own = [name for name in tensors if name not in sources or name in by_octave]
            with snapshot(self.program.document) as model:
                self._pinned = Judge.of(model).outputs
                ranges = ranges_of(model, own, self._samples, self._progress, by_octave)
            for name in tensors:
                if name not in ranges:
                    ranges[name] = replace(ranges[sources[name]], octaves=None)
            self._measured = self.program, ranges
        return self._measured[1]

    def _attempt(self, fix: Callable[[Graph], int], noun: str, note: str, tolerance: float = EXACT_ERROR) -> None:
        """Make a change that is not exact for all inputs, if the float32 outputs on the samples stay the same."""
        trial = self.program.copy()
        with trial.rewriting() as graphs:
            fixed = sum(fix(graph) for graph in graphs if graph.scope.is_rewritable())
        if fixed and self._error_of(trial) <= tolerance:
            self.program = trial
            self.changes += fixed
            self.notes.append(note.format(count(fixed, noun)))

    def _raise_epsilons(self, tolerance: float) -> None:
        for value in _RAISED_EPSILONS if self._are_real else _RAISED_EPSILONS[-1:]:
            if self._has(lost_epsilons):
                fix = partial(raise_epsilons, value=value)
                self._attempt(fix, "epsilon", "raised {} that float16 cannot hold", tolerance)

    def _bypass_tight_gates(self) -> None:
        main, ranges = self.program.graphs[0], self._ranges()
        gated = {name: op for op in gated_activations(main) if (name := main.input(op).name) in ranges}
        if tight := {name for name, op in gated.items() if inner_peak(op, ranges[name]) > FLOAT16_MAX / self._headroom}:
            self._attempt(partial(bypass_gates, inputs=tight), "hard-swish or GELU op", "made large values bypass {}")

    def _rescale(self) -> None:
        ranges, trial = self._ranges(), self.program.copy()
        with trial.rewriting() as (graph, *_):
            rescaling = Rescaling(graph, ranges, self._pinned, self._headroom)
            rescaling.choose(self._progress)
            changed, peaks = rescaling.apply(), rescaling.peaks()
        if changed and not (error := self._error_of(trial)) <= EXACT_ERROR:
            self._problem = f"rescaling it would change its outputs by {error:.3g} in float32"
            return
        if changed:
            self.program = trial
            self.changes += len(changed)
            self.notes.append(f"rescaled {count(len(changed), 'op')} by powers of two, first '{changed[0].name}'")
        if beyond := [f"{what} reaches {peak:.3g}" for what, peak in peaks.items() if peak > FLOAT16_MAX]:
            self._problem = f"{beyond[0]}, which overflows float16, and {_IMMOVABLE}"
        elif close := [what for what, peak in peaks.items() if peak > FLOAT16_MAX / 2]:
            self.notes.append(f"{some(close, 1)} would overflow float16 at twice the size, and {_IMMOVABLE}")
