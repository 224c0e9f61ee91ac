"""An epsilon that float16 takes for 0 lets a black pixel divide 0 by 0, and silence take the logarithm of 0."""

import math

import numpy as np

from graphopt.compat.clip_bounds import survives_printing
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder, constant, emit
from graphopt.graph.ops.compute import maximum
from graphopt.mnn import tables as t
from graphopt.mnn.tables import Op, OpType
from graphopt.quantization.float16.epsilon_sites import lost_epsilons, operation_of
from graphopt.storage.payload import Payload


def bound_logarithms(graph: Graph) -> int:
    """log(x + epsilon) is at least log(epsilon), which float16 holds with ease. Returns how many were told so."""
    found = [
        epsilon
        for epsilon in lost_epsilons(graph)
        if operation_of(epsilon.pole.op) is t.UnaryOpOperation.LOG
        and epsilon.op.type != OpType.Select  # which only replaces some values, and bounds none
        and graph.is_editable(epsilon.pole.op)
    ]
    with Builder(graph) as build:
        for epsilon in found:
            build.move_to(log := epsilon.pole.op)
            unbounded = emit(OpType.UnaryOp, [epsilon.pole.operand], log.main)
            build.replace(log, maximum(unbounded, constant(epsilon.logarithm)))
    return len(found)


def raise_epsilons(graph: Graph, value: float) -> int:
    """Give each that is lost this value, or the least that it needs. Returns how many there were."""
    values: dict[tuple[Op, int | None], float] = {}
    for epsilon in lost_epsilons(graph):
        if graph.is_editable(epsilon.op):
            place = epsilon.op, epsilon.position
            values[place] = max(value, 2.0 ** math.ceil(math.log2(epsilon.least)), values.get(place, 0))
    with Builder(graph) as build:
        for (op, position), raised in values.items():
            build.move_to(op)
            inputs: list[Tensor] = graph.inputs(op)
            if position is not None:
                inputs[position] = constant(np.full(inputs[position].array.shape, raised))
                graph.rewrite(op, op.type, inputs, op.main)
            elif isinstance(op.main, t.Relu6):
                op.main.minValue = raised if survives_printing(raised) else math.ceil(raised * 1e6) / 1e6
            elif isinstance(op.main, t.Convolution2D):
                op.main.bias = _filled(op.main.bias, raised)
            elif isinstance(op.main, t.Scale):
                op.main.biasData = _filled(op.main.biasData, raised)
    return len(values)


def _filled(old: Payload | None, value: float) -> Payload:
    assert old is not None
    return Payload.of(np.full(old.nbytes // 4, value), "float32")
