"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, activated, lowers
from graphopt.frontends.tflite.quantized import grid_of, is_quantized
from graphopt.frontends.tflite.tables import TensorType
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arithmetic import power, remainder
from graphopt.graph.ops.arrange import (
    along,
)
from graphopt.graph.ops.builder import binary, constant
from graphopt.graph.ops.compute import (
    LIMB,
    absolute,
    equal,
    exact_product,
    exp,
    maximum,
    minimum,
    round_to_even,
    round_to_format,
    select,
    to_float,
    to_int,
    unary,
    unequal,
)

_UNARY = ["CEIL", "COS", "FLOOR", "LOG", "NEG", "RSQRT", "SIGN", "SIN", "SQRT", "SQUARE"]
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: functools.partial(unary, name) for name in _UNARY},
    "ABS": absolute,
    "EXP": exp,
    "ROUND": round_to_even,
    "LOGICAL_NOT": lambda x: 1 - x,
}
_WITH_ACTIVATION: dict[str, type[t.AddOptions | t.SubOptions | t.MulOptions | t.DivOptions]] = {
    "ADD": t.AddOptions,
    "SUB": t.SubOptions,
    "MUL": t.MulOptions,
    "DIV": t.DivOptions,
}
_NARROW_INTEGERS = {TensorType.INT8: (-128, 256), TensorType.UINT8: (0, 256), TensorType.INT16: (-32768, 65536)}
_NARROW_FLOATS = {TensorType.FLOAT16: (10, -14, 65504.0), TensorType.BFLOAT16: (7, -126, (2 - 2**-7) * 2.0**127)}
_GROWING = {*_WITH_ACTIVATION, "ABS", "NEG", "SQUARE", "SQUARED_DIFFERENCE", "POW"}


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.is_float else exact_product(a, b)


def _floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    return unary("FLOOR", a / b) if a.is_float else (a - a % b) / b


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """From the arc tangent of a ratio of at most 1, so that nothing is divided by zero."""
    rise, run = absolute(y), absolute(x)
    longer = maximum(rise, run)
    angle = unary("ATAN", minimum(rise, run) / select(longer > 0, longer, 1))
    angle = select(rise > run, math.pi / 2 - angle, angle)
    angle = select(x < 0, math.pi - angle, angle)
    return select(y < 0, 0 - angle, angle)


_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": Tensor.__add__,
    "SUB": Tensor.__sub__,
    "MUL": _product,
    "DIV": Tensor.__truediv__,
    "POW": power,
    "FLOOR_DIV": _floor_quotient,
    "FLOOR_MOD": functools.partial(remainder, truncates=False),
    "SQUARED_DIFFERENCE": lambda a, b: binary("SquaredDifference", a, b) if a.is_float else unary("SQUARE", a - b),
    "ATAN2": _angle,
    "MAXIMUM": maximum,
    "MINIMUM": minimum,
    "EQUAL": equal,
    "NOT_EQUAL": unequal,
    "LESS": Tensor.__lt__,
    "LESS_EQUAL": Tensor.__le__,
    "GREATER": Tensor.__gt__,
    "GREATER_EQUAL": Tensor.__ge__,
    "LOGICAL_AND": Tensor.__mul__,
    "LOGICAL_OR": functools.partial(binary, "LOGICALOR"),
}


def refuse_other_widths(node: Node, *operands: Tensor, multiplies: bool) -> None:
    """MNN computes all integers in 32 bits, so they would not overflow where LiteRT's do."""
    kind = node.output_info().type
    if operands[0].is_float or kind == TensorType.INT32:
        return
    if kind != TensorType.INT64:
        raise Refusal(f"MNN does not compute on {kind.name.lower()} that is not quantized")
    is_scaled = len(operands) == 2 and any(x.is_constant and np.abs(x.array).max(initial=0) < LIMB for x in operands)
    if multiplies and any(x.is_data for x in operands) and (not is_scaled or node.op == "POW"):
        raise Refusal("its int64 product may not fit MNN's int32")


@lowers(*_FUNCTIONS)
def function(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    if node.op in _GROWING:
        refuse_other_widths(node, x, multiplies=node.op == "SQUARE")
    return _FUNCTIONS[node.op](x)


@lowers(*_PAIRWISE)
def pairwise(node: Node) -> Tensor:
    a, b = node.as_held(0, 1)
    if a.is_float != b.is_float:
        raise Refusal("its operands have different types")
    if node.op in _GROWING:
        refuse_other_widths(node, a, b, multiplies=node.op in ("MUL", "POW"))
    y, kind = _PAIRWISE[node.op](a, b), _WITH_ACTIVATION.get(node.op)
    if kind is None:
        return y
    options: Any = node.options(kind)
    return activated(y, options.fused_activation_function)


@lowers("ADD_N")
def total(node: Node) -> Tensor:
    return functools.reduce(Tensor.__add__, node.as_held(*range(len(node.inputs))))


@lowers("SELECT", "SELECT_V2")
def selected(node: Node) -> Tensor:
    if node.op == "SELECT" and node.value(0).held.rank == 1 < node.value(1).held.rank:  # it picks whole rows
        return select(along(node[0], 0, node[1].rank), node[1], node[2])
    return select(*node.as_held(0, 1, 2))


@lowers("CAST", limits="To floats, bool, uint8 and signed integers")
def cast(node: Node) -> Tensor:
    (x,), source, target = node.as_held(0), node.info(0), node.output_info()
    if is_quantized(source):  # the op sees the stored integers, not what they stand for
        grid = grid_of(source)
        x = unary("ROUND", x / grid.scale) + grid.zero
    y = x if source.type == target.type else _converted(x, target.type)
    if is_quantized(target):
        grid = grid_of(target)
        return (to_float(y) - grid.zero) * grid.scale
    return to_int(y) if "INT" in target.type.name else y


def _converted(x: Tensor, to: TensorType) -> Tensor:
    if to == TensorType.BOOL:
        return unequal(x, 0)
    if to in (TensorType.FLOAT32, TensorType.FLOAT64):
        return to_float(x)
    if to in _NARROW_FLOATS:
        return round_to_format(to_float(x), *_NARROW_FLOATS[to])
    if to == TensorType.INT32 and x.is_constant and not x.is_float:
        return constant(x.array.astype(np.int32))  # wraps around
    if to in (TensorType.INT32, TensorType.INT64):
        return to_int(x)
    if to in _NARROW_INTEGERS:
        lowest, count = _NARROW_INTEGERS[to]
        return (to_int(x) - lowest) % count + lowest
    raise Refusal(f"MNN has no {to.name.lower()} tensors")
