"""If."""

from onnx import GraphProto

from graphopt.errors import Refusal
from graphopt.graph.build.builder import declare
from graphopt.graph.inference.control import either
from graphopt.mnn import tables as t
from graphopt.mnn.scope import Scope
from graphopt.onnx_import.node import Lowered, Node, Value, lowers


@lowers("If", limits="Needs MNN's Module API, unless the condition is constant")
def conditional(node: Node) -> Lowered:
    condition, name = node[0], node.proto.name or node.proto.output[0]
    graphs = {side: node.attribute(f"{side}_branch") for side in ("then", "else")}
    if not all(isinstance(g, GraphProto) and len(g.output) == len(node.proto.output) for g in graphs.values()):
        raise Refusal("its branches do not give its outputs")
    if condition.number is not None:
        return node.context.branch(graphs["then" if condition.number else "else"])

    first, second = branches = [node.context.subgraph(graph, f"{name}/{side}") for side, graph in graphs.items()]
    captured = list(first.captured | second.captured)
    passed = [[branch.captured[x] for branch in branches if x in branch.captured] for x in captured]
    returned = [[scope.tensor_names[x] for x in scope.outputs()] for scope in (Scope(first.table), Scope(second.table))]
    main = t.IfParam(
        then_graph=first.table.name,
        else_graph=second.table.name,
        aliases_inputs=[t.StringVec(), *(t.StringVec(data=names) for names in passed)],
        aliases_outputs=[t.StringVec(data=list(pair)) for pair in zip(*returned, strict=True)],
    )
    outputs = declare(t.OpType.If, [condition, *captured], main, list(map(either, first.facts, second.facts)))
    return [
        Value(x, a.onnx_type, is_clamped=a.is_clamped or b.is_clamped)
        for x, a, b in zip(outputs, first.results, second.results, strict=True)
    ]
