"""Bring a tensor's channels to similar sizes, so that one scale suits them all (after Nagel et al., 2019).

A channel that one layer writes at twice the size, and that the next reads at half, leaves the model as it was, if
only ops such as ReLU, pools and sums lie between. The channels that must change together are a *lane*.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array
from graphopt.mnn.weights import DEPTHWISE, Weights
from graphopt.passes.fuse.paths import MOVERS, axis_through, mark_changed, weights_of
from graphopt.quantization.int8.regions import arithmetic
from graphopt.quantization.weights.reencode import put_float32
from graphopt.storage.payload import Payload

_SCALING_WITH_THEIR_INPUT = {OpType.ReLU, OpType.PReLU, OpType.Pooling, OpType.Interp}
_FIXED = 0  # the lane of all the channels that must stay as they are
# A channel that was nearly silent on the samples need not be so on others.
_WEAKEST = 1 / 64
# What a tensor gains, the next layer's weights lose, unless each channel has a row of them to itself.
_SHARE_OF_THE_GAIN = 0.5


class Lanes:
    def __init__(self, graph: Graph, layers: Collection[Op]) -> None:
        """`layers` are the convolutions whose weights may change."""
        from networkx.utils import UnionFind  # which is slow to import

        self._graph, self._layers = graph, layers
        self._joined, self._count = UnionFind([_FIXED]), 1
        self._channels: dict[Tensor, Array] = {}  # a number for each
        self.axes: dict[Tensor, int] = {}
        self._ends: list[Op] = []  # the ops whose parameters take the factors
        for op in graph.ops_in_order():
            passed = self._follow(op) if op.inputs and graph.is_editable(op) else []
            for x in graph.inputs(op) if op.type not in READ_ONLY_SHAPES else ():
                if x not in passed:
                    self._fix(x)
        for x in graph.results:
            self._fix(x)
        lanes = np.array([self._joined[number] for number in range(self._count)])
        lanes[lanes == lanes[_FIXED]] = _FIXED
        self._channels = {x: lanes[numbers] for x, numbers in self._channels.items()}

    def _fix(self, x: Tensor) -> None:
        if x in self._channels:
            self._joined.union(_FIXED, *self._channels[x].tolist())

    def _start(self, y: Tensor, axis: int, count: int) -> None:
        self.axes[y], self._channels[y] = axis, np.arange(self._count, self._count + count)
        self._count += count

    def _follow(self, op: Op) -> list[Tensor]:
        """Give the op's output its channels. Returns the inputs that may change."""
        inputs, y = self._graph.inputs(op), self._graph.output(op)
        x, axis = inputs[0], self.axes.get(inputs[0])
        on_channels = axis is not None and axis == x.fact.channel_axis
        weights = weights_of(self._graph, op) if op in self._layers else None
        if (weights and not weights.is_grouped(x.fact.channels)) or _is_affine(op):
            self._ends.append(op)
            is_norm = op.type == OpType.LayerNorm
            own_axis = (y.fact.rank or 0) - 1 if is_norm else y.fact.channel_axis
            if own_axis is not None and y.shape and isinstance(count := y.dims[own_axis], int):
                self._start(y, own_axis, count)
                if weights and weights.common.relu6:
                    self._fix(y)
            return [x] if on_channels and not is_norm else []
        if op.type == OpType.Concat or arithmetic(op) in (Binary.ADD, Binary.SUB):
            return self._follow_all(op, inputs, y)
        if arithmetic(op) == Binary.MUL:  # by a gate
            x = next((each for each in inputs if each in self.axes and each.fact.has_type_of(y.fact)), x)
            axis = self.axes.get(x) if inputs[0] is not inputs[1] and x.fact.has_type_of(y.fact) else None
        elif op.type in MOVERS:
            axis = axis_through([x, y], axis)
        elif not (op.type in _SCALING_WITH_THEIR_INPUT and on_channels and x.fact.channels == y.fact.channels):
            axis = None
        if axis is None or len(op.outputs) > 1:
            return []
        self.axes[y], self._channels[y] = axis, self._channels[x]
        return [x]

    def _follow_all(self, op: Op, inputs: list[Tensor], y: Tensor) -> list[Tensor]:
        axes = {self.axes.get(x) if x.fact.rank == y.fact.rank and x.layout == y.layout else None for x in inputs}
        if len(axes) > 1 or (axis := axes.pop()) is None or not y.shape:
            return []
        parts = [self._channels[x] for x in inputs]
        if isinstance(op.main, t.Axis) and op.main.axis % y.rank == axis:
            self._channels[y] = np.concatenate(parts)
        elif len({part.size for part in parts}) == 1:
            self._channels[y] = parts[0]
            for together in np.transpose(parts).tolist():
                self._joined.union(*together)
        else:
            return []
        self.axes[y] = axis
        return inputs

    def factors(self, groups: Sequence[Mapping[Tensor, Array]]) -> Array:
        """For each lane. Each group shares a scale, and gives how far each channel of its tensors reaches."""
        fill = np.zeros(self._count)  # the most that a lane's channels take of their tensors' ranges
        for group in groups:
            peak = max((float(reach.max()) for reach in group.values()), default=0) or 1
            for x, reach in group.items():
                if x in self._channels:
                    np.maximum.at(fill, self._channels[x], np.maximum(reach.max(0) / peak, _WEAKEST))
        power = np.ones(self._count)
        for op in self._ends:
            if Weights.of(op) and op.type not in DEPTHWISE and (x := self._graph.input(op)) in self._channels:
                power[self._channels[x]] = _SHARE_OF_THE_GAIN
        fill[(fill == 0) | (np.arange(self._count) == _FIXED)] = 1
        return np.asarray(fill**-power)

    def of(self, x: Tensor, factors: Array) -> Array:
        """Those of one tensor's channels."""
        return factors[self._channels[x]] if x in self._channels else np.ones(1)

    def apply(self, factors: Array) -> None:
        graph = self._graph
        for op in self._ends:
            before, after = self.of(graph.input(op), factors), self.of(graph.output(op), factors)
            if (before != 1).any() or (after != 1).any():
                op.name = op.name or graph.output(op).name  # which it went by
                _rescale(graph, op, before, after)
        mark_changed([x for x in self._channels if (self.of(x, factors) != 1).any()])


def _is_affine(op: Op) -> bool:
    if isinstance(op.main, t.LayerNorm):
        return bool(op.main.gamma and op.main.beta and len(op.main.axis or ()) == op.main.group == 1)
    return op.type == OpType.Scale and isinstance(op.main, t.Scale) and op.main.scaleData is not None


def _rescale(graph: Graph, op: Op, before: Array, after: Array) -> None:
    """For an input whose channels are `before` times as large, and an output that is to be `after` times."""

    def times(values: Payload | None, factors: Array) -> Payload | None:
        return values and Payload.of(values.array("float32") * factors, "float32")

    if isinstance(main := op.main, t.LayerNorm):
        main.gamma, main.beta = times(main.gamma, after), times(main.beta, after)
    elif isinstance(main, t.Scale):
        main.scaleData, main.biasData = times(main.scaleData, after / before), times(main.biasData, after)
    elif weights := Weights.of(op):
        factors = (after / before)[:, None] if op.type in DEPTHWISE else after[:, None] / before
        factors = factors.T if op.type == OpType.Deconvolution else factors
        old = weights.values()
        values = old.read(0, old.size).reshape(*weights.shape[:2], -1) * factors[..., None].astype(np.float32)
        put_float32(weights, values, graph.program.spill)
        weights.bias *= after
