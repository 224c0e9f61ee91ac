"""LSTM, GRU and RNN."""

from graphopt.errors import Refusal
from graphopt.graph.build.arrange import (
    arange,
    concat,
    cut,
    fill,
    gather,
    item,
    length,
    permute,
    split,
    unsqueeze,
    vector,
)
from graphopt.graph.build.builder import constant, emit, emit_several, integers
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.releases import GRU_RESET_FIRST
from graphopt.mnn.tables import OpType
from graphopt.onnx_import.node import Lowered, Node, lowers

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_LIMITS = "Default activations; no `clip`, peepholes or `input_forget`; `sequence_lens` only if all are the full length"


@lowers(*_ACTIVATIONS, limits=_LIMITS)
def recurrent(node: Node) -> Lowered:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    batch_first = node.choice("layout", 0, 1)
    x, w, r = permute(node[0], [1, 0, 2]) if batch_first else node[0], node[1], node[2]
    directions, rows, hidden = r.fixed_dims("recurrent weights")
    _refuse_variants(node, x, directions, hidden)
    bias = node.optional(3) or fill(integers([directions, 2 * rows]), constant(0.0))
    states = []
    for position in (5, 6) if node.op == "LSTM" else (5,):
        state = node.optional(position)
        zeros = fill(vector(directions, length(x, 1), hidden), constant(0.0))
        states.append(zeros if state is None else permute(state, [1, 0, 2]) if batch_first else state)

    if direction == "reverse":
        x = _reversed(x)
    if node.op == "GRU":
        y, last = _gru(node, x, w, r, bias, states[0])
        finals = [last]
    else:
        inputs = [x, w, r, cut(bias, 1, 0, rows) + cut(bias, 1, rows, 2 * rows), *states]
        y, *finals = emit_several(OpType[node.op], inputs, t.LSTM(outputCount=hidden), 1 + len(states))
    if direction == "reverse":
        y = _reversed(y)
    return [permute(y, [2, 0, 1, 3]), *(permute(final, [1, 0, 2]) for final in finals)] if batch_first else [y, *finals]


def _refuse_variants(node: Node, x: Tensor, directions: int, hidden: int) -> None:
    node.choice("activations", _ACTIVATIONS[node.op] * directions)
    node.choice("hidden_size", hidden)
    node.choice("input_forget", 0)
    if (peepholes := node.optional(7)) and not (peepholes.is_constant and not peepholes.array.any()):
        raise Refusal("it has peepholes")
    if (lengths := node.optional(4)) and set(lengths.elements or ()) != {x.dims[0]}:
        raise Refusal("its sequences may differ in length")
    if not any(x.is_data for x in node.operands):  # MNN then runs the layer while it works out shapes, and crashes
        raise Refusal("none of its inputs depends on the model's data")


def _reversed(x: Tensor) -> Tensor:
    size = length(x, 0)
    return gather(x, size - 1 - arange(0, size), 0)


def _gru(node: Node, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    directions, _, hidden = r.fixed_dims()
    resets_last, inputs = bool(node.attribute("linear_before_reset", 0)), [x]
    for direction in range(directions):
        # MNN multiplies the input and the state, side by side, by one matrix for the gates and one for the candidate.
        weights = split(concat([item(w, direction), item(r, direction)], 1), 0, [2 * hidden, hidden])
        biases = split(cut(bias, 0, direction, direction + 1), 1, [2 * hidden, hidden, 3 * hidden])
        if node.context.floor < GRU_RESET_FIRST.first and not resets_last:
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
