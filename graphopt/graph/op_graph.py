"""The networkx graph of a model's ops, and the edits that keep it sound."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from graphopt.flatbuf.table import Table, has_unknown
from graphopt.graph.facts import Facts
from graphopt.graph.inference import KNOWN_OPS, Fact, constant_fact
from graphopt.graph.writeback import in_dependency_order, write_back
from graphopt.mnn.int8 import tensors_with_grids
from graphopt.mnn.records import BLOB_TYPES
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, DataType, Op, OpType
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload

if TYPE_CHECKING:
    from graphopt.graph.program import Program

    _MultiDiGraph = nx.MultiDiGraph[Op]
else:
    _MultiDiGraph = nx.MultiDiGraph

_DATA_TYPES = {
    "float32": DataType.DT_FLOAT,
    "int32": DataType.DT_INT32,
    "uint8": DataType.DT_UINT8,
    "int8": DataType.DT_INT8,
}
_MAX_CONSTANT = 1 << 16


class Graph(_MultiDiGraph):
    """Nodes are the model's own `Op` tables. There is an edge for each input of each op, from the op that writes it.

    An edge's key is the input's position. Its attributes are `tensor`, the tensor's name, and `index`, its number.
    Tensors are passed around by number. Edit through the methods here: networkx's own know nothing of tensors.
    An edit never changes the shape or the layout of a tensor, so what is known of it stays true.
    """

    program: Program
    scope: Scope
    outputs: list[int]
    facts: Facts
    is_edited = False
    _producer: dict[int, Op]
    _readers: defaultdict[int, dict[Op, None]]
    _exposed: set[int]  # read from outside the graph, by number or by name
    _int8: set[int]
    _names: set[str]
    _place: dict[Op, int]  # where an op stands, or wants to

    @classmethod
    def of(cls, scope: Scope, program: Program, called_by_name: Iterable[str] = ()) -> Graph:
        graph = cls(name=scope.name or "")
        graph.program, graph.scope, graph.outputs = program, scope, scope.outputs()
        # An op may stand before its input's writer. If several ops write a tensor, it reads the latest so far.
        graph._producer = {tensor: op for op in reversed(scope.ops) for tensor in op.outputIndexes or ()}
        graph._readers = defaultdict(dict)
        graph._place = {op: place for place, op in enumerate(scope.ops)}
        graph.add_nodes_from(scope.ops)
        for op in scope.ops:
            graph._connect(op)
            graph._producer.update(dict.fromkeys(op.outputIndexes or (), op))
        index_of = scope.tensor_indexes()
        graph._exposed = {*graph.outputs, *(index_of[name] for name in called_by_name if name in index_of)}
        graph._int8 = tensors_with_grids(scope)
        graph._names = set(scope.tensor_names)
        graph.facts = Facts(graph.producer)
        return graph

    # Looking

    def producer(self, tensor: int) -> Op | None:
        return self._producer.get(tensor)

    def readers(self, tensor: int) -> list[Op]:
        return list(self._readers[tensor])

    def tensor_name(self, tensor: int) -> str:
        return self.scope.tensor_names[tensor]

    def is_exposed(self, tensor: int) -> bool:
        """Whether the tensor is an output, and so must keep its name and its value."""
        return tensor in self._exposed

    def is_used(self, tensor: int) -> bool:
        return bool(self._readers[tensor]) or tensor in self._exposed

    def is_editable(self, op: Op) -> bool:
        """False for an op that we do not fully know, or whose int8 grid a change could upset."""
        if (
            op.type not in KNOWN_OPS
            or has_unknown(op)
            or not op.outputIndexes
            or op.main in self.program.document.opaque
        ):
            return False
        touched = op.outputIndexes if op.type in READ_ONLY_SHAPES else (*(op.inputIndexes or ()), *op.outputIndexes)
        return self._int8.isdisjoint(touched)

    def sole_producer(self, op: Op, position: int = 0) -> Op | None:
        """The op that writes one of `op`'s inputs, if that is all it writes and nothing else uses it."""
        inputs = op.inputIndexes or []
        if position >= len(inputs) or len(self._readers[inputs[position]]) != 1 or inputs[position] in self._exposed:
            return None
        producer = self._producer.get(inputs[position])
        return producer if producer and len(producer.outputIndexes or ()) == 1 and self.is_editable(producer) else None

    def sole_reader(self, tensor: int) -> Op | None:
        readers = self._readers[tensor]
        reader = next(iter(readers)) if len(readers) == 1 and tensor not in self._exposed else None
        return reader if reader and self.is_editable(reader) else None

    def fact(self, tensor: int) -> Fact:
        """The tensor's `dims`, `dtype` and `layout`, and its `value` if it is small. Each is None if unknown."""
        return self.facts.of(tensor)

    def constant(self, tensor: int) -> Array | None:
        """The tensor's value, if it is fixed and has at most 65,536 elements."""
        op = self._producer.get(tensor)
        value = self.fact(tensor).constant
        if value is None and op and op.type == OpType.Const and isinstance(op.main, Blob) and self.is_editable(op):
            return constant_fact(op.main, _MAX_CONSTANT).value
        return value

    def ops_in_order(self) -> list[Op]:
        """Every op after those that it reads from, and otherwise as near its old place as can be."""
        return in_dependency_order(sorted(self, key=self._place.__getitem__), self._producer)

    # Editing

    def new_tensor(self, name: str) -> int:
        self.is_edited = True
        self.scope.tensor_names.append(self._unique(name))
        return len(self.scope.tensor_names) - 1

    def add_op(self, kind: OpType, inputs: Sequence[int], main: Table | None = None, *, near: Op, **fields: Any) -> int:
        """Add an op with one new output, named after the op `near` and placed beside it. Returns that tensor."""
        tensor = self.new_tensor(f"{self.tensor_name((near.outputIndexes or [0])[0]).partition('#')[0]}#{kind.name}")
        op = Op(
            type=kind,
            main=main,
            name=self.tensor_name(tensor),
            inputIndexes=list(inputs) or None,
            outputIndexes=[tensor],
            **fields,
        )
        self.add_node(op)
        self._place[op], self._producer[tensor] = self._place[near], op
        self._connect(op)
        return tensor

    def add_constant(self, value: ArrayLike, *, near: Op, layout: Layout = Layout.NCHW) -> int:
        """Floats are stored as float32, and other numbers as int32."""
        array = np.asarray(value)
        return self.add_op(
            OpType.Const,
            [],
            blob_of(array.astype(np.float32 if array.dtype.kind == "f" else np.int32), layout),
            near=near,
        )

    def rewrite(self, op: Op, kind: OpType, inputs: Sequence[int], main: Table | None) -> None:
        """Make `op` another op that gives the same outputs."""
        op.type, op.main = kind, main
        self.set_inputs(op, inputs)

    def set_inputs(self, op: Op, inputs: Sequence[int]) -> None:
        """Whatever only the old inputs needed is removed."""
        old = self._disconnect(op)
        op.inputIndexes = list(inputs) or None
        self._connect(op)
        self._prune(old)

    def absorb(self, op: Op, *, into: Op) -> None:
        """Remove `op`, whose work `into`, its sole producer, now does. `into` takes over its output."""
        (old,), (output,) = into.outputIndexes or [], op.outputIndexes or []
        inputs = self._disconnect(op)
        self._forget(op)
        self._hand_over(into, old, output)
        self._prune(inputs)

    def bypass(self, op: Op, replacements: Sequence[int]) -> bool:
        """Remove `op`, whose outputs equal the tensors `replacements`. False if an exposed output stops that."""
        outputs = op.outputIndexes or []
        if not self._exposed.isdisjoint(outputs):
            source = (
                self.sole_producer(op, (op.inputIndexes or []).index(replacements[0]))
                if replacements[0] in (op.inputIndexes or ())
                else None
            )
            if source is None or len(outputs) != 1 or source.type == OpType.Const:
                return False
            self.absorb(op, into=source)
            return True
        new_for = dict(zip(outputs, replacements, strict=True))
        for reader in {reader: None for tensor in outputs for reader in self._readers[tensor]}:
            old = self._disconnect(reader)
            reader.inputIndexes = [new_for.get(tensor, tensor) for tensor in old]
            self._connect(reader)
        self._prune(outputs)
        return True

    def renew_output(self, op: Op) -> int:
        """Give an op a new output tensor under a new name, because the old one's value is no more."""
        (old,) = op.outputIndexes or []
        new = self.new_tensor(self.tensor_name(old).partition("#")[0] + "#")
        self.facts.set(new, self.fact(old))
        readers = self.readers(old)
        self._hand_over(op, old, new)
        for reader in readers:
            self.set_inputs(reader, [new if tensor == old else tensor for tensor in reader.inputIndexes or ()])
        return new

    def remove_unused(self) -> int:
        """Remove every op that we know and that nothing needs. Returns how many."""
        before = len(self)
        self._prune([tensor for tensor, op in self._producer.items() if not self._only_holds_an_input(op)])
        return before - len(self)

    def hold_input(self, tensor: int) -> None:
        """A Session does not know an input that nothing reads, so give it the cheapest of readers."""
        if not self.is_used(tensor):
            self.add_op(OpType.Shape, [tensor], near=self._producer[tensor], defaultDimentionFormat=Layout.NCHW)

    def _only_holds_an_input(self, op: Op) -> bool:
        source = self._producer.get(op.inputIndexes[0]) if op.type == OpType.Shape and op.inputIndexes else None
        return source is not None and source.type == OpType.Input and len(self._readers[output_of(source)]) == 1

    def write_back(self) -> None:
        """Store the edits in the model's tables. Tensors are numbered anew, so this graph is then spent."""
        if self.is_edited:
            write_back(self.scope, self.ops_in_order(), self.outputs)

    def _unique(self, name: str) -> str:
        if name in self._names:
            name = f"{name}{len(self.scope.tensor_names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _hand_over(self, op: Op, old: int, new: int) -> None:
        self.remove_edges_from(list(self.out_edges(op, keys=True)))
        del self._producer[old]
        op.outputIndexes, self._producer[new] = [new], op
        for reader in self.readers(new):
            self._connect(reader)

    def _connect(self, op: Op) -> None:
        for position, tensor in enumerate(op.inputIndexes or ()):
            self._readers[tensor][op] = None
            if producer := self._producer.get(tensor):
                self.add_edge(producer, op, position, tensor=self.tensor_name(tensor), index=tensor)

    def _disconnect(self, op: Op) -> list[int]:
        self.is_edited = True
        for position, tensor in enumerate(op.inputIndexes or ()):
            self._readers[tensor].pop(op, None)
            if (producer := self._producer.get(tensor)) and self.has_edge(producer, op, position):
                self.remove_edge(producer, op, position)
        return list(op.inputIndexes or ())

    def _forget(self, op: Op) -> None:
        self.remove_node(op)
        for tensor in op.outputIndexes or ():
            del self._producer[tensor]

    def _prune(self, tensors: Iterable[int]) -> None:
        waiting = list(tensors)
        while waiting:
            op = self._producer.get(waiting.pop())
            if (
                op
                and op.type in KNOWN_OPS
                and not has_unknown(op)
                and not any(map(self.is_used, op.outputIndexes or ()))
            ):
                waiting += self._disconnect(op)
                self._forget(op)


def blob_of(value: Array, layout: Layout) -> Blob:
    data_type = _DATA_TYPES[value.dtype.name]
    blob = Blob(dims=list(value.shape) or None, dataFormat=layout, dataType=data_type)
    setattr(blob, BLOB_TYPES[data_type].field, Payload.of(value, value.dtype) if value.size else None)
    return blob


def inputs_of(op: Op) -> list[int]:
    return op.inputIndexes or []


def output_of(op: Op) -> int:
    """The first output. Editable ops have one."""
    return (op.outputIndexes or [])[0]
