"""Compute now what does not depend on the inputs."""

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference import PURE_OPS, Call, Fact, constant_fact
from graphopt.mnn.records import blob_of, segments
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, Op, OpType
from graphopt.passes.rules import rule, sweep
from graphopt.storage.payload import Payload

# One fold may add this much to the model, beyond the constants that it makes unnecessary.
MAX_GROWTH_BYTES = 4096
# Larger tensors are not read into memory to be folded.
MAX_ELEMENTS = 1 << 22


@sweep
def remove_dead_ops(graph: Graph, ops: list[Op]) -> int:
    """Remove ops and tensors that no output depends on."""
    before = len(graph)
    graph.prune(x for op in ops if not _only_holds_an_input(graph, op) for x in graph.outputs(op))
    return before - len(graph)


def hold_input(x: Tensor) -> None:
    """A Session does not know an input that nothing reads, so give it the cheapest of readers."""
    if not x.is_used:
        holder = Op(type=OpType.Shape, defaultDimentionFormat=Layout.NCHW)
        x.graph.insert(holder, [x], [x.graph.name_after(x, "Shape")], near=None)


def _only_holds_an_input(graph: Graph, op: Op) -> bool:
    x = graph.input(op) if op.type == OpType.Shape and op.inputs else None
    return x is not None and x.producer is not None and x.producer.type == OpType.Input and len(x.uses) == 1


@rule(*(PURE_OPS - {OpType.Const, OpType.TrainableParam}))
def fold_constants(graph: Graph, op: Op) -> bool:
    """Replace an op whose result is known, from constants or from shapes, with a constant."""
    outputs = graph.outputs(op)
    if not any(y.is_used for y in outputs):
        return False
    if any(y.is_exposed or y.layout not in (Layout.NCHW, Layout.NHWC) for y in outputs):
        return False
    facts = [y.fact for y in outputs]
    if any(fact.constant is None for fact in facts):
        facts = _computed_from_large_constants(graph, op, facts)
    blobs = [
        blob_of(Payload.of(value, value.dtype), value.dtype.name, value.shape, fact.layout)
        for fact in facts
        if (value := fact.constant) is not None and fact.layout is not None
    ]
    if len(blobs) != len(outputs):
        return False
    if len(blobs) > 1:
        constants = [
            graph.add_op(OpType.Const, [], blob, near=op, defaultDimentionFormat=Layout.NCHW) for blob in blobs
        ]
        return graph.bypass(op, constants)
    graph.facts.set(outputs[0].index, constant_fact(blobs[0]))
    graph.rewrite(op, OpType.Const, [], blobs[0])
    return True


def _computed_from_large_constants(graph: Graph, op: Op, facts: list[Fact]) -> list[Fact]:
    if any(fact.size is None or fact.dtype is None for fact in facts):
        return facts
    blobs, freed = [], {}
    for x in graph.inputs(op):
        if x.producer is None or x.producer.type != OpType.Const or not isinstance(blob := x.producer.main, Blob):
            return facts
        blobs.append(blob)
        if x.sole_reader:
            freed[x] = sum(segment.nbytes for segment in segments(blob))
    needed = sum((fact.size or 0) * np.dtype(fact.dtype).itemsize for fact in facts)
    if needed > sum(freed.values()) + MAX_GROWTH_BYTES:
        return facts
    return Call(op, [constant_fact(blob, MAX_ELEMENTS) for blob in blobs], graph.facts.context, MAX_ELEMENTS).facts()
