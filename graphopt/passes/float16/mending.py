"""Measure a model, choose the powers of two that keep it within float16, and say what is left outside."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphopt.analysis.options import EXACT_ERROR
from graphopt.analysis.ranges import Range, computed_tensors, ranges_of
from graphopt.errors import UnsupportedError
from graphopt.graph.build.builder import Builder
from graphopt.graph.op_graph import Graph
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.mnn.tables import UnaryOp, UnaryOpOperation
from graphopt.mnn.values import Array
from graphopt.passes.float16.exponents import Cost, Exponent
from graphopt.passes.float16.masks import soften_masks
from graphopt.passes.float16.scaling import Scaling
from graphopt.passes.fuse.paths import mark_changed
from graphopt.passes.optimize import op_counts
from graphopt.passes.quantize.trials import Reference
from graphopt.passes.reports import OptimizeReport
from graphopt.quant.float16 import FLOAT16_MAX, SUBNORMAL_ERROR, inner_gain
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.storage.stream import Progress

# A tensor is moved if it has less headroom than the first, and is then given the second.
_LEAST_HEADROOM, _WANTED_HEADROOM = 4, 16
# Costs are squared relative errors. Nothing is changed to gain less than 0.1%, nor an op added for less than 1%.
_PRICE_OF_A_CHANGE, _PRICE_OF_AN_OP = 1e-6, 1e-4
_SAMPLES_CHECKED = 8


class _Numbers(NamedTuple):
    """Something that float16 has to hold."""

    what: str
    exponent: Exponent
    peak: float
    rms: float  # 0 if it may sink
    varies: bool  # from one input to the next

    def cost(self, exponents: Array) -> Array:
        with np.errstate(all="ignore"):
            excess = exponents + np.log2(self.peak / FLOAT16_MAX)
        least, wanted = np.log2([_LEAST_HEADROOM, _WANTED_HEADROOM] if self.varies else [1, 1])
        overflow = (excess + least).clip(0) + (excess + wanted).clip(0, 2) * _PRICE_OF_A_CHANGE / 8 * self.varies
        return np.asarray(overflow + np.square(self.sinking(exponents)))

    def sinking(self, exponents: Array | float) -> Array:
        """The relative error, taken on beyond 1 so that there is always a way down."""
        error = SUBNORMAL_ERROR / self.rms / np.exp2(exponents) if self.rms else np.zeros_like(exponents)
        return np.asarray(np.minimum(error, 0.1 * np.log2(2 + error)))


def make_safe(
    program: Program, calibration: Samples, report: OptimizeReport, progress: Progress | None
) -> OptimizeReport:
    """`report` is that of the passes, which come first."""
    samples = SampleSet(calibration, interface_of(program.document.net).inputs)
    few = list(samples[:: -(-len(samples) // _SAMPLES_CHECKED)])
    with snapshot(program.document) as model:
        reference = Reference.of(model, few)

    def error_of(version: Program) -> float:
        with snapshot(version.document) as model, Runtime() as runtime:
            runtime.load(model)
            return reference.error(runtime)

    notes, masks = list(samples.notes), 0
    if _soften(trial := program.copy()):
        if (error := error_of(trial)) <= EXACT_ERROR:
            masks = _soften(program)
            notes.append(f"{masks} mask(s) beyond float16 now reach only 10,000")
        else:
            notes.append(f"its masks were left: smaller ones move the outputs by {error:.3g} in float32")
    with snapshot(program.document) as model:
        ranges = ranges_of(model, computed_tensors(program.graphs[0]), samples, progress)
    with program.rewriting() as (graph, *subgraphs), Builder(graph):
        scaling = Scaling(graph, lambda x: x.name in ranges and ranges[x.name].count > 0)
        numbers = list(_numbers(graph, scaling, ranges))
        costs = [Cost(each.exponent, each.cost) for each in numbers]
        costs += [Cost(extra, lambda exponents: _PRICE_OF_AN_OP * (exponents != 0)) for extra in scaling.extra_ops]
        scaling.unknowns.choose(costs, lambda powers: _PRICE_OF_A_CHANGE * ((powers != 0) + abs(powers) / 1000))
        changed = scaling.apply()
        mark_changed([x for x, exponent in scaling.of.items() if scaling.unknowns.value(exponent)])
    if changed and not (error := error_of(program)) <= EXACT_ERROR:
        raise UnsupportedError(f"{program.name}: --fp16-safe would move its outputs by {error:.3g} in float32")
    if changed:
        notes.append(f"powers of two were moved into or out of {len(changed):,} op(s), first '{changed[0].name}'")
    left = list(_left_outside(numbers, scaling))
    notes += left[:5] + [f"and {len(left) - 5:,} more cannot be mended"] * (len(left) > 5)
    notes += ["the values inside its subgraphs cannot be measured, and were left as they are"] * bool(subgraphs)
    notes += ["on these samples it is within float16 as it is"] * (not (masks or changed or left))
    counts, changes = op_counts(program.document.net), {"fp16-safe": masks + len(changed)} if masks or changed else {}
    report = replace(report, ops_after=counts.total(), op_counts_after=dict(counts.most_common()))
    return replace(report, changes=report.changes | changes, notes=[*report.notes, *notes])


def _soften(program: Program) -> int:
    with program.rewriting() as graphs:
        return sum(soften_masks(graph) for graph in graphs if graph.scope.is_rewritable())


def _numbers(graph: Graph, scaling: Scaling, ranges: Mapping[str, Range]) -> Iterator[_Numbers]:
    for x, exponent in scaling.of.items():
        own = ranges[x.name]
        # What a function such as a Softmax makes small is meant to be so, and no factor can reach it.
        yield _Numbers(f"the tensor '{x.name}'", exponent, own.peak, own.rms if exponent else 0, varies=True)
    swishes = [op for op in graph if isinstance(op.main, UnaryOp) and op.main.opType == UnaryOpOperation.HARDSWISH]
    for op in (op for op in swishes if graph.input(op).name in ranges):  # it multiplies by up to 6 before it divides
        yield _Numbers(f"the inside of '{graph.scope.op_name(op)}'", {}, 6 * ranges[graph.input(op).name].peak, 0, True)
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


def _left_outside(numbers: list[_Numbers], scaling: Scaling) -> Iterator[str]:
    why = "no power of two can be moved there without changing an input, an output or an op that is not linear"
    for each in numbers:
        exponent = scaling.unknowns.value(each.exponent)
        if (peak := each.peak * 2**exponent) > FLOAT16_MAX / (2 if each.varies else 1):
            verdict = "overflows float16" if peak > FLOAT16_MAX else "leaves float16 little headroom"
            yield f"{each.what} reaches {peak:.3g}, which {verdict}, and cannot be mended: {why}"
        elif each.sinking(exponent) > 0.01:
            yield f"{each.what} is too small for float16 to hold well, and cannot be mended: {why}"
