"""The recurrent layers that MNN's own ops cannot compute, as a loop over the steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, Surroundings, Value
from graphopt.frontends.onnx.ops.activations import activation_named
from graphopt.frontends.onnx.ops.control import repeat
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import between
from graphopt.graph.ops.arrange import concat, flipped, gather, item, length, split, unsqueeze
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import select
from graphopt.graph.ops.dense import linear

Function = Callable[[Tensor], Tensor]


class _Cell(NamedTuple):
    """One direction of a layer. Each method takes a step's input, already through its weights, and the states."""

    node: Node
    weights: Tensor  # of the state
    bias: Tensor
    functions: Sequence[Function]
    peepholes: Tensor | None

    def clipped(self, x: Tensor) -> Tensor:
        limit = self.node.attribute("clip")
        return x if limit is None else between(x, constant(-limit), constant(limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.functions[0](self.clipped(x + (linear(h, self.weights) + self.bias)))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        (f, g), size = self.functions, self.weights.fixed_dims()[1]
        xs, weights, biases = (
            split(y, axis, [2 * size, size]) for y, axis in ((x, 1), (self.weights, 0), (self.bias, 0))
        )
        update, reset = split(f(self.clipped(xs[0] + (linear(h, weights[0]) + biases[0]))), 1, [size] * 2)
        if self.node.attribute("linear_before_reset", 0):
            recalled = reset * (linear(h, weights[1]) + biases[1])
        else:
            recalled = linear(reset * h, weights[1]) + biases[1]
        return [(1 - update) * g(self.clipped(xs[1] + recalled)) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        (f, g, last), size = self.functions, self.weights.fixed_dims()[1]
        sums = split(x + (linear(h, self.weights) + self.bias), 1, [size] * 4)  # input, output, forget and cell

        def gate(number: int, cell: Tensor) -> Tensor:
            seen = self.peepholes and cell * split(self.peepholes, 0, [size] * 3)[number]
            return f(self.clipped(sums[number] + (seen or 0)))

        admitted = gate(0, c)
        kept = 1 - admitted if self.node.attribute("input_forget", 0) else gate(2, c)
        c = kept * c + admitted * g(self.clipped(sums[3]))
        return [gate(1, c) * last(c), c]


def _functions(node: Node, names: Sequence[str]) -> list[Function]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    given = [iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def function(name: str) -> Function:
        apply, defaults = activation_named(name)
        numbers = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        return lambda x: apply(x, *numbers)

    return list(map(function, names))


def step_by_step(node: Node, x: Tensor, bias: Tensor, states: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    """The node's outputs, with time as the first axis."""
    (directions, rows, _), functions, peepholes = node[2].fixed_dims(), _functions(node, names), node.optional(7)
    each = {"LSTM": 3, "GRU": 2, "RNN": 1}[node.op]
    if len(functions) < each * directions:
        raise Refusal("it names too few activations")
    node.ignore("input_forget", "linear_before_reset", "clip")  # the cell reads them
    sides = []
    for side in range(directions):
        input_bias, state_bias = split(item(bias, side), 0, [rows] * 2)
        own = functions[side * each : (side + 1) * each]
        cell = _Cell(node, item(node[2], side), state_bias, own, peepholes and item(peepholes, side))
        backwards = side == 1 or node.attribute("direction") == "reverse"
        inputs = linear(x, item(node[1], side)) + input_bias
        sides.append(_run(cell, inputs, [item(state, side) for state in states], backwards))
    ys, *finals = zip(*sides, strict=True)
    return [concat([unsqueeze(y, [1]) for y in ys], 1), *(concat([unsqueeze(h, [0]) for h in hs], 0) for hs in finals)]


def _run(cell: _Cell, inputs: Tensor, states: Sequence[Tensor], backwards: bool) -> list[Tensor]:
    count, lengths = length(inputs, 0), cell.node.optional(4)

    def body(inner: Surroundings, number: Tensor, going: Tensor, carried: list[Value]) -> list[Value]:
        time, old = count - 1 - number if backwards else number, [value.tensor for value in carried]
        new = getattr(cell, cell.node.op.lower())(gather(inputs, time, 0), *old)
        output = new[0]
        if lengths:  # past its end, a sequence keeps its states and gives zeros
            is_live = unsqueeze(time < lengths, [1])
            output, new = select(is_live, output, 0), [select(is_live, a, b) for a, b in zip(new, old, strict=True)]
        return [Value(going), *(Value(a.assume(dims=b.shape)) for a, b in zip(new, old, strict=True)), Value(output)]

    *finals, y = (value.tensor for value in repeat(cell.node, count, None, [Value(x) for x in states], body))
    return [flipped(y, 0) if backwards else y, *finals]
