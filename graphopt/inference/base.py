"""The inferred shape and type of a tensor, and the functions that infer them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from graphopt.inference.sizes import DynamicDim, Shape, Size, Symbols
from graphopt.mnn.records import BLOB_TYPES, Segment
from graphopt.mnn.scope import scopes, subgraphs_called
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, DataType, Net, Op, OpType, SubGraphProto
from graphopt.mnn.values import Array, segment_values
from graphopt.wire.flatbuf.table import Table, has_unknown

T = TypeVar("T")
P = TypeVar("P", bound=Table)

# Values are followed up to this many elements, which is ample for shapes, axes and paddings.
SMALL = 256
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

# The runtime has no wider types, and holds these in 32 bits.
DTYPES = {
    **dict.fromkeys((DataType.DT_FLOAT, DataType.DT_HALF, DataType.DT_DOUBLE), "float32"),
    **dict.fromkeys((DataType.DT_INT32, DataType.DT_INT64, DataType.DT_BOOL), "int32"),
    **dict.fromkeys((DataType.DT_UINT8, DataType.DT_QUINT8), "uint8"),
    DataType.DT_INT8: "int8",
}


class Fact(NamedTuple):
    """What is known of a tensor, whatever the inputs. None is unknown."""

    dims: Shape | None = None  # in NCHW order for the layout NC4HW4
    dtype: str | None = None
    layout: Layout | None = None
    value: Array | None = None  # an array of objects if some elements are dynamic dimensions

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    @property
    def fixed_dims(self) -> tuple[int, ...] | None:
        is_fixed = self.dims is not None and DynamicDim not in map(type, self.dims)
        return cast("tuple[int, ...]", self.dims) if is_fixed else None

    @property
    def size(self) -> int | None:
        dims = self.fixed_dims
        return None if dims is None else math.prod(dims)

    def has_type_of(self, other: "Fact") -> bool:
        """Whether as much, and the same, is known of both's shape, element type and layout."""
        return (self.dims, self.dtype, self.layout) == (other.dims, other.dtype, other.layout)

    @property
    def constant(self) -> Array | None:
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def channel_axis(self) -> int | None:
        if self.dims is None or self.layout is None or len(self.dims) < 2:
            return None
        return len(self.dims) - 1 if self.layout == Layout.NHWC else 1

    @property
    def channels(self) -> Size | None:
        return self.dims[self.channel_axis] if self.dims and self.channel_axis else None


UNKNOWN = Fact()


class CannotTell(Exception):
    """Nothing can be said of this op's outputs."""


def need(value: T | None) -> T:
    if value is None:
        raise CannotTell
    return value


@dataclass
class Context:
    """What inference knows of a whole model."""

    branches: Mapping[str | None, SubGraphProto] = field(default_factory=dict)
    symbols: Symbols = field(default_factory=Symbols)

    @classmethod
    def of(cls, net: Net) -> "Context":
        """Only the subgraphs that one op calls, so that following calls from the main graph comes to an end."""
        calls = Counter(name for scope in scopes(net) for op in scope.ops for name in subgraphs_called(op))
        return cls({graph.name: graph for graph in net.subgraphs or () if calls[graph.name or ""] == 1})


