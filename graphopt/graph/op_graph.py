"""The networkx graph of a model's ops, and the edits that keep it sound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike

from graphopt.errors import OptionError, PassError
from graphopt.graph.facts import Facts, input_facts
from graphopt.graph.guarded import GuardedGraph
from graphopt.graph.inference import PURE_OPS, Fact
from graphopt.graph.tensor import Tensor
from graphopt.mnn.int8 import tensors_with_grids
from graphopt.mnn.records import blob_of
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Table, has_unknown

if TYPE_CHECKING:
    from graphopt.graph.program import Program


class Graph(GuardedGraph):
    """Nodes are the model's own `Op` tables. There is an edge for each input of each op, from the op that writes it.

    An edge's key is the input's position. Its attributes are `tensor`, the tensor's name, and `index`, its number.
    A method that takes a tensor takes its number or its `Tensor`. No edit may change a tensor's shape or layout.
    """

    program: Program
    scope: Scope
    facts: Facts
    results: list[Tensor]  # what it returns
    _tensors: list[Tensor]
    _is_edited = False  # since the list of ops was last written
    _may_have_gaps = False  # in the numbers of the tensors

    @classmethod
    def of(cls, scope: Scope, program: Program) -> Graph:
        graph = cls()
        graph.program, graph.scope = program, scope
        graph._guard()
        graph._read_tables()
        return graph

    # Looking

    def tensor(self, tensor: SupportsIndex) -> Tensor:
        return self._tensors[tensor]

    def inputs(self, op: Op) -> list[Tensor]:
        return [self._tensors[index] for index in op.inputs]

    def input(self, op: Op, position: int = 0) -> Tensor:
        return self._tensors[op.inputs[position]]

    def outputs(self, op: Op) -> list[Tensor]:
        return [self._tensors[index] for index in op.outputs]

    def output(self, op: Op) -> Tensor:
        return self._tensors[op.outputs[0]]

    def is_editable(self, op: Op) -> bool:
        """False for an op that we do not fully know, or whose int8 grid a change could upset."""
        if op.type not in PURE_OPS or has_unknown(op) or not op.outputIndexes or op.main in self.program.opaque:
            return False
        if not self._has_grids:
            return True
        touched = op.outputs if op.type in READ_ONLY_SHAPES else (*op.inputs, *op.outputs)
        return not any(self._tensors[index].is_quantized for index in touched)

    def ops_in_order(self) -> list[Op]:
        """Every op after those that it reads from, and otherwise as near its old place as can be."""
        order = nx.lexicographical_topological_sort if self._is_out_of_order else sorted
        try:
            ops: list[Op] = list(order(self, key=self._place.__getitem__))
        except nx.NetworkXUnfeasible:
            raise PassError(f"the edits made a cycle through the op '{nx.find_cycle(self)[0][0].name}'") from None
        self._set_order(ops)
        return ops

    def needed_for(self, tensors: Iterable[Tensor], given: Collection[Tensor] = ()) -> set[Op]:
        """The ops that compute `tensors`, when those `given` are known already."""
        cut = [(x.producer, reader, at) for x in given if x.producer for reader in x.uses for at in x.uses[reader]]
        kept: Any = nx.restricted_view(self, [], cut) if cut else self
        last = [x.producer for x in tensors if x.producer and x not in given]
        return set(itertools.chain.from_iterable(nx.bfs_layers(nx.reverse_view(kept), last)))

    # Editing

    def insert(self, op: Op, inputs: Sequence[SupportsIndex], names: Sequence[str], near: Op | None) -> list[Tensor]:
        """Add an op with a new tensor of each name. It stands just before `near`, or else last."""
        self._start_edit()
        outputs = [self.new_tensor(name) for name in names]
        op.name, op.outputIndexes = names[0], [tensor.index for tensor in outputs]
        for tensor in outputs:
            tensor.producer = op
        nx.MultiDiGraph.add_node(self, op)
        self._place[op] = self._place[near][0] if near else math.inf, next(self._clock)
        self._connect(op, inputs)
        return outputs

    def new_tensor(self, name: str) -> Tensor:
        self._start_edit()
        self._tensors.append(Tensor(self, len(self._tensors)))
        self.scope.tensor_names.append(name)
        self._names.add(name)
        return self._tensors[-1]

    def name_after(self, tensor: Tensor, ending: str = "") -> str:
        """A name that is not taken, and that leads a reader to the tensor's."""
        name = f"{tensor.name.partition('#')[0]}#{ending}"
        while name in self._names:
            name += str(len(self._names))
        return name

    def rename(self, tensor: Tensor, name: str) -> None:
        self._start_edit()
        self.scope.tensor_names[tensor.index] = name
        self._names.add(name)
        self._label_edges(tensor)

    def rewrite(self, op: Op, kind: OpType, inputs: Sequence[SupportsIndex], main: Table | None) -> None:
        """Make `op` another op that gives the same outputs."""
        self.set_inputs(op, inputs)
        op.type, op.main = kind, main

    def set_inputs(self, op: Op, inputs: Sequence[SupportsIndex]) -> None:
        """Whatever only the old inputs needed is removed."""
        self._start_edit()
        new, old = list(map(self.tensor, inputs)), self._disconnect(op)
        self._connect(op, new)
        self.prune(old)

    def absorb(self, op: Op, *, into: Op) -> None:
        """Remove `op`, whose work `into`, its sole producer, now does. `into` takes over its output."""
        self._start_edit()
        (old,), (output,) = self.outputs(into), self.outputs(op)
        inputs = self._remove(op)
        old.producer, output.producer, into.outputIndexes = None, into, [output.index]
        self.redirect(output, output)
        self.prune(inputs)

    def divert(self, tensor: Tensor, kind: OpType, main: Table | None) -> Tensor:
        """Have its producer write a new tensor instead, from which a new op makes this one. Returns the new tensor."""
        source, fact = tensor.producer, tensor.fact
        assert source is not None
        op = Op(type=kind, main=main, defaultDimentionFormat=Layout.NCHW)
        (inner,) = self.insert(op, [], [self.name_after(tensor)], source)
        source.name = source.name or tensor.name  # which is what it went by
        edges = [(source, reader, at) for reader, positions in tensor.uses.items() for at in positions]
        for edge in edges:
            nx.MultiDiGraph.remove_edge(self, *edge)
        source.outputs[source.outputs.index(tensor.index)], op.outputIndexes = inner.index, [tensor.index]
        inner.producer, tensor.producer = source, op
        self.facts.set(inner.index, fact)
        self._connect(op, [inner])
        self.redirect(tensor, tensor)
        return inner

    def bypass(self, op: Op, replacements: Sequence[SupportsIndex]) -> bool:
        """Remove `op`, whose outputs equal the tensors `replacements`. False if an exposed output stops that."""
        self._start_edit()
        outputs, new = self.outputs(op), list(map(self.tensor, replacements))
        if any(tensor.is_exposed for tensor in outputs):
            source = new[0].sole_producer if op in new[0].uses else None
            if source is None or len(outputs) != 1 or source.type == OpType.Const:
                return False
            self.absorb(op, into=source)
            return True
        for old, replacement in zip(outputs, new, strict=True):
            self.redirect(old, replacement)
        self.prune(outputs)
        return True

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """Have every reader of one tensor read another."""
        self._start_edit()
        for reader in old.readers:
            for position in self._unlink(old, reader):
                reader.inputs[position] = new.index
                self._link(new, reader, position)

    def prune(self, tensors: Iterable[Tensor]) -> None:
        """Remove the producers of those that are unused, if we know them to do nothing else, and so on upwards."""
        waiting = list(tensors)
        while waiting:
            tensor = waiting.pop()
            op = None if tensor.is_used else tensor.producer
            if op and op.type in PURE_OPS and not has_unknown(op) and not any(x.is_used for x in self.outputs(op)):
                waiting += self._remove(op)

    def keep_only(self, results: Sequence[Tensor], inputs: Iterable[Tensor] = ()) -> None:
        """Return these tensors from now on, and remove every op that they do not need. The `inputs` stay."""
        needed = self.needed_for([*results, *inputs])
        self._start_edit()
        for op in [op for op in self if op not in needed]:
            self._remove(op)
        for tensor in self.results:
            tensor.is_exposed = False
        self.results = list(results)
        for tensor in results:
            tensor.is_exposed = True

    # The released interface for rules, which knows tensors by number

    def producer(self, tensor: SupportsIndex) -> Op | None:
        return self._tensors[tensor].producer

    def readers(self, tensor: SupportsIndex) -> list[Op]:
        return self._tensors[tensor].readers

    def tensor_name(self, tensor: SupportsIndex) -> str:
        return self._tensors[tensor].name

    def is_exposed(self, tensor: SupportsIndex) -> bool:
        """Whether the tensor is an output, and so must keep its name and its value."""
        return self._tensors[tensor].is_exposed

    def sole_producer(self, op: Op, position: int = 0) -> Op | None:
        """The op that writes one of `op`'s inputs, if that is all it writes and nothing else uses it."""
        return self.input(op, position).sole_producer if position < len(op.inputs) else None

    def sole_reader(self, tensor: SupportsIndex) -> Op | None:
        return self._tensors[tensor].sole_reader

    def fact(self, tensor: SupportsIndex) -> Fact:
        """The tensor's `dims`, `dtype` and `layout`, and its `value` if it is small. Each is None if unknown."""
        return self._tensors[tensor].fact

    def constant(self, tensor: SupportsIndex) -> Array | None:
        """The tensor's value, if it is fixed and has at most 65,536 elements."""
        return self._tensors[tensor].constant

    def add_op(
        self, kind: OpType, inputs: Sequence[SupportsIndex], main: Table | None = None, *, near: Op, **fields: Any
    ) -> int:
        """Add an op with one new output, named after the op `near` and placed beside it. Returns that tensor."""
        name = self.name_after(self.output(near), kind.name)
        return self.insert(Op(type=kind, main=main, **fields), inputs, [name], near)[0].index

    def add_constant(self, value: ArrayLike, *, near: Op, layout: Layout = Layout.NCHW) -> int:
        """Floats are stored as float32, and other numbers as int32."""
        array = np.asarray(value)
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        return self.add_op(OpType.Const, [], blob_of(Payload.of(array, dtype), dtype, array.shape, layout), near=near)

    # Keeping in step with the tables. Edits change the ops at once; only their list waits until it is asked for.

    def write_tables(self) -> None:
        if not self._is_edited:
            return
        if self.scope.ops != self._listed:
            raise OptionError("the list of ops was changed while its graph had edits; ask for `model.net` after them")
        ops = self.ops_in_order()
        self.scope.set_ops(ops, [tensor.index for tensor in self.results])
        nodes = vars(self)["_node"]
        for op in ops:  # networkx lists nodes as they were added
            nodes[op] = nodes.pop(op)
        self._remember_tables()

    def compact(self) -> None:
        """Drop the tensors that edits have left unused. The numbers of the rest change."""
        self.write_tables()
        if self._may_have_gaps:
            self._tensors = [self._tensors[old] for old in self.scope.drop_unused_tensors()]
            for index, tensor in enumerate(self._tensors):
                if tensor.index != index:
                    tensor.index = index
                    self._label_edges(tensor)
            self._may_have_gaps = False
            self._remember_tables()
        self.forget_facts()

    def follow_tables(self) -> None:
        """Take up whatever has been done to the tables directly."""
        self.write_tables()
        if self._wiring() != self._remembered:
            nx.MultiDiGraph.clear(self)
            self._read_tables()

    def forget_facts(self) -> None:
        is_main = self.scope.name is None  # what a subgraph declares of its inputs is not true
        self.facts = Facts(self.producer, self.program.context)
        self.facts.start_from(input_facts(self.scope) if is_main else {})

    def _read_tables(self) -> None:
        scope, self.name = self.scope, self.scope.name or ""
        self._tensors = [Tensor(self, index) for index in range(len(scope.tensor_names))]
        self._names, self._clock = set(scope.tensor_names), itertools.count()
        self._set_order(scope.ops)
        nx.MultiDiGraph.add_nodes_from(self, scope.ops)
        # An op may stand before its input's writer. If several ops write a tensor, it reads the latest so far.
        for op in reversed(scope.ops):
            for tensor in self.outputs(op):
                tensor.producer = op
        for op in scope.ops:
            for position, tensor in enumerate(self.inputs(op)):
                self._link(tensor, op, position)
            for tensor in self.outputs(op):
                tensor.producer = op
        self.results = [self._tensors[index] for index in scope.outputs()]
        for tensor in (*self.results, *map(self.tensor, self.program.read_by_name(scope))):
            tensor.is_exposed = True
        self.forget_facts()
        self._remember_tables()
        self.find_grids()

    def find_grids(self) -> None:
        self.write_tables()
        for index in (grids := tensors_with_grids(self.scope)):
            self._tensors[index].is_quantized = True
        self._has_grids = bool(grids)

    def _wiring(self) -> int:
        ops = tuple((op, *op.inputs, None, *op.outputs) for op in self.scope.ops)
        return hash((ops, *self.scope.tensor_names, *self.scope.outputs()))

    def _remember_tables(self) -> None:
        self._is_edited, self._listed, self._remembered = False, list(self.scope.ops), self._wiring()

    def _start_edit(self) -> None:
        if not self._is_edited:
            self.follow_tables()
            self._is_edited = self._may_have_gaps = True
            self.program.revision += 1

    def _set_order(self, ops: Sequence[Op]) -> None:
        self._place: dict[Op, tuple[float, float]] = {op: (place, math.inf) for place, op in enumerate(ops)}
        self._is_out_of_order = False

    def _connect(self, op: Op, inputs: Sequence[SupportsIndex]) -> None:
        op.inputIndexes = [self._tensors[tensor].index for tensor in inputs] or None
        for position, tensor in enumerate(self.inputs(op)):
            self._link(tensor, op, position)

    def _disconnect(self, op: Op) -> list[Tensor]:
        inputs = self.inputs(op)
        for tensor in dict.fromkeys(inputs):
            self._unlink(tensor, op)
        return inputs

    def _link(self, tensor: Tensor, reader: Op, position: int) -> None:
        tensor.uses.setdefault(reader, []).append(position)
        if producer := tensor.producer:
            nx.MultiDiGraph.add_edge(self, producer, reader, position, tensor=tensor.name, index=tensor.index)
            self._is_out_of_order |= self._place[producer] >= self._place[reader]

    def _unlink(self, tensor: Tensor, reader: Op) -> list[int]:
        positions = tensor.uses.pop(reader)
        for position in positions:
            if tensor.producer and self.has_edge(tensor.producer, reader, position):
                nx.MultiDiGraph.remove_edge(self, tensor.producer, reader, position)
        return positions

    def _label_edges(self, tensor: Tensor) -> None:
        for reader, positions in tensor.uses.items():
            for position in positions:
                if tensor.producer and (data := self.get_edge_data(tensor.producer, reader, position)):
                    dict.update(data, tensor=tensor.name, index=tensor.index)

    def _remove(self, op: Op) -> list[Tensor]:
        self._start_edit()
        inputs = self._disconnect(op)
        nx.MultiDiGraph.remove_node(self, op)
        for tensor in self.outputs(op):
            tensor.producer = None
        return inputs
