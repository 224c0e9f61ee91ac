"""Measure a model, choose the powers of two that keep it within float16, and refuse it if that is not enough."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL, SMALLEST_SUBNORMAL, SUBNORMAL_ERROR, inner_gain
from graphopt.errors import UnsupportedError, option
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.mnn.tables import OpType, UnaryOpOperation
from graphopt.mnn.values import Array
from graphopt.passes.fuse.paths import mark_changed
from graphopt.passes.optimize import op_counts
from graphopt.passes.reports import OptimizeReport
from graphopt.quantization.float16.epsilon_sites import lost_epsilons, operation_of, poles_in
from graphopt.quantization.float16.epsilons import bound_logarithms, raise_epsilons
from graphopt.quantization.float16.exponents import Cost, Exponent
from graphopt.quantization.float16.gates import bypass_gates, gated_activations
from graphopt.quantization.float16.masks import legalize_infinity_tests, only_masks, soften_masks
from graphopt.quantization.float16.propagation import Scaling
from graphopt.quantization.float16.simulation import failure_in_float16
from graphopt.runtime.options import EXACT_ERROR
from graphopt.runtime.process import Runtime
from graphopt.runtime.ranges import Range, computed_tensors, inner_peak, ranges_of
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.storage.stream import Progress
from graphopt.text import count, some

# A tensor whose peak is above FLOAT16_MAX / 4 is rescaled to peak below FLOAT16_MAX / 16.
_LEAST_HEADROOM, _WANTED_HEADROOM = 4, 16
# Costs are squared relative errors. Nothing is changed to gain less than 0.1%, nor an op added for less than 1%.
_PRICE_OF_A_CHANGE, _PRICE_OF_AN_OP = 1e-6, 1e-4
_SAMPLES_CHECKED = 8
_RAISED_EPSILONS = SMALLEST_NORMAL, 2.0**-19, SMALLEST_SUBNORMAL  # the first that the samples allow
_UNNOTICED = EXACT_ERROR / 10
_OPS_BEFORE_A_POLE = 6
_IMMOVABLE = "rescaling it would change an input, an output or the result of a nonlinear op"


class _Numbers(NamedTuple):
    """Something that float16 has to hold."""

    what: str
    exponent: Exponent
    peak: float
    rms: float  # 0 if it may underflow
    varies: bool  # from one input to the next
    may_be_dropped: bool = False  # as a mask is by a Softmax, or one branch by a Select

    @property
    def must_fit(self) -> bool:
        return self.varies and not self.may_be_dropped

    def cost(self, exponents: Array) -> Array:
        with np.errstate(all="ignore"):
            excess = exponents + np.log2(self.peak / FLOAT16_MAX)
        least, wanted = np.log2([_LEAST_HEADROOM, _WANTED_HEADROOM] if self.varies else [1, 1])
        overflow = (excess + least).clip(0) + (excess + wanted).clip(0, 2) * _PRICE_OF_A_CHANGE / 8 * self.varies
        return np.asarray(overflow + np.square(self.underflow_error(exponents)))

    def underflow_error(self, exponents: Array) -> Array:
        return _bounded(SUBNORMAL_ERROR / self.rms / np.exp2(exponents) if self.rms else np.zeros_like(exponents))


def make_safe(
    program: Program, calibration: Samples, report: OptimizeReport, progress: Progress | None
) -> OptimizeReport:
    """`report` is that of the passes, which come first. After a refusal, `program` is of no use."""
    samples = SampleSet(calibration, interface_of(program.document.net).inputs)
    fixer = _Fixer(program, samples)
    fixer.attempt(legalize_infinity_tests, "test", "made {} for infinity treat 65,504 as infinite")
    fixer.attempt(soften_masks, "mask", "limited {} to 10,000, to fit float16")
    fixer.attempt(bound_logarithms, "logarithm", "gave {} a lower bound, since float16 loses the epsilon")
    fixer.bypass_tight_gates(progress)
    # First, so that no power of two is spent on the inverse of an epsilon; and again, since those can shrink one.
    fixer.raise_lost_epsilons(_UNNOTICED)
    fixer.rescale(progress)
    fixer.raise_lost_epsilons(_UNNOTICED)
    fixer.raise_lost_epsilons(EXACT_ERROR)
    fixer.refuse_what_is_left(progress)

    notes = [*samples.notes, *fixer.notes]
    notes += ["on these samples it is within float16 as it is"] * (not fixer.notes)
    counts, changes = op_counts(program.document.net), {"fp16-safe": fixer.changes} if fixer.changes else {}
    report = replace(report, ops_after=counts.total(), op_counts_after=dict(counts.most_common()))
    return replace(report, changes=report.changes | changes, notes=[*report.notes, *notes])


class _Fixer:
    def __init__(self, program: Program, samples: SampleSet) -> None:
        self._program, self._samples = program, samples
        with snapshot(program.document) as model:
            self._reference = Reference.of(model, list(samples[:: -(-len(samples) // _SAMPLES_CHECKED)]))
        self.changes = 0
        self.notes: list[str] = []

    def _error_of(self, version: Program) -> float:
        with snapshot(version.document) as model, Runtime() as runtime:
            runtime.load(model)
            return self._reference.error(runtime)

    def _refusal(self, why: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._program.name} cannot be made safe for float16: {why}. "
            f"Leave out {option('fp16_safe')}, and run it in float32 (Precision_High)"
        )

    def attempt(self, fix: Callable[[Graph], int], noun: str, note: str, tolerance: float = EXACT_ERROR) -> None:
        """Make a change that is not exact for all inputs, if the float32 outputs on the samples stay the same."""

        def apply_to(version: Program) -> int:
            with version.rewriting() as graphs:
                return sum(fix(graph) for graph in graphs if graph.scope.is_rewritable())

        if apply_to(trial := self._program.copy()) and self._error_of(trial) <= tolerance:
            self.changes += (fixed := apply_to(self._program))
            self.notes.append(note.format(count(fixed, noun)))

    def raise_lost_epsilons(self, tolerance: float) -> None:
        for value in _RAISED_EPSILONS:
            if any(map(lost_epsilons, self._program.graphs)):
                fix = partial(raise_epsilons, value=value)
                self.attempt(fix, "epsilon", "raised {} that float16 cannot hold", tolerance)

    def bypass_tight_gates(self, progress: Progress | None) -> None:
        main = self._program.graphs[0]
        computed = set(computed_tensors(main))
        gated = {name: op for op in gated_activations(main) if (name := main.input(op).name) in computed}
        if not gated:
            return
        with snapshot(self._program.document) as model:
            ranges = ranges_of(model, list(gated), self._samples, progress)
        tight = {name for name, op in gated.items() if inner_peak(op, ranges[name]) > FLOAT16_MAX / _LEAST_HEADROOM}
        self.attempt(partial(bypass_gates, inputs=tight), "hard-swish op", "made large values bypass {}")

    def rescale(self, progress: Progress | None) -> None:
        program, main = self._program, self._program.graphs[0]
        near_poles = {x.name for x in _near_poles(main)}
        with snapshot(program.document) as model:
            ranges = ranges_of(model, computed_tensors(main), self._samples, progress, near_poles)
        with program.rewriting() as (graph, *_), Builder(graph):
            scaling = Scaling(graph, lambda x: x.name in ranges and ranges[x.name].count > 0)
            numbers = list(_numbers(graph, scaling, ranges))
            costs = [Cost(each.exponent, each.cost) for each in numbers]
            costs += [Cost(extra, lambda exponents: _PRICE_OF_AN_OP * (exponents != 0)) for extra in scaling.extra_ops]
            costs += [
                Cost(exponent, partial(_cost_near_a_pole, ranges[x.name]))
                for x, exponent in scaling.of.items()
                if ranges[x.name].octaves
            ]
            scaling.unknowns.choose(costs, lambda powers: _PRICE_OF_A_CHANGE * ((powers != 0) + abs(powers) / 1000))
            changed = scaling.apply()
            mark_changed([x for x, exponent in scaling.of.items() if scaling.unknowns.value(exponent)])
        if changed and not (error := self._error_of(program)) <= EXACT_ERROR:
            raise UnsupportedError(
                f"{program.name}: {option('fp16_safe')} would change its outputs by {error:.3g} in float32"
            )
        if changed:
            self.changes += len(changed)
            self.notes.append(f"rescaled {count(len(changed), 'op')} by powers of two, first '{changed[0].name}'")
        # Whether a constant, a mask or a branch may overflow is for the simulation to show.
        peaks = {each.what: each.peak * 2 ** scaling.unknowns.value(each.exponent) for each in numbers if each.must_fit}
        if beyond := [f"{what} reaches {peak:.3g}" for what, peak in peaks.items() if peak > FLOAT16_MAX]:
            raise self._refusal(f"{beyond[0]}, which overflows float16, and {_IMMOVABLE}")
        if close := [what for what, peak in peaks.items() if peak > FLOAT16_MAX / 2]:
            self.notes.append(f"{some(close, 1)} would overflow float16 at twice the size, and {_IMMOVABLE}")

    def refuse_what_is_left(self, progress: Progress | None) -> None:
        for graph in self._program.graphs:
            for epsilon in lost_epsilons(graph):
                raise self._refusal(
                    f"the epsilon {epsilon.value:.3g} of '{graph.scope.op_name(epsilon.op)}' is too small for float16, "
                    "and a larger one changes the outputs"
                )
            if not graph.scope.is_rewritable():
                raise self._refusal(
                    f"the ops of '{graph.scope.name or self._program.name}' cannot be simulated in float16"
                )
        if failure := failure_in_float16(self._program, self._samples, progress):
            raise self._refusal(f"with each value rounded to float16, {failure}")


def _near_poles(graph: Graph) -> set[Tensor]:
    """The tensors whose smallest values count as much as their largest: divisors, and what those are the roots of."""
    found = set()
    for pole in poles_in(graph):
        found.add(x := pole.operand)
        for _ in range(_OPS_BEFORE_A_POLE):
            sources = [each for each in x.operands if not each.is_constant]
            if len(sources) != 1 or x.producer is None:
                break
            if operation_of(x.producer) is UnaryOpOperation.SQRT:
                found.add(sources[0])
            x = sources[0]
    return found


def _cost_near_a_pole(measured: Range, exponents: Array) -> Array:
    """The mean of each value's own squared relative error."""
    assert measured.octaves is not None
    octaves, counts = np.array(list(measured.octaves.items()), np.float64).T
    errors = _bounded(SUBNORMAL_ERROR / np.exp2(np.add.outer(exponents, octaves - 0.5)))
    return np.asarray(np.square(errors) @ counts / measured.count)


