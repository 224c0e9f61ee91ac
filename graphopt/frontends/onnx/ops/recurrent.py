"""LSTM, GRU and RNN."""

from graphopt.compat.releases import GRU_RESET_FIRST
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.frontends.onnx.ops.cells import step_by_step
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    concat,
    cut,
    fill,
    flipped,
    gather,
    item,
    length,
    permute,
    split,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant, emit, emit_several, integers
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_LIMITS = "Other activations, `clip`, peepholes, `input_forget` and `sequence_lens` need MNN's Module API"


@lowers(*_ACTIVATIONS, limits=_LIMITS)
def recurrent(node: Node) -> Lowered:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    batch_first = node.choice("layout", 0, 1)
    x, w, r = permute(node[0], [1, 0, 2]) if batch_first else node[0], node[1], node[2]
    directions, rows, hidden = r.fixed_dims("recurrent weights")
    node.choice("hidden_size", hidden)
    bias = node.optional(3) or fill(integers([directions, 2 * rows]), constant(0.0))
    states = []
    for position in (5, 6) if node.op == "LSTM" else (5,):
        state = node.optional(position)
        zeros = fill(vector(directions, length(x, 1), hidden), constant(0.0))
        states.append(zeros if state is None else permute(state, [1, 0, 2]) if batch_first else state)

    names = node.attribute("activations") or _ACTIVATIONS[node.op] * directions
    if [name.capitalize() for name in names] != _ACTIVATIONS[node.op] * directions or not _suits_mnn(node, x):
        y, *finals = step_by_step(node, x, bias, states, names)
    else:
        x = flipped(x, 0) if direction == "reverse" else x
        if node.op == "GRU":
            y, *finals = _gru(node, x, w, r, bias, states[0])
        else:
            inputs = [x, w, r, cut(bias, 1, 0, rows) + cut(bias, 1, rows, 2 * rows), *states]
            y, *finals = emit_several(OpType[node.op], inputs, t.LSTM(outputCount=hidden), 1 + len(states))
        y = flipped(y, 0) if direction == "reverse" else y
    return [permute(y, [2, 0, 1, 3]), *(permute(final, [1, 0, 2]) for final in finals)] if batch_first else [y, *finals]


def _suits_mnn(node: Node, x: Tensor) -> bool:
    node.ignore("activation_alpha", "activation_beta")  # which the usual activations do not take
    lengths, peepholes = node.optional(4), node.optional(7)
    return (
        not node.attribute("input_forget", 0)
        and node.attribute("clip") is None
        and (peepholes is None or (peepholes.is_constant and not peepholes.array.any()))
        and (lengths is None or set(lengths.elements or ()) == {x.dims[0]})
        # Otherwise MNN runs the layer while it works out shapes, and crashes.
        and any(operand.is_data for operand in node.operands)
    )


def _gru(node: Node, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    directions, _, hidden = r.fixed_dims()
    resets_last, inputs = bool(node.attribute("linear_before_reset", 0)), [x]
    for direction in range(directions):
        # MNN multiplies the input and the state, side by side, by one matrix for the gates and one for the candidate.
        weights = split(concat([item(w, direction), item(r, direction)], 1), 0, [2 * hidden, hidden])
        biases = split(cut(bias, 0, direction, direction + 1), 1, [2 * hidden, hidden, 3 * hidden])
        if node.context.min_runtime < GRU_RESET_FIRST.first and not resets_last:
            # Old releases look for the last third of this bias at 8 times its length, so put it there too.
            biases[2] = concat([biases[2]] * 3, 1)
        inputs += [permute(weights[0], [1, 0]), biases[0], permute(weights[1], [1, 0]), biases[1], biases[2]]
    main = t.RNNParam(
        numUnits=hidden,
        isBidirectionalRNN=directions == 2,
        linearBeforeReset=resets_last,
        keepAllOutputs=True,
    )
    y = emit(OpType.RNNSequenceGRU, [*inputs, state], main)
    # The op's own last state is wrong for the backward direction.
    ends = [length(y, 0) - 1, constant(0)][:directions]
    return y, concat([unsqueeze(item(gather(y, end, 0), direction), [0]) for direction, end in enumerate(ends)], 0)
