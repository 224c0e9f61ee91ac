"""If, Loop and Scan."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto, TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.integers import TOO_WIDE, after_iterations, overflows
from graphopt.frontends.onnx.loop_variables import only_appends, sort_variables
from graphopt.frontends.onnx.node import Build, Lowered, Node, Surroundings, Value, lowers
from graphopt.frontends.onnx.ops.sequences import sequence_of_rows
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import as_scalar, cut, flipped, gather, length, move_axis
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, select
from graphopt.graph.ops.indexing import within_int32
from graphopt.inference.base import INT_MAX

_NEEDS_MODULES = "Needs MNN's Module API"

Body = Callable[[Surroundings, Tensor, Tensor, list[Value]], Sequence[Value]]
"""From the iteration, the condition and the carried values: the next condition, those values, and any to stack."""


@lowers("If", limits=f"{_NEEDS_MODULES}, unless the condition is constant")
def conditional(node: Node) -> Lowered:
    first, second = graphs = [node.attribute(f"{side}_branch") for side in ("then", "else")]
    if not all(isinstance(g, GraphProto) and len(g.output) == len(node.proto.output) for g in graphs):
        raise Refusal("each of its branches needs as many outputs as it has")
    return _choose(node, node[0], lambda inner, _: inner.branch(first), lambda inner, _: inner.branch(second))


def _choose(node: Node, condition: Tensor, then: Build, otherwise: Build) -> Sequence[Value]:
    if condition.number is not None:
        return (then if condition.number else otherwise)(node.context, [])
    sides: list[Sequence[Value]] = []

    def lowered(build: Build) -> list[Tensor]:
        sides.append(build(node.context.inside(), []))
        if any(value.items for value in sides[-1]):
            raise Refusal("its branches give a sequence")
        if any(map(overflows, sides[-1])):
            raise Refusal(TOO_WIDE)
        return [value.tensor for value in sides[-1]]

    outputs = node.context.subgraphs.choose(node.name, condition, lambda: lowered(then), lambda: lowered(otherwise))
    return [
        Value(x, a.onnx_type, is_clamped=a.is_clamped or b.is_clamped, may_be_empty=a.may_be_empty or b.may_be_empty)
        for x, a, b in zip(outputs, *sides, strict=True)
    ]


def repeat(node: Node, count: Tensor, going: Tensor | None, start: Sequence[Value], body: Body) -> list[Value]:
    """`Subgraphs.repeat`, with what ONNX knows of each tensor."""
    values: list[Value] = []

    def build(number: Tensor, condition: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        carried = [Value(x, value.onnx_type) for x, value in zip(tensors, start, strict=True)]
        goes_on, *values[:] = body(node.context.inside(), number, condition, carried)
        if any(map(overflows, values)):
            raise Refusal(TOO_WIDE)
        return [value.tensor for value in (goes_on, *values)]

    tensors = node.context.subgraphs.repeat(node.name, count, going, [value.tensor for value in start], build)
    pairs = zip(tensors, values, strict=True)
    return [Value(x, value.onnx_type, after_iterations(value), may_be_empty=value.may_be_empty) for x, value in pairs]


@lowers(
    "Loop",
    limits=f"{_NEEDS_MODULES}. Loop variables keep their rank. One may start empty only if the body just appends to it",
)
def loop(node: Node) -> Lowered:
    start = [node.value(at) for at in range(2, len(node.values))]
    graph, carried, grown = sort_variables(node.attribute("body"), start)
    if len(graph.output) <= len(start):
        raise Refusal(
            f"its body has {len(graph.output) - 1} results, but needs {len(start)}: one for each loop variable"
        )
    # MNN cannot carry an empty tensor. So a list that starts empty gets a spare first row, and loses it afterwards.
    lists = [at for at in carried if _has_no_rows(start[at].tensor) and only_appends(graph, at)]
    for at in lists:
        row = np.zeros([1, *start[at].tensor.fixed_dims()[1:]], "float32" if start[at].tensor.is_float else "int32")
        start[at] = Value(constant(row), start[at].onnx_type)
    order = [*carried, *grown, *range(len(start), len(graph.output) - 1)]  # of the outputs that MNN's loop gives

    def body(inner: Surroundings, number: Tensor, going: Tensor, values: list[Value]) -> list[Value]:
        variables = dict(enumerate(start)) | dict(zip(carried, values, strict=True))
        counters = Value(number, TensorProto.INT64), Value(going, TensorProto.BOOL)
        goes_on, *results = inner.branch(graph, [*counters, *variables.values()])
        if any(results[at].items for at in order):
            raise Refusal("its body gives a sequence in place of a tensor")
        return [goes_on, *(results[at] for at in order)]

    results = _run(node, [start[at] for at in carried], body, stacks=len(order) > len(carried)) if order else []
    outputs = dict(enumerate(start)) | dict(zip(order, results, strict=True))
    for at in lists:
        outputs[at] = outputs[at]._replace(tensor=cut(outputs[at].tensor, 0, 1, INT_MAX), may_be_empty=True)
    for at in grown:
        outputs[at] = sequence_of_rows(outputs[at], all(isinstance(size, int) for size in outputs[at].tensor.dims[1:]))
    return list(outputs.values())


def _has_no_rows(x: Tensor) -> bool:
    return x.is_constant and x.dims[:1] == (0,)


def _run(node: Node, start: list[Value], body: Body, stacks: bool) -> Sequence[Value]:
    limit, condition = node.optional(0), node.optional(1)
    count = constant(INT_MAX) if limit is None else within_int32(as_scalar(limit))
    going = condition and as_scalar(condition)
    runs = (count > 0) * (going or 1)
    if runs.number or not stacks:
        return repeat(node, count, going, start, body)
    # MNN crashes on stacking nothing. So run at least one iteration, and discard it if there should be none.
    results = repeat(node, maximum(count, 1), going and constant(1), start, body)
    finals = _choose(node, runs, lambda *_: results[: len(start)], lambda *_: start) if start else []
    rows = [cut(value.tensor, 0, 0, select(runs, length(value.tensor, 0), 0)) for value in results[len(start) :]]
    return [
        *finals,
        *(value._replace(tensor=x, may_be_empty=True) for value, x in zip(results[len(start) :], rows, strict=True)),
    ]


@lowers("Scan", limits=f"{_NEEDS_MODULES}. From opset 9")
def scan(node: Node) -> Lowered:
    if node.opset < 9:
        raise Refusal("Scan is supported from opset 9; export the model with a later opset")
    graph, values = node.attribute("body"), [node.value(at) for at in range(len(node.values))]
    states = len(values) - node.attribute("num_scan_inputs")

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        axes, backwards = (node.attribute(f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions"))
        return list(zip(axes, backwards, strict=True))

    sequences = list(zip(values[states:], settings("input", len(values) - states), strict=True))
    count = length(sequences[0][0].tensor, sequences[0][1][0])

    def body(inner: Surroundings, number: Tensor, going: Tensor, carried: list[Value]) -> list[Value]:
        rows = [
            value._replace(tensor=gather(value.tensor, count - 1 - number if backwards else number, axis))
            for value, (axis, backwards) in sequences
        ]
        results = inner.branch(graph, [*carried, *rows])
        if any(value.items for value in results):
            raise Refusal("its body gives a sequence in place of a tensor")
        return [Value(going), *results]

    results = repeat(node, count, None, values[:states], body)
    stacked = zip(results[states:], settings("output", len(results) - states), strict=True)
    return results[:states] + [
        value._replace(tensor=move_axis(flipped(value.tensor, 0) if backwards else value.tensor, 0, axis))
        for value, (axis, backwards) in stacked
    ]