@dataclass
class Call:
    """An op, with what is inferred of its inputs."""

    op: Op
    inputs: Sequence[Fact]
    context: Context
    limit: int = SMALL  # values are computed for outputs of up to this many elements
    # An op that is still to be written means what arithmetic says. One in a model means what the runtime makes of it,
    # which for overflow, NaN and empty tensors varies with the processor, and so is not folded.
    is_ideal: bool = False

    @property
    def symbols(self) -> Symbols:
        return self.context.symbols

    def main(self, cls: type[P]) -> P:
        return need(self.op.main if isinstance(self.op.main, cls) else None)

    def dims(self, position: int = 0) -> Shape:
        return need(self.inputs[position].dims)

    def sizes(self, position: int) -> list[Size]:
        """An integer input's elements, which may be dynamic."""
        fact = self.inputs[position]
        if fact.dtype != "int32":
            raise CannotTell
        return list(need(fact.value).ravel().tolist())

    def ints(self, position: int) -> list[int]:
        return [need(size if isinstance(size, int) else None) for size in self.sizes(position)]

    def result(
        self, dims: Iterable[Size] | None, compute: Callable[..., Any] | None = None, like: int = 0, **changes: Any
    ) -> Fact:
        """An output with the type and layout of input `like`. `compute` gets the inputs' values, if all are known."""
        fact = Fact(None if dims is None else tuple(dims), self.inputs[like].dtype, self.inputs[like].layout)
        fact = fact._replace(**changes) if changes else fact
        if compute is None or any(given.value is None for given in self.inputs):
            return fact
        return self.with_value(fact, lambda: compute(*(given.value for given in self.inputs)))

    def with_value(self, fact: Fact, compute: Callable[[], Any]) -> Fact:
        shape = fact.fixed_dims
        if shape is None or fact.dtype is None or math.prod(shape) > self.limit:
            return fact
        with np.errstate(all="ignore"), suppress(CannotTell):
            value = np.asarray(compute()).reshape(shape)
            if value.dtype == object and any(isinstance(element, DynamicDim) for element in value.flat):
                return fact._replace(value=value) if fact.dtype == "int32" else fact
            if fact.dtype != "int32" or fits_int32(value):
                return fact._replace(value=value.astype(fact.dtype))
            if self.is_ideal:
                return fact._replace(value=value.astype(np.int64))
        return fact

    def finite(self, values: Array) -> Array:
        if not self.is_ideal and not np.isfinite(values).all():
            raise CannotTell
        return values

    def facts(self) -> list[Fact]:
        """Those of the op's outputs."""
        if self.op.type in INFERENCES and not has_unknown(self.op):
            # All but the first mean a malformed op, or a branch that calls itself, which are not ours to judge.
            with suppress(CannotTell, IndexError, ValueError, ZeroDivisionError, RecursionError):
                found = INFERENCES[self.op.type](self)
                found = found if isinstance(found, list) else [found]
                if len(found) == len(self.op.outputs):
                    return found
        return [UNKNOWN] * len(self.op.outputs)


Inference = Callable[[Call], Fact | list[Fact]]

INFERENCES: dict[OpType, Inference] = {}
PURE_OPS: set[OpType] = set()
"""The ops that we understand, whose outputs follow from their inputs, and that do nothing else."""


def infers(*types: OpType, pure: bool = True) -> Callable[[Inference], Inference]:
    def register(function: Inference) -> Inference:
        INFERENCES.update(dict.fromkeys(types, function))
        PURE_OPS.update(types if pure else ())
        return function

    return register


def fits_int32(values: Array) -> bool:
    return not values.size or bool(values.min() >= INT_MIN and values.max() <= INT_MAX)


def are_integers(values: Array) -> bool:
    """Known ones, of the runtime's int32 type. Only an ideal op gives wider ones."""
    return values.dtype in (np.int32, np.int64)


def if_known(dims: Callable[[], Iterable[Size]]) -> Shape | None:
    """For an output whose type is known even where its shape is not."""
    try:
        return tuple(dims())
    except CannotTell:
        return None


def constant_fact(blob: Blob, limit: int = SMALL) -> Fact:
    fact = Fact(tuple(blob.dims or ()), DTYPES.get(blob.dataType), blob.dataFormat)
    count = math.prod(blob.dims or ())
    # An NC4HW4 constant holds its padding too, in an order that depends on the processor.
    if fact.dtype is None or blob.dataType not in BLOB_TYPES or not 0 <= count <= limit or fact.layout == Layout.NC4HW4:
        return fact
    name, _, itemsize = BLOB_TYPES[blob.dataType]
    data = Segment(blob, name)
    if data.nbytes != count * itemsize or min(blob.dims or [0]) < 0:
        return fact
    value = segment_values(data).read(0, count) if count else np.zeros(0, fact.dtype)
    return fact._replace(value=value.reshape(blob.dims or ()))


@infers(OpType.Const)
def _const(call: Call) -> Fact:
    return constant_fact(call.main(Blob))


@infers(OpType.TrainableParam)
def _trainable(call: Call) -> Fact:
    return constant_fact(call.main(Blob), limit=-1)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise CannotTell
    return axis % rank
