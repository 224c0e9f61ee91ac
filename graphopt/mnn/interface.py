"""What a caller needs to know to run a model, whatever its format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphopt.mnn.records import BLOB_TYPES
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Blob, DataType, Input, Net, Op, OpType

# The runtime has no wider types, and holds these as 32 bits.
_NARROWED = {DataType.DT_INT64: "int32", DataType.DT_BOOL: "int32", DataType.DT_DOUBLE: "float32"}
# Converters wrap negative indexes round with a BinaryOp or two, which keep the others as they are.
_KEEP_INDEXES = {"BinaryOp", "Reshape", "Cast", "Unsqueeze", "Squeeze", "Flatten", "Identity"}


class Port(NamedTuple):
    """An input of a model."""

    name: str
    dims: tuple[int, ...] | None  # None if not declared; an open dimension is 0 or less
    dtype: str
    layout: str = "NCHW"
    table_rows: int | None = None  # if it picks rows from constant tables, the length of the shortest

    @property
    def is_open(self) -> bool:
        return any(size <= 0 for size in self.dims or ())


class Operation(NamedTuple):
    """An op that computes something, with its tensors by name."""

    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Interface(NamedTuple):
    inputs: list[Port]
    outputs: list[str]
    operands: dict[str, Sequence[str]]  # each computed tensor of the main graph, in order, and what it is made from
    has_loop: bool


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
                ports[port.name] = port._replace(table_rows=min(length, port.table_rows or length))
    computed = {name: node.inputs for node in nodes for name in node.outputs}
    return Interface(list(ports.values()), list(dict.fromkeys(outputs)), computed, has_loop)


def interface_of(net: Net) -> Interface:
    scope = Scope(net)
    names = scope.tensor_names
    nodes, rows = [], {}
    for op in scope.ops:
        outputs = [names[tensor] for tensor in op.outputs]
        if isinstance(op.main, Blob):
            rows.update(dict.fromkeys(outputs, op.main.dims[0] if op.main.dims else 0))
        elif op.type != OpType.Input:
            nodes.append(Operation(op.type.name, [names[tensor] for tensor in op.inputs], outputs))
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
