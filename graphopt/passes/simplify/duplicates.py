"""Do once what is done twice."""

from collections.abc import Hashable
from typing import Any

from graphopt.graph.op_graph import Graph
from graphopt.mnn.tables import Op, OpType
from graphopt.passes.rules import sweep
from graphopt.storage.content import sample
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.compare import differences
from graphopt.wire.flatbuf.table import Table


@sweep
def merge_equal_constants(graph: Graph, ops: list[Op]) -> int:
    """Keep one of each set of equal constants."""
    return _merge(graph, [op for op in ops if op.type == OpType.Const])


@sweep
def merge_common_subexpressions(graph: Graph, ops: list[Op]) -> int:
    """Keep one of each set of equal ops that have the same inputs."""
    return _merge(graph, [op for op in ops if op.inputs])


def _merge(graph: Graph, ops: list[Op]) -> int:
    first: dict[Hashable, Op] = {}
    by_outline: dict[Hashable, list[Op]] = {}
    changes = 0
    for op in ops:
        if op not in graph or not graph.is_editable(op):
            continue
        wiring = op.type, op.defaultDimentionFormat, len(op.outputs), *op.inputs
        # Most ops are alone on their inputs, and their parameters need not be looked at.
        earlier = first.setdefault(wiring, op)
        if earlier is op:
            continue
        if (wiring, None) not in by_outline:
            by_outline[wiring, None] = []
            by_outline[wiring, _outline(earlier.main), None] = [earlier]
        twins = by_outline.setdefault((wiring, _outline(op.main), None), [])
        twin = next((other for other in twins if other in graph and not any(differences(other.main, op.main))), None)
        if twin and not any(map(graph.is_exposed, op.outputs)):
            changes += graph.bypass(op, twin.outputs)
        else:
            twins.append(op)
    return changes


def _outline(value: Any) -> Hashable:
    """The same for equal parameters, and hardly ever for others."""
    if isinstance(value, Table):
        return type(value), *(_outline(getattr(value, field.name)) for field in value.FIELDS)
    if isinstance(value, list):
        return tuple(map(_outline, value))
    return (value.nbytes, sample(value)) if isinstance(value, Payload) else value
