"""What a lowering computes with: tensors that MNN ops make, and constants.

An op on small constants gives a constant, so one lowering serves operands that are known now and at run time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from graphopt.flatbuf.table import Table
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, OpType, SubGraphProto
from graphopt.mnn.values import Array, stored_values
from graphopt.storage.payload import Memory, Payload
from graphopt.storage.spill import Spill

Dim: TypeAlias = int | str | None  # a length; a name that lengths known to be equal share; or unknown
Shape: TypeAlias = tuple[Dim, ...]
Operand: TypeAlias = "Value | int | float"

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
EXACT_IN_FLOAT = 2**24
MAX_RANK = 8
# Shapes, axes and pads are no longer than this. Only such tensors have their elements followed one by one.
SMALL = 64
_FOLDED_ELEMENTS = 1 << 22
_GROWN_ELEMENTS = 1 << 14  # a constant may grow to this; a larger result is cheaper to compute than to store
_BYTES_IN_MEMORY = 1 << 14

spill: ContextVar[Spill] = ContextVar("spill")
"""Where the conversion under way keeps large constants."""

_clock = itertools.count()


def now() -> int:
    """A number above that of every step made so far."""
    return next(_clock)


class Refusal(Exception):
    """Why a node cannot be converted faithfully."""


@dataclass(eq=False)
class Constant:
    payload: Payload
    dtype: str  # of the payload
    dims: tuple[int, ...]
    name: str | None = None

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def array(self) -> Array:
        """As float32 or int64."""
        flat = stored_values(self.payload, self.dtype).array()
        return flat.astype(np.float32 if self.is_float else np.int64, copy=False).reshape(self.dims)

    @cached_property
    def narrowed(self) -> Payload:
        """As float32 or int32, which are what MNN computes in."""
        if self.dtype in ("float32", "int32"):
            return self.payload
        chunks = (self._narrow(chunk).tobytes() for chunk in stored_values(self.payload, self.dtype).chunks())
        return Memory(b"".join(chunks)) if self.payload.nbytes <= _BYTES_IN_MEMORY else spill.get().store(chunks)

    def _narrow(self, wide: Array) -> Array:
        narrow = wide.astype(np.float32 if self.is_float else np.int32)
        lost = np.isfinite(wide) & ~np.isfinite(narrow) if self.is_float else narrow != wide
        if lost.any():
            raise Refusal(f"the constant {wide[lost][0]} does not fit MNN's {narrow.dtype}")
        return narrow


@dataclass(eq=False)
class Step:
    """An MNN op whose tensors have no numbers yet."""

    type: OpType
    main: Table | None
    inputs: list[Value]
    names: list[str | None]  # of its outputs, where the ONNX model has one
    subgraphs: list[SubGraphProto] = field(default_factory=list)
    time: int = field(default_factory=now)
    reads_data: bool = field(init=False)  # if not, MNN computes it on the CPU, while it works out the shapes

    def __post_init__(self) -> None:
        is_source = self.type in (OpType.Input, OpType.Extra, OpType.RandomNormal, OpType.RandomUniform)
        self.reads_data = is_source or (self.type != OpType.Shape and any(x.is_data for x in self.inputs))


class Result(NamedTuple):
    step: Step
    position: int


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in NCHW layout. Whatever is not a float is an integer, and a truth value is 0 or 1."""

    source: Result | Constant
    is_float: bool
    shape: Shape | None  # None if even the rank is unknown
    elements: Array | None = None  # of a small integer tensor that is partly known: a Dim each
    onnx_type: int = 0
    is_wide: bool = False  # holds integers that come from data, not from shapes, and so may be of any size
    is_clamped: bool = False  # holds integers that were cut to 32 bits, which is harmless only as bounds of a slice

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Refusal("the rank of one of its tensors cannot be inferred")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int | None:
        known = [dim for dim in self.shape or () if isinstance(dim, int)]
        return math.prod(known) if self.shape is not None and len(known) == len(self.shape) else None

    @property
    def is_constant(self) -> bool:
        return isinstance(self.source, Constant)

    @property
    def is_data(self) -> bool:
        """Whether it depends on more than constants and shapes."""
        return isinstance(self.source, Result) and self.source.step.reads_data

    @property
    def array(self) -> Array:
        assert isinstance(self.source, Constant)
        return self.source.array()

    @property
    def payload(self) -> Payload:
        assert isinstance(self.source, Constant)
        return self.source.narrowed

    @property
    def number(self) -> Any:
        """The one element of a constant, or else None."""
        return self.array.item() if self.is_constant and self.size == 1 else None

    def known(self) -> Array | None:
        """What is known of each element of a small integer tensor."""
        if self.is_float or self.size is None or self.size > SMALL:
            return None
        if self.is_constant:
            return self.array.astype(object)
        return np.full(self.fixed_dims(), None, object) if self.elements is None else self.elements

    def fixed_dims(self, what: str = "operand") -> list[int]:
        if self.size is None:
            raise Refusal(f"the shape of its {what} is not fixed")
        return [dim for dim in self.dims if isinstance(dim, int)]

    def ints(self, what: str) -> list[int]:
        if not self.is_constant:
            raise Refusal(f"its input '{what}' is not constant")
        return [int(item) for item in self.array.flat]

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Refusal(f"the axis {axis} is out of range for rank {self.rank}")
        return axis % self.rank

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0) else binary("ADD", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0) else binary("SUB", self, other)

    def __rsub__(self, other: float) -> Value:
        return binary("SUB", other, self)

    def __mul__(self, other: Operand) -> Value:
        """On x86, MNN multiplies integers as float32. `compute.exact_product` is for results above 2^24."""
        return self if _is(other, 1) else binary("MUL", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers are rounded towards zero."""
        return self if _is(other, 1) else binary("REALDIV", self, other)

    def __mod__(self, other: Operand) -> Value:
        """Of integers, with the divisor's sign. Of floats, with the dividend's."""
        return binary("MOD", self, other)

    def __lt__(self, other: Operand) -> Value:
        return binary("GREATER", other, self)  # MNN's LESS is wrong for floats on x86

    def __le__(self, other: Operand) -> Value:
        return binary("LESS_EQUAL", self, other)

    def __gt__(self, other: Operand) -> Value:
        return binary("GREATER", self, other)

    def __ge__(self, other: Operand) -> Value:
        return binary("GREATER_EQUAL", self, other)


def _is(operand: Operand, number: int) -> bool:
    return not isinstance(operand, Value) and operand == number


def stored(source: Constant) -> Value:
    return Value(source, source.is_float, source.dims)


def constant(values: ArrayLike, is_float: bool | None = None) -> Value:
    array = np.asarray(values)
    array = array.astype(np.float32 if (array.dtype.kind == "f" if is_float is None else is_float) else np.int64)
    data = array.tobytes()
    payload = Memory(data) if len(data) <= _BYTES_IN_MEMORY else spill.get().store([data])
    return stored(Constant(payload, array.dtype.name, array.shape))


def integers(values: Sequence[int]) -> Value:
    return constant(values, is_float=False)


def alike(a: Operand, b: Operand) -> tuple[Value, Value]:
    """A plain number takes the type of the other operand."""
    is_float = next((x.is_float for x in (a, b) if isinstance(x, Value)), None)
    first, second = (x if isinstance(x, Value) else constant(x, is_float) for x in (a, b))
    return first, second


def step(op_type: OpType, inputs: Sequence[Value], main: Table | None = None, outputs: int = 1) -> Step:
    for value in inputs:
        if 0 in (value.shape or ()):
            raise Refusal("one of its tensors is always empty")
        if len(value.shape or ()) > MAX_RANK:
            raise Refusal(f"it needs a tensor of more than {MAX_RANK} dimensions")
        if value.is_constant:
            _ = value.payload  # refuses what does not fit, while it is known which node needs it
    return Step(op_type, main, list(inputs), [None] * outputs)


def emit(
    op_type: OpType,
    inputs: Sequence[Value],
    main: Table | None = None,
    shape: Sequence[Dim] | None = None,
    *,
    is_float: bool | None = None,
    fold: Callable[..., Any] | None = None,
    moves: bool = False,
) -> Value:
    """An op of one output, whose type is that of its first input unless `is_float` says otherwise.

    `fold` computes it on arrays. If it only `moves` elements, it is also used to follow those that are known.
    """
    is_float = inputs[0].is_float if is_float is None else is_float
    shape = None if shape is None else tuple(shape)
    known_dims = [dim for dim in shape or () if isinstance(dim, int)]
    size = math.prod(known_dims) if shape is not None and len(known_dims) == len(shape) else None
    if size == 0:
        return constant(np.zeros(known_dims), is_float)
    elements = None
    if fold and size is not None:
        given = sum(value.size or 0 for value in inputs)
        is_cheap = given <= _FOLDED_ELEMENTS and size <= max(given, _GROWN_ELEMENTS)
        if is_cheap and all(value.is_constant for value in inputs):
            return constant(fold(*(value.array for value in inputs)), is_float)
        if moves and size <= SMALL and all(parts is not None for parts in map(Value.known, inputs)):
            elements = np.asarray(fold(*map(Value.known, inputs)), object)
            if all(isinstance(element, int) for element in elements.flat):
                return constant(elements, is_float)
    return Value(Result(step(op_type, inputs, main), 0), is_float, shape, elements)


def broadcast(*shapes: Shape | None) -> Shape | None:
    if any(shape is None for shape in shapes):
        return None
    result: list[Dim] = []
    for dims in itertools.zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1):
        others = {dim for dim in dims if dim != 1} or {1}
        lengths = [dim for dim in others if isinstance(dim, int)]
        result.append(lengths[0] if lengths else others.pop() if len(others) == 1 else None)
    return tuple(reversed(result))


def stretched(x: Value, other: Value) -> Value:
    """`x` broadcast against `other`."""
    shape = broadcast(x.shape, other.shape)
    if x is other or (shape is not None and shape == x.shape and None not in shape):
        return x
    dims = (
        emit(OpType.Shape, [other], None, [None], is_float=False)
        if other.size is None
        else integers(other.fixed_dims())
    )
    return emit(
        OpType.BroadcastTo, [x, dims], None, shape, fold=lambda array, lengths: array * np.ones(lengths, array.dtype)
    )


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQUAL": np.equal,
    "NOTEQUAL": np.not_equal,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
}
_FOLDS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "REALDIV": _divide,
    "MOD": lambda a, b: np.fmod(a, b) if a.dtype.kind == "f" else np.mod(a, b),
    "MINIMUM": np.minimum,
    "MAXIMUM": np.maximum,
    "POW": lambda a, b: np.power(a.astype(np.float64), b),
    "LOGICALOR": np.logical_or,
    "BITWISE_AND": np.bitwise_and,
    "BITWISE_OR": np.bitwise_or,
    "BITWISE_XOR": np.bitwise_xor,
}


def binary(operation: str, a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    if a.is_float and operation in _COMPARISONS and 1 not in (a.size, b.size):
        # MNN may compare the bits of floats that it has to broadcast, as if they were integers.
        a, b = stretched(a, b), stretched(b, a)
    main = BinaryOp(opType=BinaryOpOperation[operation])
    is_float = a.is_float and operation not in _COMPARISONS
    return emit(OpType.BinaryOp, [a, b], main, broadcast(a.shape, b.shape), is_float=is_float, fold=_FOLDS[operation])
