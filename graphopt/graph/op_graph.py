"""A model's ops and tensors as a graph, with the edits that keep it sound. Passes, ours and users', work on this."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from graphopt.errors import OptionError, PassError
from graphopt.graph.shared_state import SharedState
from graphopt.graph.tensor_info import TensorInfo
from graphopt.inference import PURE_OPS, Fact, constant_fact
from graphopt.inference.data_flow import ops_on_data, writes_data
from graphopt.inference.facts import Facts, input_facts
from graphopt.mnn.int8 import tensors_with_quant_info
from graphopt.mnn.records import blob_of
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, Op, OpType
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Table, has_unknown

Operand: TypeAlias = "Tensor | int | float"

_MAX_CONSTANT = 1 << 16


class OpBuilder(Protocol):
    """What tensors and graphs need of ops/builder.py, which is built on them."""

    def binary(self, operation: str, a: Operand, b: Operand) -> Tensor: ...
    def place(self, x: Tensor) -> Tensor: ...
    def replace(self, op: Op, result: Tensor) -> None: ...


OPEN_BUILDER: ContextVar[OpBuilder] = ContextVar("builder")


def open_builder() -> OpBuilder:
    if (builder := OPEN_BUILDER.get(None)) is None:
        raise OptionError("arithmetic on tensors, and `replace`, work only inside a rule; elsewhere, use add_op")
    return builder


class Tensor(TensorInfo):
    """One tensor of a graph. It serves wherever its number does. Inside a rule, its operators add ops."""

    __slots__ = ("graph", "index", "is_data", "is_exposed", "is_quantized", "producer", "uses")

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph = graph
        self.index = index  # its number in the model's tables
        self.producer: Op | None = None
        self.uses: dict[Op, list[int]] = {}  # each op that reads it, and at which positions
        self.is_exposed = False  # it is read from outside the graph, and so must keep its name and its value
        self.is_quantized = False  # it has an int8 scale and zero point, or may inherit them
        self.is_data = True  # it may depend on the values of the inputs; see data_flow.py

    def __index__(self) -> int:
        return self.index

    def __repr__(self) -> str:
        return f"<Tensor '{self.name}'>"

    # Its place in the graph

    @property
    def name(self) -> str:
        return self.graph.scope.tensor_names[self.index]

    @property
    def readers(self) -> list[Op]:
        return list(self.uses)

    @property
    def is_used(self) -> bool:
        return bool(self.uses) or self.is_exposed

    @property
    def definition(self) -> Op | None:
        """Its producer, if that writes nothing else and may be edited."""
        op = self.producer
        return op if op and len(op.outputs) == 1 and self.graph.is_editable(op) else None

    @property
    def operands(self) -> list[Tensor]:
        """The inputs of its producer."""
        return self.graph.inputs(self.producer) if self.producer else []

    @property
    def sole_producer(self) -> Op | None:
        """Its definition, if only one op uses the tensor."""
        return self.definition if len(self.uses) == 1 and not self.is_exposed else None

    @property
    def sole_reader(self) -> Op | None:
        reader = next(iter(self.uses)) if len(self.uses) == 1 and not self.is_exposed else None
        return reader if reader and self.graph.is_editable(reader) else None

    # Its type and value

    @property
    def fact(self) -> Fact:
        return self.graph.facts.of(self.index)

    def assume(self, **known: Any) -> Tensor:
        """Take as known what inference could not tell, by the names of a Fact's fields."""
        self.graph.facts.set(self.index, self.fact._replace(**known))
        return self

    @property
    def constant(self) -> Array | None:
        """Its value, if that is fixed and has at most 65,536 elements."""
        value, op = self.fact.constant, self.producer
        if value is None and op and op.type == OpType.Const and isinstance(op.main, Blob) and self.definition:
            return constant_fact(op.main, _MAX_CONSTANT).value
        return value

    # Arithmetic

    def __add__(self, other: Operand) -> Tensor:
        return self if other == 0 else open_builder().binary("ADD", self, other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Tensor:
        return self if other == 0 else open_builder().binary("SUB", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return open_builder().binary("SUB", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        """On x86, MNN multiplies integers as float32. `exact_product` is for results above 2^24."""
        return self if other == 1 else open_builder().binary("MUL", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Tensor:
        """Integers are rounded towards zero."""
        return self if other == 1 else open_builder().binary("REALDIV", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return open_builder().binary("REALDIV", other, self)

    def __mod__(self, other: Operand) -> Tensor:
        """Of integers, with the divisor's sign. Of floats, with the dividend's."""
        return open_builder().binary("MOD", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return open_builder().binary("GREATER", other, self)  # MNN's LESS is wrong for floats on x86

    def __le__(self, other: Operand) -> Tensor:
        return open_builder().binary("LESS_EQUAL", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return open_builder().binary("GREATER", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return open_builder().binary("GREATER_EQUAL", self, other)


class Graph:
    """The ops of the main graph, or of one subgraph. They are the model's own `Op` tables.

    A method that takes a tensor takes its number or its `Tensor`. No edit may change a tensor's shape or layout.
    """

    name: str
    program: SharedState
    scope: Scope
    facts: Facts
    results: list[Tensor]  # what it returns
    _tensors: list[Tensor]
    _is_edited = False  # since the list of ops was last written
    _may_have_gaps = False  # in the numbers of the tensors

    @classmethod
    def of(cls, scope: Scope, program: SharedState) -> Self:
        graph = cls()
        graph.program, graph.scope = program, scope
        graph._read_tables()
        return graph

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops)

    def __contains__(self, op: object) -> bool:
        return op in self._ops

    def __len__(self) -> int:
        return len(self._ops)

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

    def is_editable(self, op: Op) -> bool:
        """False for an op that we do not fully know, or whose int8 scales a change could make wrong."""
        if op.type not in PURE_OPS or has_unknown(op) or not op.outputIndexes or op.main in self.program.opaque:
            return False
        if not self._has_grids:
            return True
        touched = op.outputs if op.type in READ_ONLY_SHAPES else (*op.inputs, *op.outputs)
        return not any(self._tensors[index].is_quantized for index in touched)

    def ops_in_order(self) -> list[Op]:
        """Every op after those that it reads from, and otherwise as near its old place as can be."""
        ops = self._sorted_topologically() if self._is_out_of_order else sorted(self._ops, key=self._place.__getitem__)
        self._set_order(ops)
        return ops

    def needed_for(self, tensors: Iterable[Tensor], given: Collection[Tensor] = ()) -> set[Op]:
        """The ops that compute `tensors`, when those `given` are known already."""
        known, needed = set(given), set[Op]()
        waiting = [x.producer for x in tensors if x not in known]
        while waiting:
            if (op := waiting.pop()) and op not in needed:
                needed.add(op)
                waiting += [self._writer(x, op) for x in self.inputs(op) if x not in known]
        return needed

    # Editing

    def add_op(
        self, kind: OpType, inputs: Sequence[SupportsIndex], main: Table | None = None, *, near: Op, **fields: Any
    ) -> int:
        """Add an op with one new output, named after the op `near` and placed beside it. Returns that tensor."""
        inputs, name = list(map(self.tensor, inputs)), self.name_after(self.output(near), kind.name)
        return self.insert(Op(type=kind, main=main, **fields), inputs, [name], near)[0].index

    def add_constant(self, value: ArrayLike, *, near: Op, layout: Layout = Layout.NCHW) -> int:
        """Floats are stored as float32, and other numbers as int32."""
        array = np.asarray(value)
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        blob = blob_of(Payload.of(array, dtype), dtype, array.shape, layout)
        return self.add_op(OpType.Const, [], blob, near=near, defaultDimentionFormat=Layout.NCHW)

    def insert(self, op: Op, inputs: Sequence[SupportsIndex], names: Sequence[str], near: Op | None) -> list[Tensor]:
        """Add an op with a new tensor of each name. It stands just before `near`, or else last."""
        self._start_edit()
        outputs = [self.new_tensor(name) for name in names]
        op.name, op.outputIndexes = names[0], [tensor.index for tensor in outputs]
        is_data = writes_data(op, any(self._tensors[x].is_data for x in inputs))
        for tensor in outputs:
            tensor.producer, tensor.is_data = op, is_data
        self._add_op(op)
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
        self._relabel(tensor)

    def rewrite(self, op: Op, kind: OpType, inputs: Sequence[SupportsIndex], main: Table | None) -> None:
        """Make `op` another op that gives the same outputs."""
        self.set_inputs(op, inputs)
        op.type, op.main = kind, main

    def replace(self, op: Op, result: Tensor) -> None:
        """Inside a rule, have `op` compute `result`, a tensor that equals its output."""
        open_builder().replace(op, result)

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
        uses = {reader: self._unlink(tensor, reader) for reader in tensor.readers}
        source.outputs[source.outputs.index(tensor.index)], op.outputIndexes = inner.index, [tensor.index]
        inner.producer, inner.is_data, tensor.producer = source, tensor.is_data, op
        self.facts.set(inner.index, fact)
        self._connect(op, [inner])
        for reader, positions in uses.items():
            for position in positions:
                self._link(tensor, reader, position)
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

    # Keeping in step with the tables. Edits change the ops at once; only their list waits until it is asked for.

    def write_tables(self) -> None:
        if not self._is_edited:
            return
        if self.scope.ops != self._listed:
            raise OptionError("the list of ops was changed while its graph had edits; ask for `model.net` after them")
        ops = self.ops_in_order()
        self.scope.set_ops(ops, [tensor.index for tensor in self.results])
        self._list_in_order(ops)
        self._remember_tables()

    def compact(self) -> None:
        """Drop the tensors that edits have left unused. The numbers of the rest change."""
        self.write_tables()
        if self._may_have_gaps:
            self._tensors = [self._tensors[old] for old in self.scope.drop_unused_tensors()]
            for index, tensor in enumerate(self._tensors):
                if tensor.index != index:
                    tensor.index = index
                    self._relabel(tensor)
            self._may_have_gaps = False
            self._remember_tables()
        self.forget_facts()

    def follow_tables(self) -> None:
        """Take up whatever has been done to the tables directly."""
        self.write_tables()
        if self._wiring() != self._remembered:
            self._read_tables()

    def forget_facts(self) -> None:
        is_main = self.scope.name is None  # what a subgraph declares of its inputs is not true
        self.facts = Facts(self.producer, self.program.context)
        self.facts.start_from(input_facts(self.scope) if is_main else {})

    def _read_tables(self) -> None:
        self._clear()
        scope, self.name = self.scope, self.scope.name or ""
        self._tensors = [Tensor(self, index) for index in range(len(scope.tensor_names))]
        self._names, self._clock = set(scope.tensor_names), itertools.count()
        self._set_order(scope.ops)
        for op in scope.ops:
            self._add_op(op)
        # An op may stand before its input's writer. If several ops write a tensor, it reads the latest so far.
        for op in reversed(scope.ops):
            for tensor in self.outputs(op):
                tensor.producer = op
        for op in scope.ops:
            for position, tensor in enumerate(self.inputs(op)):
                self._link(tensor, op, position)
            for tensor in self.outputs(op):
                if tensor.producer and tensor.producer is not op:
                    for reader in tensor.uses:
                        self._earlier_writers.setdefault((tensor, reader), tensor.producer)
                tensor.producer = op
        for op in set(scope.ops).difference(ops_on_data(scope.ops)):
            for tensor in self.outputs(op):
                tensor.is_data = False
        self.results = [self._tensors[index] for index in scope.outputs()]
        for tensor in (*self.results, *map(self.tensor, self.program.read_by_name(scope))):
            tensor.is_exposed = True
        self.forget_facts()
        self._remember_tables()
        self.find_grids()

    def find_grids(self) -> None:
        self.write_tables()
        for index in (grids := tensors_with_quant_info(self.scope)):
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

    def _sorted_topologically(self) -> list[Op]:
        """Of the ops whose inputs are all written, take the one with the first place, again and again."""
        writers = {op: {self._writer(x, op) for x in self.inputs(op)} - {None} for op in self._ops}
        ready = [(self._place[op], op) for op in self._ops if not writers[op]]  # no two have the same place
        heapq.heapify(ready)
        ops = []
        while ready:
            _, op = heapq.heappop(ready)
            ops.append(op)
            for reader in (reader for y in self.outputs(op) for reader in y.uses if op in writers[reader]):
                writers[reader].remove(op)
                if not writers[reader]:
                    heapq.heappush(ready, (self._place[reader], reader))
        if len(ops) < len(self._ops):
            op, seen = next(op for op in self._ops if writers[op]), set()
            while op not in seen:  # going back from an op that waits must lead into the cycle
                seen.add(op)
                op = min(filter(None, writers[op]), key=self._place.__getitem__)
            raise PassError(f"the edits made a cycle through the op '{op.name}'")
        return ops

    def _writer(self, tensor: Tensor, reader: Op) -> Op | None:
        """The op whose result `reader` gets. That is the producer, unless several ops write the tensor."""
        return self._earlier_writers.get((tensor, reader), tensor.producer)

    def _connect(self, op: Op, inputs: Sequence[SupportsIndex]) -> None:
        op.inputIndexes = [self._tensors[tensor].index for tensor in inputs] or None
        for position, tensor in enumerate(self.inputs(op)):
            self._link(tensor, op, position)

    def _disconnect(self, op: Op) -> list[Tensor]:
        inputs = self.inputs(op)
        for tensor in dict.fromkeys(inputs):
            self._unlink(tensor, op)
        return inputs

    def _remove(self, op: Op) -> list[Tensor]:
        self._start_edit()
        inputs = self._disconnect(op)
        self._drop_op(op)
        for tensor in self.outputs(op):
            tensor.producer = None
        return inputs

    # The steps that every edit is made of. The networkx graph extends them, to keep its nodes and edges in step.

    def _clear(self) -> None:
        self._ops: dict[Op, None] = {}
        self._earlier_writers: dict[tuple[Tensor, Op], Op] = {}

    def _add_op(self, op: Op) -> None:
        self._ops[op] = None

    def _drop_op(self, op: Op) -> None:
        del self._ops[op]
        if self._earlier_writers:
            self._earlier_writers = {read: writer for read, writer in self._earlier_writers.items() if writer is not op}

    def _list_in_order(self, ops: Sequence[Op]) -> None:
        self._ops = dict.fromkeys(ops)

    def _link(self, tensor: Tensor, reader: Op, position: int) -> None:
        tensor.uses.setdefault(reader, []).append(position)
        if tensor.producer and self._place[tensor.producer] >= self._place[reader]:
            self._is_out_of_order = True

    def _unlink(self, tensor: Tensor, reader: Op) -> list[int]:
        self._earlier_writers.pop((tensor, reader), None)
        return tensor.uses.pop(reader)

    def _relabel(self, tensor: Tensor) -> None:
        """Its name or its number has changed."""
