"""IF, WHILE and composites."""

import functools

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.lowering import call, subgraph
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    as_scalar,
)
from graphopt.graph.ops.builder import constant
from graphopt.inference.base import INT_MAX

_NEEDS_MODULES = "Needs MNN's Module API"


def _arguments(node: Node, first: int = 0) -> list[Value]:
    return [node.value(position) for position in range(first, len(node.inputs))]


@lowers("STABLEHLO_COMPOSITE", limits="The subgraph that defines it is written out")
def composite(node: Node) -> list[Value]:
    return call(
        node.conversion, node.options(t.StableHLOCompositeOptions).decomposition_subgraph_index, _arguments(node)
    )


@lowers("IF", limits=f"{_NEEDS_MODULES}, unless the condition is constant")
def conditional(node: Node) -> list[Tensor]:
    options, arguments = node.options(t.IfOptions), _arguments(node, 1)

    def side(number: int) -> list[Tensor]:
        results = call(node.conversion, number, arguments)
        if len(results) != len(node.outputs):
            raise Refusal("each of its branches needs as many outputs as it has")
        return [value.tensor for value in results]

    then, otherwise = (functools.partial(side, n) for n in (options.then_subgraph_index, options.else_subgraph_index))
    return node.conversion.subgraphs.choose("if", as_scalar(node[0]), then, otherwise)


@lowers("WHILE", limits=f"{_NEEDS_MODULES}. Loop variables keep their rank, and do not start empty")
def loop(node: Node) -> list[Tensor]:
    options, start = node.options(t.WhileOptions), node.operands

    def goes_on(variables: list[Tensor]) -> Tensor:
        (answer,) = call(node.conversion, options.cond_subgraph_index, list(map(Value, variables)))
        return as_scalar(answer.tensor)

    def step(_number: Tensor, _going: Tensor, carried: list[Tensor]) -> list[Tensor]:
        # A constant that the body only hands on stays one in it, since it may be the weights of a layer.
        given = dict(zip(changing, carried, strict=True))
        arguments = [Value(given.get(at, x)) for at, x in enumerate(start)]
        results = [value.tensor for value in call(node.conversion, options.body_subgraph_index, arguments)]
        return [goes_on(results), *(results[at] for at in changing)]

    body = subgraph(node.conversion, options.body_subgraph_index)
    ports = zip(start, body.inputs or (), body.outputs or (), strict=True)
    changing = [at for at, (_, before, after) in enumerate(ports) if before != after]
    going = goes_on(start)
    if going.number == 0 or not changing:
        return start
    finals = node.conversion.subgraphs.repeat("while", constant(INT_MAX), going, [start[at] for at in changing], step)
    changed = dict(zip(changing, finals, strict=True))
    return [changed.get(at, x) for at, x in enumerate(start)]
