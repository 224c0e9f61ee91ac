"""A TFLite tensor's value, held with its axes in whatever order its producer left them.

TFLite's images are NHWC, and MNN's convolutions take NCHW. A transpose is made only when an op asks for another order.
"""

from collections.abc import Sequence

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import permute, reshape, unsqueeze
from graphopt.graph.ops.builder import builder, constant
from graphopt.graph.ops.constants import Constant

Order = tuple[int, ...]  # for each axis of a held tensor, which of TFLite's axes it is


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


class Value:
    def __init__(self, held: Tensor, order: Sequence[int] | None = None) -> None:
        self._held = held
        self.order = None if order is None or list(order) == sorted(order) else tuple(order)  # None is TFLite's own
        self._copies: dict[tuple[object, Order], Tensor] = {}

    @property
    def held(self) -> Tensor:
        return self._held

    @property
    def tensor(self) -> Tensor:
        """With the axes as TFLite has them."""
        return self.held if self.order is None else self.in_order(range(len(self.order)))

    def in_order(self, order: Sequence[int]) -> Tensor:
        """A tensor of a lower rank first gets leading axes, as in broadcasting."""
        key = builder().graph, tuple(order)
        if key not in self._copies:
            extra = len(order) - self.held.rank
            own = [*range(extra), *(axis + extra for axis in self.order or range(self.held.rank))]
            self._copies[key] = _permuted(unsqueeze(self.held, range(extra)), [own.index(axis) for axis in order])
        return self._copies[key]

    def transposed(self, permutation: Sequence[int]) -> "Value":
        """As by TFLite's TRANSPOSE. No op is added."""
        return Value(self.held, [list(permutation).index(axis) for axis in self.order or range(self.held.rank)])


class Opaque(Value):
    """A value that is no tensor in MNN. An op that does not know its kind is refused."""

    what = ""

    def __init__(self) -> None:
        self.order, self._copies = None, {}

    @property
    def held(self) -> Tensor:
        raise Refusal(f"MNN cannot hold {self.what}")


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x
    moved, dims = [axis for axis in order if x.dims[axis] != 1], [x.dims[axis] for axis in order]
    lengths = [dim if isinstance(dim, int) else -1 for dim in dims]
    if moved == sorted(moved) and lengths.count(-1) <= 1 and 0 not in lengths:  # the elements keep their order
        return reshape(x, lengths).assume(dims=tuple(dims))
    if isinstance(x, Constant):  # the builder would not fold a large one
        return constant(x.array.transpose(order))
    return permute(x, order)
