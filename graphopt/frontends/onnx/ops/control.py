"""If, Loop and Scan."""

from collections.abc import Callable, Sequence

from onnx import GraphProto, TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.integers import TOO_WIDE, after_iterations, overflows
from graphopt.frontends.onnx.node import Build, Lowered, Node, Surroundings, Value, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import cut, flipped, gather, length, move_axis, reshape, squeeze, unsqueeze
from graphopt.graph.ops.builder import constant, declare
from graphopt.graph.ops.compute import maximum, select
from graphopt.graph.ops.indexing import within_int32
from graphopt.inference import Fact
from graphopt.inference.base import INT_MAX
from graphopt.inference.control import either
from graphopt.inference.sizes import fresh
from graphopt.mnn import tables as t
from graphopt.mnn.scope import Scope

_NEEDS_MODULES = "Needs MNN's Module API"
_SCALAR = Fact((), "int32", t.MNN_DATA_FORMAT.NCHW)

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
    first = node.context.subgraph(f"{node.name}/then", then)
    second = node.context.subgraph(f"{node.name}/else", otherwise)
    if any(map(overflows, (*first.results, *second.results))):
        raise Refusal(TOO_WIDE)
    captured = list(first.captured | second.captured)
    passed = [[branch.captured[x] for branch in (first, second) if x in branch.captured] for x in captured]
    returned = [[scope.tensor_names[x] for x in scope.outputs()] for scope in (Scope(first.table), Scope(second.table))]
    main = t.IfParam(
        then_graph=first.table.name,
        else_graph=second.table.name,
        aliases_inputs=[t.StringVec(), *(t.StringVec(data=names) for names in passed)],
        aliases_outputs=[t.StringVec(data=list(pair)) for pair in zip(*returned, strict=True)],
    )
    outputs = declare(t.OpType.If, [condition, *captured], main, list(map(either, first.facts, second.facts)))
    return [
        Value(x, a.onnx_type, is_clamped=a.is_clamped or b.is_clamped, may_be_empty=a.may_be_empty or b.may_be_empty)
        for x, a, b in zip(outputs, first.results, second.results, strict=True)
    ]


def repeat(node: Node, count: Tensor, going: Tensor | None, start: Sequence[Value], body: Body) -> list[Value]:
    """MNN's While. It gives the carried values, then the stacked ones, which need at least one iteration.

    Without `going`, it runs for `count` iterations whatever the body says.
    """

    # In float16 and on GPUs a body goes on seeing MNN's own iteration number as 0. So the last carried value counts.
    initial = [*start, Value(constant(0))]

    def build(inner: Surroundings, parameters: list[Tensor]) -> list[Value]:
        _, condition, *tensors, number = parameters
        carried = [Value(x, value.onnx_type) for x, value in zip(tensors, start, strict=True)]
        goes_on, *results = body(inner, number, condition, carried)
        if len(results) < len(start):
            raise Refusal(f"its body has {len(results)} results, but needs {len(start)}: one for each loop variable")
        if any(map(overflows, results)):
            raise Refusal(TOO_WIDE)
        following = number + 1
        rows = [value._replace(tensor=_new_row(value.tensor, following)) for value in results[len(start) :]]
        goes_on = Value(condition if going is None else _scalar(goes_on.tensor))
        return [goes_on, *results[: len(start)], Value(following), *rows]

    # A length that the body changes is dynamic in it. That may change another, so repeat until none does.
    carried, varying = [value.tensor.fact._replace(value=None) for value in initial], set[tuple[int, int]]()
    while True:
        branch = node.context.subgraph(f"{node.name}/body", build, [_SCALAR, _SCALAR, *carried])
        if not (changed := _changed_axes(carried, branch.facts[1:]) - varying):
            break
        varying |= changed
        carried = _with_dynamic_axes(carried, changed)

    iterations = count.elements[0] if going is None and count.elements else fresh()
    stacked = [
        fact._replace(dims=None if fact.dims is None else (iterations, 1, *fact.dims[1:]))
        for fact in branch.facts[1 + len(initial) :]
    ]
    inputs = [count, going or constant(1), *(value.tensor for value in initial), *branch.captured]
    facts = [*_with_dynamic_axes(carried, varying), *(x.fact._replace(value=None) for x in branch.captured), *stacked]
    outputs = declare(t.OpType.While, inputs, t.WhileParam(body_graph=branch.table.name), facts)
    tensors = [*outputs[: len(start)], *(squeeze(x, [1]) for x in outputs[len(outputs) - len(stacked) :])]
    values = [*branch.results[1 : len(initial)], *branch.results[1 + len(initial) :]]
    pairs = zip(tensors, values, strict=True)
    return [Value(x, value.onnx_type, after_iterations(value), may_be_empty=value.may_be_empty) for x, value in pairs]


def _new_row(x: Tensor, iterations_done: Tensor) -> Tensor:
    """`x` under an axis of 1, through a slice that depends on the iteration, so that MNN makes a new tensor.

    Otherwise all iterations give the same object, and in float16 or on a GPU the first is stacked for them all.
    """
    return cut(unsqueeze(x, [0]), 0, 0, iterations_done)


def _changed_axes(before: Sequence[Fact], after: Sequence[Fact]) -> set[tuple[int, int]]:
    """Each as the number of a carried value, and one of its axes."""
    changed = set()
    for number, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.dims is not None and new.dims is not None and old.rank != new.rank:
            raise Refusal("the rank of a loop variable changes between iterations")
        changed |= {
            (number, axis) for axis, size in enumerate(old.dims or ()) if not new.dims or new.dims[axis] != size
        }
    return changed


def _with_dynamic_axes(facts: Sequence[Fact], axes: set[tuple[int, int]]) -> list[Fact]:
    return [
        fact._replace(
            dims=fact.dims and tuple(fresh() if (number, at) in axes else n for at, n in enumerate(fact.dims))
        )
        for number, fact in enumerate(facts)
    ]


def _scalar(x: Tensor) -> Tensor:
    return x if x.shape == () else reshape(x, [])


@lowers("Loop", limits=f"{_NEEDS_MODULES}. Loop variables keep their rank, and do not start empty")
def loop(node: Node) -> Lowered:
    graph, limit, condition = node.attribute("body"), node.optional(0), node.optional(1)
    count = constant(INT_MAX) if limit is None else within_int32(_scalar(limit))
    going, start = condition and _scalar(condition), [node.value(at) for at in range(2, len(node.values))]

    def body(inner: Surroundings, number: Tensor, going: Tensor, carried: list[Value]) -> list[Value]:
        return inner.branch(graph, [Value(number, TensorProto.INT64), Value(going, TensorProto.BOOL), *carried])

    runs = (count > 0) * (going or 1)
    if runs.number or len(graph.output) == 1 + len(start):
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
        return [Value(going), *inner.branch(graph, [*carried, *rows])]

    results = repeat(node, count, None, values[:states], body)
    stacked = zip(results[states:], settings("output", len(results) - states), strict=True)
    return results[:states] + [
        value._replace(tensor=move_axis(flipped(value.tensor, 0) if backwards else value.tensor, 0, axis))
        for value, (axis, backwards) in stacked
    ]
