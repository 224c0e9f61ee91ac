"""Choose the powers of two that keep a model's tensors, weights and constants within float16."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX, SUBNORMAL_ERROR, inner_gain
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder
from graphopt.mnn.tables import Op, OpType, UnaryOpOperation
from graphopt.mnn.values import Array
from graphopt.passes.fuse.paths import mark_changed
from graphopt.quantization.float16.epsilon_sites import operation_of, poles_in
from graphopt.quantization.float16.exponents import Cost, Exponent
from graphopt.quantization.float16.gates import gated_activations
from graphopt.quantization.float16.masks import only_masks
from graphopt.quantization.float16.propagation import Scaling
from graphopt.quantization.float16.sums import subnormal_gain
from graphopt.runtime.ranges import Range, inner_peak
from graphopt.storage.stream import Progress

_MORE_ONCE_RESCALED = 4  # a tensor that is short of headroom gets this many times the least
# Costs are squared relative errors. Nothing is changed to gain less than 0.1%, nor an op added for less than 1%.
_PRICE_OF_A_CHANGE, _PRICE_OF_AN_OP = 1e-6, 1e-4
_HARMFUL_ERROR = 0.01  # less than this is lost among the other errors of float16
_OPS_BEFORE_A_POLE = 6


class Numbers(NamedTuple):
    """Something that float16 has to hold."""

    what: str
    exponent: Exponent
    peak: float
    rms: float  # 0 if it may underflow
    headroom: float = 1  # the least that it needs, which is more than 1 if it varies from one input to the next
    may_be_dropped: bool = False  # as a mask is by a Softmax, or one branch by a Select

    @property
    def varies(self) -> bool:
        return self.headroom > 1

    @property
    def must_fit(self) -> bool:
        return self.varies and not self.may_be_dropped

    def cost(self, exponents: Array) -> Array:
        with np.errstate(all="ignore"):
            excess = exponents + np.log2(self.peak / FLOAT16_MAX)
        least, wanted = np.log2([self.headroom, self.headroom * _MORE_ONCE_RESCALED])
        overflow = (excess + least).clip(0) + (excess + wanted).clip(0, 2) * _PRICE_OF_A_CHANGE / 8 * self.varies
        return np.asarray(overflow + np.square(self.underflow_error(exponents)))

    def underflow_error(self, exponents: Array) -> Array:
        return _bounded(SUBNORMAL_ERROR / self.rms / np.exp2(exponents) if self.rms else np.zeros_like(exponents))

    @property
    def is_at_risk(self) -> bool:
        """As it stands."""
        is_tight = self.peak * self.headroom > FLOAT16_MAX and not self.may_be_dropped
        return is_tight or 0 < self.rms < SUBNORMAL_ERROR / _HARMFUL_ERROR


class Rescaling:
    """Nothing is changed before `apply`. The tensors that are `pinned` keep their names and their values."""

    def __init__(self, graph: Graph, ranges: Mapping[str, Range], pinned: Collection[str], headroom: float) -> None:
        self._graph = graph
        self._scaling = scaling = Scaling(graph, lambda x: x.name in ranges and ranges[x.name].count > 0)
        for x, exponent in scaling.of.items():
            if x.name in pinned:
                scaling.unknowns.equate(exponent, {})
        self._numbers = list(_numbers(graph, scaling, ranges, headroom))
        self._near_poles = [
            Cost(exponent, partial(_cost_near_a_pole, ranges[x.name]))
            for x, exponent in scaling.of.items()
            if ranges[x.name].octaves
        ]

    @property
    def is_at_risk(self) -> bool:
        """Whether something is near enough to a limit of float16 to do harm."""
        sinks = any(cost.of(np.zeros(1))[0] > _HARMFUL_ERROR**2 for cost in self._near_poles)
        return sinks or any(each.is_at_risk for each in self._numbers)

    def choose(self, progress: Progress | None) -> None:
        costs = [Cost(each.exponent, each.cost) for each in self._numbers]
        costs += [Cost(extra, lambda powers: _PRICE_OF_AN_OP * (powers != 0)) for extra in self._scaling.extra_ops]
        self._scaling.unknowns.choose([*costs, *self._near_poles], _price_of_a_change, progress)

    def peaks(self) -> dict[str, float]:
        """Once rescaled. Whether a constant, a mask or a branch may overflow is for the simulation to show."""
        value = self._scaling.unknowns.value
        return {each.what: each.peak * 2 ** value(each.exponent) for each in self._numbers if each.must_fit}

    def apply(self) -> list[Op]:
        """Returns the ops that changed."""
        moved = [x for x, exponent in self._scaling.of.items() if self._scaling.unknowns.value(exponent)]
        for op in filter(None, (x.producer for x in moved)):
            op.name = self._graph.scope.op_name(op)  # which may be that of its tensor
        with Builder(self._graph):
            changed = self._scaling.apply()
            mark_changed(moved)
        return changed


def _price_of_a_change(powers: Array) -> Array:
    return np.asarray(_PRICE_OF_A_CHANGE * ((powers != 0) + abs(powers) / 1000))


def near_poles(graph: Graph) -> set[Tensor]:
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


def _numbers(graph: Graph, scaling: Scaling, ranges: Mapping[str, Range], headroom: float) -> Iterator[Numbers]:
    for x, exponent in scaling.of.items():
        own = ranges[x.name]
        # What a function such as a Softmax makes small is meant to be so, and no factor can reach it.
        rms = own.rms / subnormal_gain(graph, x.producer) if exponent and x.producer else 0
        may_be_dropped = own.peak > FLOAT16_MAX / 2 and (only_masks(x) or _is_a_branch(x))
        yield Numbers(f"the tensor '{x.name}'", exponent, own.peak, rms, headroom, may_be_dropped)
    for op in gated_activations(graph):
        if own_input := ranges.get(graph.input(op).name):
            yield Numbers(f"the inside of '{graph.scope.op_name(op)}'", {}, inner_peak(op, own_input), 0, headroom)
    for op, exponent in scaling.operands.items():
        if own_input := ranges.get(graph.input(op).name):
            what = f"the inside of '{graph.scope.op_name(op)}'"
            yield Numbers(what, exponent, own_input.peak * inner_gain(op), own_input.rms, headroom)
    for op, exponent, _, values, multiplies in scaling.parameters:
        own = Range()
        for chunk in values.chunks() if values else ():
            own.add(chunk)
        rms = own.rms / inner_gain(op) * multiplies
        yield Numbers(f"a weight or constant of '{graph.scope.op_name(op)}'", exponent, own.peak, rms)
