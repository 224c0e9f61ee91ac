"""The builder, which infers each new op's outputs, and folds it if they are known.

So one function serves operands that are known now and those that are known only at run time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from graphopt.graph.op_graph import OPEN_BUILDER, Graph, Operand, Tensor, open_builder
from graphopt.graph.ops.constants import Constant
from graphopt.inference import Call, Fact
from graphopt.inference.base import SMALL
from graphopt.inference.elementwise import COMPARISONS, broadcast
from graphopt.inference.sizes import Shape
from graphopt.mnn.records import blob_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, Op, OpType
from graphopt.storage.payload import Memory
from graphopt.wire.flatbuf.table import Table

_FOLDED_ELEMENTS = 1 << 22
_GROWN_ELEMENTS = 1 << 14  # a constant may grow to this; a larger result is cheaper to compute than to store
_BYTES_IN_MEMORY = 1 << 14


class Builder:
    """While it is open, new ops go into `graph`: at the end, or where `move_to` says. Those left unused go again."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._near: Op | None = None
        self._placed: dict[Hashable, Tensor] = {}
        self._made: dict[Tensor, None] = {}

    def __enter__(self) -> Self:
        self._token = OPEN_BUILDER.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        OPEN_BUILDER.reset(self._token)
        self.graph.prune(self._made)

    def move_to(self, op: Op) -> None:
        """New ops are to stand before this one, and be named after it."""
        self._near, self._placed = op, {}

    def name_for(self, op: Op) -> str:
        assert self._near is not None
        return self.graph.name_after(self.graph.output(self._near), op.type.name)

    def place(self, x: Tensor) -> Tensor:
        """`x` as a tensor of the graph."""
        if not isinstance(x, Constant):
            return x
        key = (x.dtype, x.shape, x.payload.read()) if (x.size or 0) <= SMALL else x
        if key not in self._placed:
            blob = blob_of(x.payload, x.dtype, x.fixed_dims())
            (self._placed[key],) = self.add(_op(OpType.Const, blob), [], [x.fact], x.label)
        return self._placed[key]

    def add(self, op: Op, inputs: Sequence[Tensor], facts: Sequence[Fact], name: str | None = None) -> list[Tensor]:
        """Add the op as it is."""
        placed = [self.place(x) for x in inputs]
        first = name or self.name_for(op)
        outputs = self.graph.insert(op, placed, [first, *(f"{first}:{n}" for n in range(1, len(facts)))], self._near)
        for tensor, fact in zip(outputs, facts, strict=True):
            self.graph.facts.set(tensor.index, fact)
            self._made[tensor] = None
        return outputs

    def emit(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        facts = self.infer(op, [x.fact for x in inputs])
        constants = [x for x in inputs if isinstance(x, Constant)]
        if len(constants) == len(inputs) and facts[0].value is None:
            given = sum(x.size or 0 for x in inputs)
            if given <= _FOLDED_ELEMENTS:
                facts = self.infer(op, [x.fact_up_to(given) for x in constants], max(given, _GROWN_ELEMENTS))
        values = [np.zeros(fact.fixed_dims or ()) if fact.size == 0 else fact.constant for fact in facts]
        is_plain = all(fact.dtype in ("float32", "int32") and fact.layout == Layout.NCHW for fact in facts)
        if all(value is not None for value in values) and (is_plain or facts[0].size == 0):
            return [constant(np.asarray(v), fact.dtype == "float32") for v, fact in zip(values, facts, strict=True)]
        return self.add(op, inputs, facts)

    def infer(self, op: Op, inputs: Sequence[Fact], limit: int = SMALL) -> list[Fact]:
        return Call(op, inputs, self.graph.facts.context, limit, is_ideal=True).facts()

    def binary(self, operation: str, a: Operand, b: Operand) -> Tensor:
        return binary(operation, a, b)

    def replace(self, op: Op, result: Tensor) -> None:
        """Have `op` compute `result`, which equals its output. It takes the place of the last op that was added."""
        if result in self._made and (last := result.producer) and len(last.outputs) == 1 and not result.is_used:
            op.defaultDimentionFormat = last.defaultDimentionFormat
            self.graph.rewrite(op, last.type, result.operands, last.main)
            self.graph.prune([result])
        else:
            self.graph.rewrite(op, OpType.Identity, [result], None)


def _op(kind: OpType, main: Table | None, outputs: int = 1) -> Op:
    op = Op(type=kind, outputIndexes=[0] * outputs, defaultDimentionFormat=Layout.NCHW)
    if main:
        op.main = main
    return op


def builder() -> Builder:
    """The one that is open."""
    return cast(Builder, open_builder())


def emit_several(kind: OpType, inputs: Sequence[Tensor], main: Table | None, outputs: int) -> list[Tensor]:
    return builder().emit(_op(kind, main, outputs), inputs)


def emit(kind: OpType, inputs: Sequence[Tensor], main: Table | None = None) -> Tensor:
    return emit_several(kind, inputs, main, 1)[0]


def declare(kind: OpType, inputs: Sequence[Tensor], main: Table | None, facts: Sequence[Fact]) -> list[Tensor]:
    """An op of whose outputs the caller knows more than inference can."""
    return builder().add(_op(kind, main), inputs, facts)


def inferred(kind: OpType, inputs: Sequence[Tensor], main: Table | None = None) -> Fact:
    """The type of what the op would give. Nothing is added."""
    return builder().infer(_op(kind, main), [x.fact for x in inputs], limit=-1)[0]


def constant(values: ArrayLike, is_float: bool | None = None) -> Tensor:
    array = np.asarray(values)
    array = array.astype(np.float32 if (array.dtype.kind == "f" if is_float is None else is_float) else np.int64)
    data, spill = array.tobytes(), builder().graph.program.spill
    stored = Memory(data) if len(data) <= _BYTES_IN_MEMORY else spill.store([data])
    return Constant(stored, array.dtype.name, array.shape, spill)


def integers(values: Sequence[int]) -> Tensor:
    return constant(values, is_float=False)


def as_tensors(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """A plain number takes the type of the other operand."""
    is_float = next((x.is_float for x in (a, b) if isinstance(x, Tensor) and x.dtype), None)
    first, second = (x if isinstance(x, Tensor) else constant(x, is_float) for x in (a, b))
    return first, second


def broadcast_shape(*shapes: Shape | None) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    return tuple(broadcast(builder().graph.facts.context.symbols, known)) if len(known) == len(shapes) else None


def stretched(x: Tensor, other: Tensor) -> Tensor:
    """`x` broadcast against `other`."""
    if x is other or (x.shape is not None and broadcast_shape(x.shape, other.shape) == x.shape):
        return x
    return emit(OpType.BroadcastTo, [x, emit(OpType.Shape, [other])])


def binary(operation: str, a: Operand, b: Operand) -> Tensor:
    (a, b), main = as_tensors(a, b), BinaryOp(opType=BinaryOpOperation[operation])
    if a.is_float and main.opType in COMPARISONS and 1 not in (a.size, b.size):
        # MNN may compare the bits of floats that it has to broadcast, as if they were integers.
        a, b = stretched(a, b), stretched(b, a)
    return emit(OpType.BinaryOp, [a, b], main)
