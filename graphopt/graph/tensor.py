"""The handle by which the importer, the passes and the builder know a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from graphopt.errors import Refusal
from graphopt.graph.inference import Fact, constant_fact
from graphopt.graph.sizes import Shape, Size
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, Op, OpType
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload

if TYPE_CHECKING:
    from graphopt.graph.op_graph import Graph

Operand: TypeAlias = "Tensor | int | float"

_MAX_CONSTANT = 1 << 16


class Tensor:
    """One for each tensor of a graph. The operators add ops, through the `Builder` that is open.

    `shape`, `dtype` and `layout` are None where unknown. `dims`, `rank` and the like refuse instead.
    """

    __slots__ = ("graph", "index", "is_data", "is_exposed", "is_quantized", "producer", "uses")

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph = graph
        self.index = index  # its number in the model's tables
        self.producer: Op | None = None
        self.uses: dict[Op, list[int]] = {}  # each op that reads it, and at which positions
        self.is_exposed = False  # it is read from outside the graph, and so must keep its name and its value
        self.is_quantized = False  # it has an int8 grid, or may inherit one
        self.is_data = True  # if not, it follows from shapes and constants, and MNN computes it on the CPU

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

    # Its type

    @property
    def fact(self) -> Fact:
        return self.graph.facts.of(self.index)

    def assume(self, **known: Any) -> Tensor:
        """Take as known what inference could not tell, by the names of a Fact's fields."""
        self.graph.facts.set(self.index, self.fact._replace(**known))
        return self

    @property
    def shape(self) -> Shape | None:
        return self.fact.dims

    @property
    def dtype(self) -> str | None:
        return self.fact.dtype

    @property
    def layout(self) -> Layout | None:
        return self.fact.layout

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def size(self) -> int | None:
        return self.fact.size

    @property
    def dims(self) -> Shape:
        if (shape := self.shape) is None:
            raise Refusal("the rank of one of its tensors cannot be inferred")
        return shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def fixed_dims(self, what: str = "operand") -> list[int]:
        if (dims := self.fact.fixed_dims) is None:
            raise Refusal(f"the shape of its {what} is not fixed")
        return list(dims)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Refusal(f"the axis {axis} is out of range for rank {self.rank}")
        return axis % self.rank

    # Its values

    @property
    def constant(self) -> Array | None:
        """Its value, if that is fixed and has at most 65,536 elements."""
        value, op = self.fact.constant, self.producer
        if value is None and op and op.type == OpType.Const and isinstance(op.main, Blob) and self.definition:
            return constant_fact(op.main, _MAX_CONSTANT).value
        return value

    @property
    def is_constant(self) -> bool:
        return self.constant is not None

    @property
    def array(self) -> Array:
        """A constant's value."""
        value = self.constant
        assert value is not None
        return value

    @property
    def payload(self) -> Payload:
        """A constant's bytes."""
        return Payload.of(self.array, self.array.dtype)

    @property
    def number(self) -> Any:
        """The one element of a constant, or else None."""
        value = self.fact.constant
        return value.item() if value is not None and value.size == 1 else None

    @property
    def elements(self) -> list[Size] | None:
        """Those of a small integer tensor, such as a shape, if each is known as a number or as an open size."""
        value = None if self.is_float else self.fact.value
        return None if value is None else list(value.ravel().tolist())

    def ints(self, what: str) -> list[int]:
        if not self.is_constant:
            raise Refusal(f"its input '{what}' is not constant")
        return [int(item) for item in self.array.flat]

    # Arithmetic

    def __add__(self, other: Operand) -> Tensor:
        return self if other == 0 else _binary("ADD", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if other == 0 else _binary("SUB", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return _binary("SUB", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        """On x86, MNN multiplies integers as float32. `exact_product` is for results above 2^24."""
        return self if other == 1 else _binary("MUL", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        """Integers are rounded towards zero."""
        return self if other == 1 else _binary("REALDIV", self, other)

    def __mod__(self, other: Operand) -> Tensor:
        """Of integers, with the divisor's sign. Of floats, with the dividend's."""
        return _binary("MOD", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return _binary("GREATER", other, self)  # MNN's LESS is wrong for floats on x86

    def __le__(self, other: Operand) -> Tensor:
        return _binary("LESS_EQUAL", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _binary("GREATER", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return _binary("GREATER_EQUAL", self, other)


def _binary(operation: str, a: Operand, b: Operand) -> Tensor:
    from graphopt.graph.ops.builder import binary  # which needs this module

    return binary(operation, a, b)
