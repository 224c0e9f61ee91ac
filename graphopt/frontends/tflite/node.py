"""One op, as its lowering sees it, and the table of lowerings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.conversion import Conversion
from graphopt.frontends.tflite.tables import ActivationFunctionType as Activation
from graphopt.frontends.tflite.value import Order, Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import between, rectified
from graphopt.graph.ops.arrange import squeeze
from graphopt.graph.ops.builder import constant
from graphopt.wire.flatbuf.table import Table, unknown_fields

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound=Table)


class Node:
    def __init__(self, conversion: Conversion, graph: t.SubGraph, op: t.Operator, read: Callable[[int], Value]):
        self.conversion, self.graph, self.table = conversion, graph, op
        self.op = conversion.model.kind_of(op)
        self.inputs, self.outputs = op.inputs or [], op.outputs or []  # the numbers of the tensors
        self.order: Order | None = None  # of the axes of the operands and the results, if it is not TFLite's
        self._read = read

    # Operands

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] != -1

    def info(self, position: int) -> t.TensorDef:
        """What the file says of an input."""
        return (self.graph.tensors or [])[self._number(position)]

    def output_info(self, position: int = 0) -> t.TensorDef:
        return (self.graph.tensors or [])[self.outputs[position]]

    def value(self, position: int) -> Value:
        return self._read(self._number(position))

    def __getitem__(self, position: int) -> Tensor:
        """An input, with its axes as TFLite has them."""
        return self.value(position).tensor

    def optional(self, position: int) -> Tensor | None:
        return self[position] if self.has(position) else None

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(len(self.inputs))]

    def _number(self, position: int) -> int:
        if not self.has(position):
            raise Refusal(f"it lacks its input {position}")
        return self.inputs[position]

    # Working in another order of the axes. The tensors that the lowering returns are taken to be in that order too.

    def as_held(self, *positions: int) -> list[Tensor]:
        """These inputs, all in the order in which one of them is held. They may broadcast against each other."""
        values = [self.value(position) for position in positions]
        if all(value.held.shape is not None for value in values):
            rank = max(value.held.rank for value in values)
            orders = (value.order for value in values if not value.held.is_constant)
            self.order = next((order for order in orders if order and len(order) == rank), None)
        if self.order is None:
            return [value.tensor for value in values]
        return [value.in_order(self.order) if value.held.rank else value.held for value in values]

    def in_order(self, position: int, order: Order) -> Tensor:
        if self.value(position).held.rank != len(order):
            raise Refusal(f"its input does not have {len(order)} dimensions")
        self.order = order
        return self.value(position).in_order(order)

    def axis(self, axis: int) -> int:
        """Where one of TFLite's axes is now."""
        return axis if self.order is None else self.order.index(range(len(self.order))[axis])

    def per_axis(self, items: Sequence[T]) -> list[T]:
        """Reorder a list that has an item for each of TFLite's axes."""
        return list(items) if self.order is None else [items[axis] for axis in self.order]

    def without_axes(self, x: Tensor, axes: Sequence[int]) -> Value:
        """Drop axes of length 1, which are counted as `x` is held."""
        if self.order is None:
            return Value(squeeze(x, axes))
        dropped = {x.axis(axis) for axis in axes}
        kept = [axis for place, axis in enumerate(self.order) if place not in dropped]
        return Value(squeeze(x, sorted(dropped)), [sorted(kept).index(axis) for axis in kept])

    # Options

    def options(self, kind: type[OptionsT]) -> OptionsT:
        """Those of a builtin op, or the defaults if it has none."""
        for table in (self.table.builtin_options, self.table.builtin_options_2):
            if isinstance(table, kind):
                if unknown_fields(table):
                    raise Refusal("it has an option that is newer than this release of graphopt")
                return table
        return kind()

    @property
    def custom_options(self) -> bytes:
        return self.table.custom_options.read() if self.table.custom_options else b""


def activated(x: Tensor, activation: Activation) -> Tensor:
    """Apply an op's fused activation."""
    if activation == Activation.NONE:
        return x
    if activation == Activation.RELU:
        return rectified(x)
    if activation in (Activation.RELU6, Activation.RELU_N1_TO_1):
        low, high = (0, 6) if activation == Activation.RELU6 else (-1, 1)
        return between(x, constant(low, x.is_float), constant(high, x.is_float))
    # LiteRT's kernels either ignore the others or fail on them.
    raise Refusal(f"it has the fused activation {activation.name}")


Result = Tensor | Value
Lower = Callable[[Node], Result | Sequence[Result]]


class Lowering(NamedTuple):
    lower: Lower
    limits: str  # for the manual


LOWERINGS: dict[str, Lowering] = {}


def lowers(*kinds: str, limits: str = "") -> Callable[[Callable[[Node], T]], Callable[[Node], T]]:
    """Register a function for these builtin or custom ops. It returns a result for each output."""

    def register(lower: Callable[[Node], T]) -> Callable[[Node], T]:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(cast(Lower, lower), limits)))
        return lower

    return register
