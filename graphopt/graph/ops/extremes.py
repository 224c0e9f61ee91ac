"""Where a graph can make an infinity, NaN or only tiny numbers, which some of MNN's fast ops get wrong.

A tensor is described by the kinds of number that it may hold. An op is tried on a few examples of each kind.
"""

import functools
import math
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.constants import Constant
from graphopt.inference.elementwise import COMPARISONS
from graphopt.inference.reshape import PERMUTES, RESHAPES
from graphopt.inference.sizes import is_positive
from graphopt.mnn import tables as t
from graphopt.mnn.records import BLOB_TYPES, segments
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import OpType, ReductionType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array, segment_values, stored_values
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, Weights

_LEAST_USUAL_BIAS = 1e-3  # of the largest in a layer
_NEAR = 8  # ops


class Kind(Enum):
    """The value of each is its examples."""

    MINUS_INFINITY = (-math.inf,)
    VERY_LOW = (-1e30,)  # as a mask is; infinite in float16
    NEGATIVE = (-2.0, -1.0, -0.5)
    ZERO = (0.0,)
    POSITIVE = (0.5, 1.0, 2.0)
    VERY_HIGH = (1e30,)
    INFINITY = (math.inf,)
    NAN = (math.nan,)


Kinds = frozenset[Kind]

_ORDINARY = frozenset({Kind.NEGATIVE, Kind.ZERO, Kind.POSITIVE})
_NOT_NEGATIVE = _ORDINARY - {Kind.NEGATIVE}
_FED = _ORDINARY | {Kind.VERY_LOW, Kind.VERY_HIGH}  # an input may be a mask, or a sample of any size

_BINARY: dict[Binary, Callable[..., Any]] = {
    Binary.ADD: np.add,
    Binary.SUB: np.subtract,
    Binary.MUL: np.multiply,
    Binary.DIV: np.divide,
    Binary.REALDIV: np.divide,
    Binary.POW: np.power,
    Binary.MOD: np.fmod,
    Binary.MAXIMUM: np.maximum,
    Binary.MINIMUM: np.minimum,
    Binary.SquaredDifference: lambda a, b: np.square(a - b),
}
_UNARY: dict[Unary, Callable[..., Any]] = {
    Unary.ABS: np.abs,
    Unary.NEG: np.negative,
    Unary.SQUARE: np.square,
    Unary.SQRT: np.sqrt,
    Unary.RSQRT: lambda x: 1 / np.sqrt(x),
    Unary.RECIPROCAL: np.reciprocal,
    Unary.EXP: np.exp,
    Unary.LOG: np.log,
    Unary.LOG1P: np.log1p,
    Unary.BNLL: lambda x: np.logaddexp(x, 0),
    Unary.SIGN: np.sign,
    Unary.TANH: np.tanh,
    Unary.SIN: np.sin,
    Unary.ASIN: np.arcsin,
    Unary.ACOS: np.arccos,
    Unary.ATANH: np.arctanh,
    Unary.ACOSH: np.arccosh,
}
# Each element of the result is one of an operand's, or lies between some of them.
_PICKERS = {
    *(*RESHAPES, *PERMUTES, OpType.ConvertTensor, OpType.Identity, OpType.Concat, OpType.Pack, OpType.Unpack),
    *(OpType.Slice, OpType.SliceTf, OpType.StridedSlice, OpType.Tile, OpType.BroadcastTo, OpType.Fill, OpType.Select),
    *(OpType.Gather, OpType.GatherV2, OpType.GatherND, OpType.GatherElements),
}
# These mix many elements under weights of both signs. An infinity that reaches one has already ruined the result.
_MIXERS = {
    *(*CONVOLUTIONS, *DECONVOLUTIONS, OpType.MatMul, OpType.BatchMatMul, OpType.InnerProduct, OpType.LayerNorm),
    *(OpType.LSTM, OpType.RNN, OpType.RNNSequenceGRU),
}
_KEEP_THE_SIZE = {*_PICKERS - {OpType.Concat, OpType.Pack, OpType.Select}, OpType.DepthToSpace}
_SOURCES = {OpType.Input, OpType.If, OpType.While}
_NOT_FOLLOWED = {*_MIXERS, *_SOURCES, OpType.Const, OpType.Softmax}


def may_be_very_low(x: Tensor) -> bool:
    """Whether it may hold minus infinity, or a number that is so in float16."""
    return not kinds_in(x).isdisjoint({Kind.MINUS_INFINITY, Kind.VERY_LOW})


def may_be_nan(x: Tensor) -> bool:
    """Whether the graph can make it so from inputs that are not."""
    return Kind.NAN in kinds_in(x)


def may_be_tiny(x: Tensor, reach: int = _NEAR) -> bool:
    """As a whole. It cannot be if a bias was added to it, or it was normalized, and no factor came after that."""
    if not x.is_data or (op := x.producer) is None or not reach:  # a table of constants may hold any values
        return True
    if (weights := Weights.of(op)) and not weights.are_inputs:
        return _is_tiny([weights.bias])
    if isinstance(op.main, t.Scale) and op.main.biasData:
        return _is_tiny([op.main.biasData.array("float32")])
    operation = op.main.opType if isinstance(op.main, t.BinaryOp | t.UnaryOp) else None
    if operation is Binary.ADD:
        return not any(map(_is_a_usual_bias, x.operands)) and all(may_be_tiny(y, reach - 1) for y in x.operands)
    if op.type in _KEEP_THE_SIZE or operation is Unary.BNLL:
        return may_be_tiny(x.operands[0], reach - 1)
    return op.type != OpType.LayerNorm


def _is_a_usual_bias(x: Tensor) -> bool:
    chunks = _stored_chunks(x)
    return chunks is not None and not _is_tiny(chunks)


