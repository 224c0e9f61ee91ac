"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from graphopt.frontends.onnx.integers import as_float, has_exact_remainder, magnitude_of
from graphopt.frontends.onnx.nans import with_nan_as_zero
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.protos import FLOAT_TYPES, QUANTIZED_RANGES
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arithmetic import power, remainder
from graphopt.graph.ops.arrange import fill, shape_of
from graphopt.graph.ops.builder import binary, constant
from graphopt.graph.ops.compute import (
    EXACT_IN_FLOAT,
    absolute,
    equal,
    exact_product,
    exp,
    log1p,
    maximum,
    minimum,
    round_to_even,
    round_to_format,
    select,
    to_int,
    unary,
    unequal,
)
from graphopt.inference.base import SMALL

_UNARY = [
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Ceil", "Erf", "Floor", "Log", "Neg", "Reciprocal", "Sigmoid", "Sign", "Sqrt"),
]
_BINARY = {
    "Add": "ADD",
    "Sub": "SUB",
    "Div": "REALDIV",
    "Sum": "ADD",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "And": "MUL",
    "Or": "LOGICALOR",
    "Xor": "NOTEQUAL",
    "BitwiseAnd": "BITWISE_AND",
    "BitwiseOr": "BITWISE_OR",
    "BitwiseXor": "BITWISE_XOR",
}
_NARROW_FLOATS: dict[int, tuple[int, int, float]] = {
    TensorProto.FLOAT16: (10, -14, 65504.0),
    TensorProto.BFLOAT16: (7, -126, (2 - 2**-7) * 2.0**127),
}
_FUNCTIONS = {"Abs": absolute, "Exp": exp, "Log1p": log1p}
_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Max": maximum,
    "Min": minimum,
    "Equal": equal,
    "Less": Tensor.__lt__,
}


@lowers(*_UNARY)
def same_unary(node: Node) -> Tensor:
    return unary(node.op.upper(), node[0])


@lowers(*_BINARY)
def same_binary(node: Node) -> Tensor:
    return functools.reduce(functools.partial(binary, _BINARY[node.op]), node.operands)


@lowers(*_FUNCTIONS)
def function(node: Node) -> Tensor:
    return _FUNCTIONS[node.op](node[0])


@lowers(*_PAIRWISE)
def pairwise(node: Node) -> Tensor:
    return functools.reduce(_PAIRWISE[node.op], node.operands)


@lowers("Mul")
def multiply(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if a.is_float:
        return a * b
    first, second = magnitude_of(node.value(0)), magnitude_of(node.value(1))
    is_small = not (first.is_assumed or second.is_assumed) and first.bound * second.bound <= EXACT_IN_FLOAT
    return a * b if is_small else exact_product(a, b)


@lowers("Mean")
def mean(node: Node) -> Tensor:
    return functools.reduce(Tensor.__add__, node.operands) / len(node.operands)


@lowers("Not")
def logical_not(node: Node) -> Tensor:
    return 1 - node[0]


@lowers("BitwiseNot")
def bitwise_not(node: Node) -> Tensor:
    return -1 - node[0]


@lowers("Pow")
def raised(node: Node) -> Tensor:
    return power(node[0], node[1])


@lowers("Mod")
def modulo(node: Node) -> Tensor:
    a, b = node[0], node[1]
    truncates = node.choice("fmod", 0, 1)
    if has_exact_remainder(node) and (magnitude := node.value(0).magnitude) and magnitude.remainder:
        return magnitude.remainder(b.number)
    return remainder(a, b, truncates=bool(truncates))


@lowers("Round")
def rounded(node: Node) -> Tensor:
    return round_to_even(node[0])


@lowers("Expm1")
def expm1(node: Node) -> Tensor:
    # MNN's own EXPM1 subtracts 1 last, which loses a small x. Below -40 the result is -1 anyway.
    half = select(node[0] < -40, -40, node[0]) * 0.5
    return unary("SINH", half) * unary("EXP", half) * 2


@lowers("IsNaN")
def is_nan(node: Node) -> Tensor:
    return unequal(node[0], node[0])


@lowers("IsInf")
def is_infinite(node: Node) -> Tensor:
    x, largest = node[0], float(np.finfo(np.float32).max)
    found = [x > largest] if node.attribute("detect_positive", 1) else []
    found += [x < -largest] if node.attribute("detect_negative", 1) else []
    return functools.reduce(Tensor.__add__, found) if found else fill(shape_of(x), constant(0))


@lowers("Where")
def where(node: Node) -> Tensor:
    return with_nan_as_zero(node) or select(node[0], node[1], node[2])


@lowers("Cast", "CastLike", limits="To float, 8-, 32- and 64-bit integer and bool types")
def cast(node: Node) -> Tensor:
    node.ignore("saturate", "round_mode")  # of 8-bit floats
    x, to = node[0], node.attribute("to") if node.op == "Cast" else node.value(1).onnx_type
    if to == TensorProto.BOOL:
        return x if node.value(0).onnx_type == to else unequal(x, 0)
    if x.is_constant and to == TensorProto.INT32 and not x.is_float and (x.size or math.inf) <= SMALL:
        return constant(x.array.astype(np.int32))  # wraps around, as ONNX says
    if to in (TensorProto.UINT8, TensorProto.INT8) and node.value(0).onnx_type not in (to, TensorProto.BOOL):
        lowest = QUANTIZED_RANGES[to][0]
        if x.is_constant:
            return constant((x.array.astype(np.int64) - lowest) % 256 + lowest)
        return (to_int(x) - lowest) % 256 + lowest
    if to not in FLOAT_TYPES:
        return to_int(x)
    # A model in float16 is computed in float32. But one that only passes through the type wants its rounding.
    is_narrowed = to in _NARROW_FLOATS and node.value(0).onnx_type not in (to, TensorProto.BOOL)
    if is_narrowed and node.context.shows_rounding(node.proto.output[0]):
        return _narrowed(as_float(node.value(0)), to)
    return as_float(node.value(0))


def _narrowed(x: Tensor, to: int) -> Tensor:
    if x.is_constant:
        return constant(x.array.astype(helper.tensor_dtype_to_np_dtype(to)), is_float=True)
    return round_to_format(x, *_NARROW_FLOATS[to])