def _bounded(error: Array) -> Array:
    """A relative error, taken on slowly beyond 0.1 so that there is always a way down."""
    return np.asarray(np.minimum(error, 0.1 * np.log2(2 + error)))


def _is_a_branch(x: Tensor) -> bool:
    """Whether arithmetic takes it only to a Select, as with the exponential in an ELU."""
    while (op := x.sole_reader) and op.type in (OpType.UnaryOp, OpType.BinaryOp):
        x = x.graph.output(op)
    return op is not None and op.type == OpType.Select and 0 not in x.uses[op]


def _numbers(graph: Graph, scaling: Scaling, ranges: Mapping[str, Range]) -> Iterator[_Numbers]:
    for x, exponent in scaling.of.items():
        own = ranges[x.name]
        # What a function such as a Softmax makes small is meant to be so, and no factor can reach it.
        rms = own.rms if exponent else 0
        may_be_dropped = own.peak > FLOAT16_MAX / 2 and (only_masks(x) or _is_a_branch(x))
        yield _Numbers(f"the tensor '{x.name}'", exponent, own.peak, rms, varies=True, may_be_dropped=may_be_dropped)
    for op in gated_activations(graph):
        if own_input := ranges.get(graph.input(op).name):
            yield _Numbers(f"the inside of '{graph.scope.op_name(op)}'", {}, inner_peak(op, own_input), 0, varies=True)
    for op, exponent in scaling.operands.items():
        if own_input := ranges.get(graph.input(op).name):
            what = f"the inside of '{graph.scope.op_name(op)}'"
            yield _Numbers(what, exponent, own_input.peak * inner_gain(op), own_input.rms, varies=True)
    for op, exponent, _, values, multiplies in scaling.parameters:
        own = Range()
        for chunk in values.chunks() if values else ():
            own.add(chunk)
        rms = own.rms / inner_gain(op) * multiplies
        yield _Numbers(f"a weight or constant of '{graph.scope.op_name(op)}'", exponent, own.peak, rms, varies=False)
