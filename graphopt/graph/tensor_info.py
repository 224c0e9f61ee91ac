"""What is known of a tensor's shape, type and value, wherever the tensor is."""

from typing import Any

from graphopt.errors import Refusal
from graphopt.inference import Fact
from graphopt.inference.sizes import Shape, Size
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload


class TensorInfo:
    """`shape`, `dtype` and `layout` are None where unknown. `dims`, `rank` and the like refuse instead."""

    __slots__ = ()

    @property
    def fact(self) -> Fact:
        """Its inferred shape, type and layout."""
        raise NotImplementedError

    @property
    def constant(self) -> Array | None:
        raise NotImplementedError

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
        """Those of a small integer tensor, such as a shape, if each is known as a number or as a dynamic dimension."""
        value = None if self.is_float else self.fact.value
        return None if value is None else list(value.ravel().tolist())

    def ints(self, what: str) -> list[int]:
        if not self.is_constant:
            raise Refusal(f"its input '{what}' is not constant")
        return [int(item) for item in self.array.flat]
