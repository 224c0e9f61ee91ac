"""What the body of a Loop does with its variables. Some need not be carried from one iteration to the next."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Value
from graphopt.frontends.onnx.protos import fed_inputs, graphs_in, needed_nodes


class Variables(NamedTuple):
    """By their positions."""

    body: GraphProto  # it gives the new item in place of each sequence that grows
    carried: list[int]
    grown: list[int]  # sequences that get one more item in each iteration; the rest never change


def sort_variables(body: GraphProto, start: Sequence[Value]) -> Variables:
    names = [entry.name for entry in fed_inputs(body)[2:]]
    if len(names) != len(start) or len(body.output) <= len(start):  # which is refused once the body is lowered
        return Variables(body, list(range(len(start))), [])
    producers = {name: node for node in body.node for name in node.output}

    def origin(name: str) -> str:
        for node in reversed(body.node):
            if node.op_type == "Identity" and name in node.output and node.input:
                name = node.input[0]
        return name

    found = Variables(copy.deepcopy(body), [], [])
    for at, (name, value) in enumerate(zip(names, start, strict=True)):
        result = origin(body.output[1 + at].name)
        if result == name and (value.items or value.tensor.is_constant):
            continue  # the body reads it directly, so a layer sees constant weights
        if not value.items:
            found.carried.append(at)
            continue
        last = producers.get(result)
        appends = last is not None and last.op_type == "SequenceInsert" and len(list(filter(None, last.input))) == 2
        if last is None or not appends or origin(last.input[0]) != name or value.items.listed != ():
            raise Refusal("a sequence that it changes must start empty, and get one item at its end in each iteration")
        found.body.output[1 + at].name = last.input[1]
        found.grown.append(at)
    _, read = needed_nodes(body.node, [output.name for output in found.body.output])
    if any(names[at] in read for at in found.grown):
        raise Refusal("its body reads a sequence that it is building")
    return found


def only_appends(body: GraphProto, at: int) -> bool:
    """Whether the body adds rows to the end of this variable, perhaps in an If, and never looks at what it holds."""
    graphs = list(graphs_in(body))
    producers = {name: (node, place) for g in graphs for node in g.node for place, name in enumerate(node.output)}
    variable, chain = fed_inputs(body)[2 + at].name, [body.output[1 + at].name]  # a name for each time it is read
    for number, name in enumerate(chain):
        if name == variable or name in chain[:number]:
            continue
        node, place = producers.get(name, (NodeProto(), 0))
        is_along_rows = any(each.name == "axis" and each.i == 0 for each in node.attribute)
        if node.op_type == "If":
            chain += [each.g.output[place].name for each in node.attribute if place < len(each.g.output)]
        elif node.input and (node.op_type == "Identity" or (node.op_type == "Concat" and is_along_rows)):
            chain.append(node.input[0])
        else:
            return False
    reads = [name for g in graphs for node in g.node for name in node.input]
    reads += [output.name for g in graphs for output in g.output]
    return sum(name in chain for name in reads) == len(chain)
