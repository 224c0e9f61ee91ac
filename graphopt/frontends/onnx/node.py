"""One ONNX node as its lowering sees it, and the register of lowerings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import onnx

from graphopt.errors import Refusal
from graphopt.frontends.common.control import Subgraphs
from graphopt.frontends.common.quantization import Quantization
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import constant
from graphopt.mnn.version import Release


class Magnitude(NamedTuple):
    """How large the integers of a tensor get."""

    bound: float
    is_assumed: bool = False  # the bound holds for the usual ids and lengths; only the run will tell
    is_product: bool = False  # of two integers that come from data
    # Ways to use it that do not hold it in 32 bits:
    factors: tuple[Tensor, Tensor] | None = None
    remainder: Callable[[int], Tensor] | None = None


class Value(NamedTuple):
    """A tensor, with what only ONNX knows of it. Whatever is not a float is an integer, and a truth value is 0 or 1."""

    tensor: Tensor
    onnx_type: int = 0
    magnitude: Magnitude | None = None
    is_clamped: bool = False  # holds integers that were cut to 32 bits, which is harmless only as bounds of a slice
    may_be_empty: bool = False  # or, for a small tensor of integers, may hold the length of one that is
    is_fed: bool = False  # computed from the values of an int64 input, which may be of any size
    may_wrap: bool = False  # holds a product of such values, with nothing to show that it is small
    max_length: int | None = None  # of a vector whose length is dynamic
    nan_as_zero: Callable[[], Tensor] | None = None  # a quicker way to the tensor with 0 for each NaN
    items: "Items | None" = None  # of a sequence; `tensor` is then its length


class Items(NamedTuple):
    """The ways in which the tensors of a sequence are known. It has at least one."""

    listed: tuple[Value, ...] | None = None
    pick: Callable[[Tensor], Value] | None = None  # by a position that is not negative
    rows: Value | None = None  # all of them, stacked


class Surroundings(Protocol):
    """What a lowering may ask of the graph around its node."""

    @property
    def min_runtime(self) -> Release:
        """The oldest release that must run the result."""

    def tensor(self, proto: onnx.TensorProto) -> Value: ...

    def expand(self, node: "Node") -> list[Value | None]:
        """Lower the function that ONNX defines the node's op by."""

    def branch(self, graph: onnx.GraphProto, arguments: Sequence[Value] = ()) -> list[Value]:
        """Lower a graph that can see this one's tensors."""

    def remember(self, quantization: Quantization) -> None:
        """Keep the scales and zero points of some weights, so that they can be stored quantized again."""

    def readers(self, name: str) -> set[str]:
        """The ops that read a tensor. The empty name stands for the graph's outputs."""

    def shows_rounding(self, name: str) -> bool:
        """Whether a tensor is cast or compared as it is, so that its exact value counts."""

    @property
    def subgraphs(self) -> Subgraphs: ...

    def inside(self) -> "Surroundings":
        """Those of the subgraph that is being built."""


Build = Callable[[Surroundings, list[Tensor]], Sequence[Value]]
"""Gets the subgraph's surroundings and its parameters, and returns its results."""


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    values: list[Value | None]
    context: Surroundings
    # An attribute that no lowering asked for may change the result, so the node is then refused.
    unread: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.unread = {attribute.name for attribute in self.proto.attribute}

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def name(self) -> str:
        return self.proto.name or next(filter(None, self.proto.output))

    @property
    def operands(self) -> list[Tensor]:
        return [value.tensor for value in self.values if value]

    def value(self, position: int) -> Value:
        value = self.values[position] if position < len(self.values) else None
        if value is None:
            raise Refusal(f"it lacks input {position}")
        return value

    def __getitem__(self, position: int) -> Tensor:
        return self.value(position).tensor

    def optional(self, position: int) -> Tensor | None:
        return self[position] if any(self.values[position : position + 1]) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        for attribute in self.proto.attribute:
            if attribute.name == name:
                return _text(onnx.helper.get_attribute_value(attribute))
        return default

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must be one of `supported`, of which the first is ONNX's default."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise Refusal(f"{name}={value} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def ints(self, name: str, position: int) -> list[int] | None:
        """Constants that older opsets give as an attribute, and newer ones as an input."""
        value = self.optional(position)
        return self.attribute(name) if value is None else value.ints(name)

    def given(self, name: str, position: int) -> Tensor | None:
        """The same, as a tensor."""
        numbers = self.attribute(name)
        return self.optional(position) if numbers is None else constant(numbers)

    def wants(self, position: int) -> bool:
        """Whether anything reads an output."""
        return position < len(self.proto.output) and bool(self.context.readers(self.proto.output[position]))


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(element) for element in value]
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


Lowered = Sequence[Tensor | Value | None]
Lower = Callable[[Node], Tensor | Lowered]


class Lowering(NamedTuple):
    lower: Lower
    limits: str  # for the manual


LOWERINGS: dict[str, Lowering] = {}  # by op, after its domain and a dot if it has one


AnyLower = TypeVar("AnyLower", bound=Lower)


def lowers(*ops: str, limits: str = "") -> Callable[[AnyLower], AnyLower]:
    def register(lower: AnyLower) -> AnyLower:
        assert LOWERINGS.keys().isdisjoint(ops), f"one of {ops} has a lowering already"
        LOWERINGS.update(dict.fromkeys(ops, Lowering(lower, limits)))
        return lower

    return register
