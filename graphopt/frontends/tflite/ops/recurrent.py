"""Recurrent layers, as a loop over the steps. MNN's own LSTM cannot clip its cell, which Keras's layers ask for."""

from collections.abc import Callable

from graphopt.errors import Refusal
from graphopt.frontends.common.control import open_assembly
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.model import name_of
from graphopt.frontends.tflite.node import Node, activated, lowers
from graphopt.frontends.tflite.quantized import grid_of, is_quantized
from graphopt.frontends.tflite.tables import ActivationFunctionType as Activation
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import (
    between,
)
from graphopt.graph.ops.arrange import (
    concat,
    gather,
    length,
    move_axis,
    split,
    squeeze,
    unsqueeze,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import (
    floats_only,
    unary,
)
from graphopt.graph.ops.dense import dense, linear
from graphopt.graph.ops.normalization import normalized
from graphopt.inference import Fact

_LIMITS = "Its state becomes inputs and outputs. Needs MNN's Module API for more than one step"
_NORM_EPSILON = 1e-8

# The positions of an LSTM's inputs. The gates come in this order, and the cell's own has no peephole.
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORMS = 1, 5, 12, 20
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION, _PROJECTION_BIAS, _STATES = 16, 17, (18, 19)

Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]
"""From a step's input, already through its weights, and the states: the new states. The first is the output."""


def _activated(x: Tensor, activation: Activation) -> Tensor:
    return unary("TANH", x) if activation == Activation.TANH else activated(x, activation)


def _within(x: Tensor, limit: float) -> Tensor:
    return between(x, constant(-limit), constant(limit)) if limit > 0 else x


def _storable(x: Tensor, info: t.TensorDef) -> Tensor:
    """Within the range of a state that is quantized."""
    return between(x, *(constant(round(end, 6)) for end in grid_of(info).ends)) if is_quantized(info) else x


def _affine(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if weights.is_constant and (bias is None or (bias.is_constant and bias.dims == weights.dims[:1])):
        return dense(x, weights, bias)
    return linear(x, weights) + (bias or 0)


def _run(node: Node, cell: Cell, inputs: Tensor, sizes: dict[int, int], is_time_major: bool) -> Tensor:
    """`sizes` has the position of each state among the node's inputs, and its length."""
    time, state = 0 if is_time_major else 1, node.conversion.state
    count, batch = length(inputs, time), inputs.dims[1 - time]
    start = []
    for position, size in sizes.items():
        info = node.info(position)
        if not info.is_variable:
            raise Refusal("its state is not a variable")
        start.append(state.read(info, name_of(info), Fact((batch, size), "float32")))

    def step(number: Tensor, going: Tensor, old: list[Tensor]) -> list[Tensor]:
        open_assembly().node = "step"  # the layer's own name, on each op, would outweigh a small layer
        new = cell(gather(inputs, number, time), old)
        return [going, *(a.assume(dims=b.shape) for a, b in zip(new, old, strict=True)), new[0]]

    if count.number == 1:
        finals = cell(squeeze(inputs, [time]), start)
        y = unsqueeze(finals[0], [time])
    else:
        *finals, y = node.conversion.subgraphs.repeat("steps", count, None, start, step)
        y = move_axis(y, 0, time)
    for position, final in zip(sizes, finals, strict=True):
        state.write(node.info(position), final)
    return y


def _sequence(node: Node) -> Tensor:
    floats_only(node[0])
    if node[0].rank != 3:
        raise Refusal("its input does not have three dimensions")
    return node[0]


@lowers("UNIDIRECTIONAL_SEQUENCE_RNN", limits=_LIMITS)
def rnn(node: Node) -> Tensor:
    options = node.options(t.SequenceRNNOptions)

    def cell(step: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [_activated(step + linear(states[0], node[2]), options.fused_activation_function)]

    inputs = _affine(_sequence(node), node[1], node[3])
    return _run(node, cell, inputs, {4: node[2].fixed_dims("weights")[0]}, options.time_major)


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", limits=f"{_LIMITS}. In int8, no projection and no layer normalization")
def lstm(node: Node) -> Tensor:
    x, options = _sequence(node), node.options(t.UnidirectionalSequenceLSTMOptions)
    if options.diagonal_recurrent_tensors:
        raise Refusal("it has diagonal_recurrent_tensors")
    gates = range(_INPUT if node.has(_WEIGHTS + _INPUT) else _FORGET, 4)  # or else it admits as much as it forgets
    is_normalized = node.has(_NORMS + _FORGET)

    # The integer kernel clips the sums inside such a layer, to ranges of their own.
    if is_quantized(node.info(0)) and (is_normalized or node.has(_PROJECTION)):
        raise Refusal("it computes in integers, with a layer normalization or a projection")
    cells, outputs = node[_RECURRENT_WEIGHTS + _OUTPUT].fixed_dims("recurrent weights")

    def of_all_gates(first: int) -> Tensor:
        whole = concat([node[first + gate] for gate in gates], 0)
        node.conversion.quantized.note_stacked([node.info(first + gate) for gate in gates], whole)
        return whole

    recurrent_weights = of_all_gates(_RECURRENT_WEIGHTS)

    def cell(step: Tensor, states: list[Tensor]) -> list[Tensor]:
        h, c = states
        sums = split(step + linear(h, recurrent_weights), 1, [cells] * len(gates))

        def total(gate: int, c: Tensor) -> Tensor:
            y = sums[gates.index(gate)]
            if gate in _PEEPHOLES and node.has(_PEEPHOLES[gate]):
                y = y + c * node[_PEEPHOLES[gate]]
            return normalized(y, node[_NORMS + gate], node[_BIASES + gate], _NORM_EPSILON) if is_normalized else y

        kept = unary("SIGMOID", total(_FORGET, c))
        admitted = unary("SIGMOID", total(_INPUT, c)) if _INPUT in gates else 1 - kept
        c = kept * c + admitted * _activated(total(_CELL, c), options.fused_activation_function)
        c = _storable(_within(c, options.cell_clip), node.info(_STATES[1]))
        y = unary("SIGMOID", total(_OUTPUT, c)) * _activated(c, options.fused_activation_function)
        if node.has(_PROJECTION):
            y = _within(_affine(y, node[_PROJECTION], node.optional(_PROJECTION_BIAS)), options.proj_clip)
        return [_storable(y, node.info(_STATES[0])), c]

    inputs = _affine(x, of_all_gates(_WEIGHTS), None if is_normalized else of_all_gates(_BIASES))
    return _run(node, cell, inputs, dict(zip(_STATES, (outputs, cells), strict=True)), options.time_major)
