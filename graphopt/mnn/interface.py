"""What a caller needs to know to run a model, whatever its format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphopt.mnn.records import BLOB_TYPES
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Blob, DataType, Input, Net, Op, OpType, UnaryOp

# The runtime has no wider types, and holds these as 32 bits.
_NARROWED = {DataType.DT_INT64: "int32", DataType.DT_BOOL: "int32", DataType.DT_DOUBLE: "float32"}
# Converters wrap negative indexes round with a BinaryOp or two, which keep the others as they are.
_KEEP_INDEXES = {
    *("BinaryOp", "Reshape", "Cast", "Unsqueeze", "Squeeze", "Flatten", "Identity", "ConvertTensor"),
    *("Transpose", "Permute", "Slice", "SliceTf", "StridedSlice"),
}
# By ONNX's names and by MNN's. Each value of the first output is one of the first input's.
_KEEP_VALUES = {
    *("Reshape", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Transpose", "Permute", "ConvertTensor", "Cast"),
    *("Slice", "StridedSlice", "Gather", "GatherV2", "GatherElements", "GatherND", "TopK", "TopKV2", "ReduceMax"),
}


class Port(NamedTuple):
    """An input of a model."""

    name: str
    dims: tuple[int, ...] | None  # None if not declared; an open dimension is 0 or less
    dtype: str
    layout: str = "NCHW"
    table_rows: int | None = None  # if it picks rows from constant tables, the length of the shortest
    lookup: str | None = None  # the tensor that holds the rows which it picks from the first

    @property
    def is_open(self) -> bool:
        return any(size <= 0 for size in self.dims or ())


def next_state(name: str) -> str:
    """The output that holds what an input of state takes in the next call."""
    return f"{name}_next"


class Operation(NamedTuple):
    """An op that computes something, with its tensors by name."""

    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Interface(NamedTuple):
    inputs: list[Port]
    outputs: list[str]
    operands: dict[str, Sequence[str]]  # each computed tensor of the main graph, in order, and what it is made from
    op_types: dict[str, str]  # for each of those, the type of the op that computes it
    has_loop: bool
    sources: dict[str, str]  # for each output and ranking, the op that computed its values, before they were only moved
    rankings: list[str]  # the scores that each TopK gives, in order
    computes_in_float16: bool = False


def describe(
    inputs: Iterable[Port], outputs: Iterable[str], nodes: Sequence[Operation], rows: Mapping[str, int], has_loop: bool
) -> Interface:
    """`rows` is the first dimension of each constant."""
    ports = {port.name: port for port in inputs}
    origin = {name: name for name in ports}
    for kind, operands, results in nodes:
        if kind in _KEEP_INDEXES and operands and operands[0] in origin:
            origin.update(dict.fromkeys(results, origin[operands[0]]))
        elif kind in ("Gather", "GatherV2") and len(operands) > 1 and operands[1] in origin:
            port, length = ports[origin[operands[1]]], rows.get(operands[0], 0)
            if length > 0:
                shortest = min(length, port.table_rows or length)
                ports[port.name] = port._replace(table_rows=shortest, lookup=port.lookup or results[0])
    computed = {name: node.inputs for node in nodes for name in node.outputs}
    op_types = {name: node.type for node in nodes for name in node.outputs}
    sources: dict[str, str] = {}
    for kind, operands, results in nodes:
        sources.update(dict.fromkeys(results, kind))
        if kind in _KEEP_VALUES and operands and results:
            sources[results[0]] = sources.get(operands[0], kind)
    rankings = [node.outputs[0] for node in nodes if node.type in ("TopK", "TopKV2") and node.outputs]
    outputs = list(dict.fromkeys(outputs))
    sources = {name: sources.get(name, "") for name in (*outputs, *rankings)}
    return Interface(list(ports.values()), outputs, computed, op_types, has_loop, sources, rankings)


def interface_of(net: Net) -> Interface:
    scope = Scope(net)
    names = scope.tensor_names
    nodes, rows = [], {}
    for op in scope.ops:
        outputs = [names[tensor] for tensor in op.outputs]
        if isinstance(op.main, Blob):
            rows.update(dict.fromkeys(outputs, op.main.dims[0] if op.main.dims else 0))
        elif op.type != OpType.Input:
            kind = op.main.opType.name.capitalize() if isinstance(op.main, UnaryOp) else op.type.name
            nodes.append(Operation(kind, [names[tensor] for tensor in op.inputs], outputs))
    graphs = [scope, *map(Scope, net.subgraphs or ())]
    has_loop = bool(net.subgraphs) and any(op.type == OpType.While for graph in graphs for op in graph.ops)
    ports = [_port(scope, op) for op in scope.input_ops()]
    return describe(ports, (names[tensor] for tensor in scope.outputs()), nodes, rows, has_loop)


def _port(scope: Scope, op: Op) -> Port:
    declared = op.main if isinstance(op.main, Input) else Input()
    dtype = _NARROWED.get(declared.dtype) or BLOB_TYPES.get(declared.dtype, BLOB_TYPES[DataType.DT_FLOAT]).dtype
    dims = None if declared.dims is None else tuple(declared.dims)
    name = scope.tensor_names[op.outputs[0]]
    return Port(name, dims, "float32" if "float" in dtype else dtype, declared.dformat.name)
