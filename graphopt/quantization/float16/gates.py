"""A hard-swish multiplies by its gate before it divides, so on ARM it overflows from 10,917 on; GELU from 32,752."""

from collections.abc import Collection

from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.builder import Builder, emit
from graphopt.graph.ops.compute import maximum, minimum
from graphopt.mnn.tables import Op
from graphopt.runtime.ranges import gate_gain

_STRAIGHT_FROM = 8.0  # above this, both give their input


def gated_activations(graph: Graph) -> list[Op]:
    """Those that compute in floats, and that can be changed."""
    return [op for op in graph if gate_gain(op) > 1 and graph.is_editable(op) and not graph.output(op).is_quantized]


def bypass_gates(graph: Graph, inputs: Collection[str]) -> int:
    """Let large values bypass each such op of the main graph that reads one of `inputs`. Returns their number.

    The usual `x * gate` would do too, but the next `optimize` would fuse it again.
    """
    if graph.scope.name is not None:
        return 0
    found = [op for op in gated_activations(graph) if graph.input(op).name in inputs]
    with Builder(graph) as build:
        for op in found:
            build.move_to(op)
            x = graph.input(op)
            curved = emit(op.type, [minimum(x, _STRAIGHT_FROM)], op.main)
            build.replace(op, curved + maximum(x - _STRAIGHT_FROM, 0.0))
    return len(found)