def _is_tiny(chunks: Iterable[Array]) -> bool:
    return all(np.abs(chunk).max(initial=0) < _LEAST_USUAL_BIAS for chunk in chunks)


def _stored_chunks(x: Tensor) -> Iterable[Array] | None:
    """Its values, if it is a constant or the result of a Const op."""
    if isinstance(x, Constant):
        return stored_values(x.stored, x.stored_dtype).chunks()
    blob = x.producer.main if x.producer else None
    if not isinstance(blob, t.Blob) or blob.dataType not in BLOB_TYPES:
        return None
    return (chunk for part in segments(blob) if part.payload for chunk in segment_values(part).chunks())


def kinds_in(x: Tensor) -> Kinds:
    if isinstance(x, Constant):
        return _derived(x, [])
    known, waiting = x.graph.facts.kinds, [x]
    while waiting:  # not by recursion: graphs can be deeper than Python's stack
        y = waiting.pop()
        if y.index in known:
            continue
        if missing := [operand for operand in _followed(y) if operand.index not in known]:
            waiting += [y, *missing]
        else:
            with np.errstate(all="ignore"):
                known[y.index] = _derived(y, [known[operand.index] for operand in _followed(y)])
    return known[x.index]


def _followed(y: Tensor) -> list[Tensor]:
    """The operands on which its kinds depend."""
    if y.producer is None or y.producer.type in _NOT_FOLLOWED or y.dtype == "int32":
        return []
    return [x for x in y.operands if x.dtype != "int32" or y.producer.type == OpType.Cast]


def _derived(y: Tensor, given: list[Kinds]) -> Kinds:
    if (chunks := _stored_chunks(y)) is not None:
        return _kinds_of(chunks)
    op = y.producer
    if y.dtype == "int32":
        return _of_integers(y)
    if op is None or op.type in _SOURCES:
        return _FED
    if op.type == OpType.Softmax:
        return _NOT_NEGATIVE
    every = frozenset[Kind]().union(*given)
    match op.main:
        case t.BinaryOp(opType=operation, activationType=relu) if operation in _BINARY and len(given) == 2:
            a, b = map(_examples, y.operands, given)
            results = _BINARY[operation](a, b if y.operands[0] is y.operands[1] else b[:, None])
            return _kinds_of([np.maximum(results, 0) if relu else results]) | _cancelling(operation, given, relu)
        case t.UnaryOp(opType=Unary.SIGMOID):
            return _NOT_NEGATIVE | (every & {Kind.NAN})
        case t.UnaryOp(opType=operation) if operation in _UNARY and given:
            return _kinds_of([_UNARY[operation](_examples(y.operands[0], every))])
        case t.Relu(slope=0) if given:
            return _kinds_of([np.maximum(_examples(y.operands[0], every), 0)])
        case t.Relu6(minValue=low, maxValue=high) if given:
            clipped = _kinds_of([_examples(y.operands[0], every).clip(low, high)])
            return clipped | (every & _kinds_of([np.clip(Kind.NEGATIVE.value + Kind.POSITIVE.value, low, high)]))
        case t.ReductionParam(operation=operation) if operation != ReductionType.PROD:
            return _of_sums(every)
    if op.type in (OpType.Pooling, OpType.CumSum):
        return _of_sums(every)
    return every if op.type in _PICKERS or op.type == OpType.Cast else every | _ORDINARY


def _cancelling(operation: Binary, given: list[Kinds], relu: int) -> Kinds:
    """A constant is its own example, which need not be the size of the other operand's. So let any two cancel."""
    a, b = given
    signs = {Kind.NEGATIVE, Kind.POSITIVE}
    if operation in (Binary.SUB, Binary.SquaredDifference):
        may_cancel = bool(a & b & signs)
    else:
        may_cancel = operation == Binary.ADD and bool(a & signs and b & signs) and signs <= a | b
    if not may_cancel:
        return frozenset()
    return _NOT_NEGATIVE if relu or operation == Binary.SquaredDifference else _ORDINARY


def _of_sums(kinds: Kinds) -> Kinds:
    return kinds | _ORDINARY if {Kind.NEGATIVE, Kind.POSITIVE} <= kinds else kinds


def _of_integers(y: Tensor) -> Kinds:
    if y.elements and all(map(is_positive, y.elements)):
        return frozenset({Kind.POSITIVE})
    main = y.producer.main if y.producer else None
    return _NOT_NEGATIVE if isinstance(main, t.BinaryOp) and main.opType in COMPARISONS else _ORDINARY


def _examples(x: Tensor, kinds: Kinds) -> Array:
    if x.number is not None:
        return np.array([x.number], float)
    return np.array([example for kind in kinds for example in kind.value], float)


def _kinds_of(chunks: Iterable[Array]) -> Kinds:
    return functools.reduce(frozenset.union, map(_kinds_of_chunk, chunks), frozenset())


def _kinds_of_chunk(chunk: Array) -> Kinds:
    x = chunk.astype(np.float64)
    found = {
        Kind.MINUS_INFINITY: x == -math.inf,
        Kind.VERY_LOW: (x > -math.inf) & (x <= -FLOAT16_MAX),
        Kind.NEGATIVE: (x > -FLOAT16_MAX) & (x < 0),
        Kind.ZERO: x == 0,
        Kind.POSITIVE: (x > 0) & (x < FLOAT16_MAX),
        Kind.VERY_HIGH: (x >= FLOAT16_MAX) & (x < math.inf),
        Kind.INFINITY: x == math.inf,
        Kind.NAN: np.isnan(x),
    }
    return frozenset(kind for kind, where in found.items() if where.any())
