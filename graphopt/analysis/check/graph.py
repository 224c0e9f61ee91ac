"""Checks of the ops, their order, and the model's own fields."""

from collections.abc import Iterator
from dataclasses import replace

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.report import Finding
from graphopt.compat.releases import NOT_ON_THE_CPU
from graphopt.errors import GraphoptError
from graphopt.external.placement import UNJUDGED
from graphopt.graph.op_graph import Graph
from graphopt.graph.program import Program
from graphopt.mnn import tables
from graphopt.mnn.document import Document
from graphopt.mnn.metadata import read_metadata
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.structure import early_reads, structural_faults
from graphopt.mnn.tables import Net, Op, OpType
from graphopt.mnn.weights import ANY_CONVOLUTION
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Table, has_unknown, unknown_fields, walk

_PARAMETERS: dict[OpType, type[Table]] = {
    **dict.fromkeys(ANY_CONVOLUTION, tables.Convolution2D),
    **dict.fromkeys((OpType.Const, OpType.TrainableParam), tables.Blob),
    OpType.Scale: tables.Scale,
    OpType.LayerNorm: tables.LayerNorm,
    OpType.Input: tables.Input,
    OpType.BinaryOp: tables.BinaryOp,
    OpType.UnaryOp: tables.UnaryOp,
    OpType.Pooling: tables.Pool,
}
# Vectors that may be absent, but fail or change the result when present and empty.
_NEVER_EMPTY: dict[type[Table], tuple[str, ...]] = {
    tables.Convolution2DCommon: ("pads",),
    tables.IDSTQuan: ("index",),
    tables.Scale: ("biasData",),
    tables.LayerNorm: ("gamma", "beta", "axis"),
    tables.ReductionParam: ("dim",),
    tables.Permute: ("dims",),
}


def graph_findings(document: Document) -> Iterator[Finding]:
    net = document.net
    yield from _net_findings(net)
    subgraphs = {subgraph.name for subgraph in net.subgraphs or ()}
    for scope in scopes(net):
        if (early := list(early_reads(scope))) and not any(structural_faults(scope)):
            yield from _order_findings(document, scope, early)
        for op in scope.ops:
            for problem in _op_problems(op, subgraphs):
                yield replace(problem, message=f"{scope.describe(op)} {problem.message}")


def _order_findings(document: Document, scope: Scope, early: list[tuple[Op, int]]) -> Iterator[Finding]:
    graph = Graph.of(scope, Program(document))
    needed = graph.needed_for(graph.results)  # MNN's LLM exporter leaves broken ops that a Module never reaches
    for op, tensor in early:
        if op in needed:
            when = "before it is written" if graph.producer(tensor) else "that no op writes"
            yield error("order", f"{scope.describe(op)} reads a tensor {when}: '{graph.tensor_name(tensor)}'")


def _net_findings(net: Net) -> Iterator[Finding]:
    main = Scope(net)
    if not main.ops:
        yield error("structure", "the model has no ops")
    if net.outputName == []:
        yield error("empty-vector", "outputName is present but empty, so a Module finds no outputs")
    names = main.tensor_names
    written = {names[tensor] for op in main.ops for tensor in op.outputs if 0 <= tensor < len(names)}
    for name in net.outputName or ():
        if name not in written:
            yield error("structure", f"no op writes the output '{name}'")
    if net.usage == tables.Usage.INFERENCE_STATIC and not any(describe.blob for describe in main.describes):
        yield error("structure", "the model is marked static, but does not give its tensors' shapes")
    try:
        read_metadata(net)
    except GraphoptError:
        yield error("metadata", "extraInfo.buffer is not an Extra flatbuffer, which crashes the Module loader")
    if has_unknown(net):
        yield warning("newer-format", "the model has fields from a newer MNN, which graphopt cannot check")


def _op_problems(op: Op, subgraphs: set[str | None]) -> Iterator[Finding]:
    if op.outputIndexes is None:
        yield error("structure", "has no outputIndexes, which crashes a Session")
    unknown_union = any(field.data is None and field.what != "field" for field in unknown_fields(op))
    if unknown_union or isinstance(op.main, tables.FusedLinearParam):
        yield error("unsupported-op", "has a kind of parameter that makes MNN 3.6.1 reject the whole model")
    elif not op.type.is_known or op.type in UNJUDGED:
        yield error("unsupported-op", "is of a type that MNN 3.6.1 does not have")
    elif op.type in NOT_ON_THE_CPU:
        yield warning("unsupported-op", "does not run on the CPU backend of a stock MNN 3.6.1")
    elif op.type in _PARAMETERS and type(op.main) is not _PARAMETERS[op.type]:
        yield error("structure", f"lacks its {_PARAMETERS[op.type].__name__} parameters")

    match op.main:
        case tables.Reshape(dims=None) if len(op.inputs) == 1:
            yield error("structure", "has neither dims nor a shape input")
        case tables.Pool(isGlobal=False) as pool if min(pool.strideX, pool.strideY, pool.kernelX, pool.kernelY) < 1:
            yield error("structure", "has a stride or a kernel of 0, which crashes the runtime")
        case (
            tables.IfParam(then_graph=first, else_graph=second) | tables.WhileParam(body_graph=first, cond_graph=second)
        ):
            for name in (first, second):
                if name and name not in subgraphs:
                    yield error("structure", f"calls the missing subgraph '{name}'")
    for table in walk(op.main) if op.main else ():
        for field in _NEVER_EMPTY.get(type(table), ()):
            value = getattr(table, field)
            if value == [] or (isinstance(value, Payload) and not value.nbytes):
                yield error(
                    "empty-vector", f"has an empty `{field}`, which the runtime does not take for an absent one"
                )
