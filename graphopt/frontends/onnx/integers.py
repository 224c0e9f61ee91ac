"""How large a model's integers get. ONNX computes them in 64 bits, and MNN in 32.

Arithmetic may pass 32 bits on its way to a remainder, as in a hash. That remainder is then computed from the remainders
of the operands. Any other use of such a number is refused.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Magnitude, Node, Value
from graphopt.frontends.onnx.protos import FLOAT_TYPES, QUANTIZED_RANGES
from graphopt.frontends.onnx.validation import ONLY_REARRANGE
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import exact_product, to_float
from graphopt.inference.base import INT_MAX

# What an integer is taken to stay within, where only the run will tell: an id, a length or a position.
_USUAL = 2**20
_UNKNOWN = Magnitude(_USUAL, is_assumed=True)
_SMALL_FACTOR = 16
_LARGEST_DIVISOR = 2**29

_ARITHMETIC = {"Add", "Sub", "Mul", "Neg"}
_GIVE_POSITIONS = {"Shape", "Size", "NonZero", "ArgMax", "ArgMin", "MaxPool", "TopK", "NonMaxSuppression"}
_KEEP_THE_MAGNITUDE = {
    *("Abs", "Cast", "CastLike", "Clip", "Compress", "Max", "Min", "Range", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("Relu", "Trilu", "Where", "Scatter", "ScatterElements", "ScatterND", *ONLY_REARRANGE),
}
_SUMS = {"CumSum", "ReduceSum", "ReduceL1"}
_PRODUCTS = {"Pow", "ReduceProd", "ReduceSumSquare", "Einsum"}
_HASHES = {"Mod", "Div", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
# The positions of the operands that are data. The others are indices, lengths or axes, which fit if they are valid.
_DATA = {
    **dict.fromkeys({*ONLY_REARRANGE, *_SUMS, "Compress", "ReduceMax", "ReduceMin", "ReduceProd", "Trilu"}, (0,)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "Pad"), (0, 2)),
    **dict.fromkeys(("ConstantOfShape", "Resize", "Shape", "Size"), ()),
    "Concat": None,
}
TOO_WIDE = "it needs integers beyond MNN's int32; keep products within 32 bits, or take their remainder at once"
MAY_WRAP = (
    "it holds a product of an int64 input, which can pass MNN's int32; if it never does, Cast that input to int32"
)


def magnitude_of(value: Value) -> Magnitude:
    x = value.tensor
    if x.is_float:
        return _UNKNOWN
    if x.is_constant:
        return Magnitude(float(np.abs(x.array.astype(np.float64)).max(initial=0)))
    if value.onnx_type == TensorProto.BOOL:
        return Magnitude(1)
    if value.onnx_type in QUANTIZED_RANGES:
        return Magnitude(max(map(abs, QUANTIZED_RANGES[value.onnx_type])))
    return value.magnitude or _UNKNOWN


def overflows(value: Value) -> bool:
    return value.magnitude is not None and value.magnitude.bound > INT_MAX


def with_origin(node: Node, result: Value) -> Value:
    """Follow the values of int64 inputs, and their products, for as long as they stay numbers of 64 bits."""
    if result.onnx_type != TensorProto.INT64 or not result.tensor.is_data:
        return result
    if node.op not in _ARITHMETIC | _KEEP_THE_MAGNITUDE | _SUMS | {"Div"} or node.op == "Clip":
        return result
    data = _data(node)
    is_fed = any(value.is_fed for value in data)
    is_large = node.op == "Mul" and is_fed and all(magnitude_of(value).bound > _SMALL_FACTOR for value in data)
    return result._replace(is_fed=is_fed, may_wrap=is_large or any(value.may_wrap for value in data))


def after_iterations(value: Value) -> Magnitude | None:
    """The magnitude of a loop's result. If each iteration multiplies it, it may reach any size."""
    grows = value.magnitude is not None and (value.magnitude.is_product or value.magnitude.bound > 2 * _USUAL)
    return Magnitude(_USUAL, is_assumed=True, is_product=True) if grows else None


def refuse_overflow(node: Node) -> None:
    """Unless the node passes such a number on, or makes good use of it."""
    if node.op in _ARITHMETIC | (_KEEP_THE_MAGNITUDE - {"Cast", "CastLike", "Clip", "Max", "Min", "Relu"}) | _SUMS:
        return
    first = node.values[0] if node.values else None
    if node.op in ("Cast", "CastLike") and first:
        to = node.attribute("to") if node.op == "Cast" else node.value(1).onnx_type
        if to == TensorProto.INT64 or (to in FLOAT_TYPES and first.magnitude and first.magnitude.factors):
            return
    if node.op == "Mod" and has_exact_remainder(node):
        return
    for value in _data(node):
        if overflows(value) or (node.op in _HASHES and value.magnitude and value.magnitude.is_product):
            raise Refusal(TOO_WIDE)


def magnitude_after(node: Node, result: Value) -> Magnitude | None:
    """The magnitude of one of the node's outputs. None means that of an ordinary id or length."""
    x = result.tensor
    if x.is_float or x.is_constant or result.onnx_type == TensorProto.BOOL or node.op in _GIVE_POSITIONS:
        return None
    data = _data(node)
    given = [magnitude_of(value) for value in data]
    if not given or (x.elements and node.op not in _ARITHMETIC):
        return None
    if node.op in ("Identity", "Cast") and result.onnx_type == data[0].onnx_type:
        return given[0]
    is_assumed, is_product = any(each.is_assumed for each in given), any(each.is_product for each in given)
    if node.op in _ARITHMETIC:
        return _after_arithmetic(node, result, given)
    if node.op in _KEEP_THE_MAGNITUDE:
        # A bound beyond int32 stands for none.
        bounds = [
            each.bound for each, value in zip(given, data, strict=True) if each.bound < INT_MAX or value.magnitude
        ]
        return Magnitude(max(bounds, default=_USUAL), is_assumed, is_product)
    if node.op in _SUMS:
        return Magnitude(max(given[0].bound, _USUAL), True, is_product)
    if node.op in _PRODUCTS and data[0].tensor.is_data | data[-1].tensor.is_data:
        exponent = node[1].number if node.op == "Pow" else None
        if exponent is not None and given[0].bound > 1:
            return Magnitude(2 ** min(exponent * math.log2(given[0].bound), 64), given[0].is_assumed, is_product)
        return Magnitude(max(_USUAL, *(each.bound for each in given)), True, True)
    if node.op == "Mod":
        return Magnitude(given[1].bound, given[1].is_assumed)
    if node.op == "Div" and node[1].number:
        return Magnitude(given[0].bound / abs(node[1].number), given[0].is_assumed)
    return Magnitude(max(_USUAL, *(each.bound for each in given)), True) if node.op in _HASHES else None


def _data(node: Node) -> list[Value]:
    positions = _DATA.get(node.op)
    return [value for at, value in enumerate(node.values) if value and (positions is None or at in positions)]


def _after_arithmetic(node: Node, result: Value, given: Sequence[Magnitude]) -> Magnitude:
    a, b = given[0], given[-1]
    is_product, factors = a.is_product or b.is_product, None
    if node.op != "Mul":
        bound = sum(each.bound for each in given)
    elif a.is_assumed and b.is_assumed and not (node[0] is node[1] and node[0].is_data):
        # One is mostly a mask or a length. If they are both large, only a hash has a use for the product.
        bound, is_product = a.bound * b.bound / _USUAL, is_product or (node[0].is_data and node[1].is_data)
    else:
        bound = a.bound * b.bound
    if result.tensor.elements:  # of lengths: a number of elements, which fits
        return Magnitude(min(bound, _USUAL), True)
    if node.op == "Mul" and (is_product or bound > INT_MAX) and not any(map(overflows, _data(node))):
        factors = node[0], node[1]
    remainder = _remainder_of(node) if result.onnx_type == TensorProto.INT64 and bound < 2**63 else None
    return Magnitude(bound, a.is_assumed or b.is_assumed, is_product, factors, remainder)


def as_float(value: Value) -> Tensor:
    if value.magnitude and value.magnitude.factors:
        return to_float(value.magnitude.factors[0]) * to_float(value.magnitude.factors[1])
    return to_float(value.tensor)


def has_exact_remainder(node: Node) -> bool:
    """Of a Mod whose dividend may have passed 32 bits."""
    magnitude, divisor = node.value(0).magnitude, node[1].number
    if magnitude is None or magnitude.remainder is None or node.attribute("fmod", 0):
        return False
    is_at_risk = magnitude.bound > INT_MAX or (magnitude.is_assumed and node[0].is_data)
    return is_at_risk and divisor is not None and node[1].rank <= node[0].rank and 0 < divisor <= _LARGEST_DIVISOR


def _remainder_of(node: Node) -> Callable[[int], Tensor] | None:
    operands = _data(node)
    if any(overflows(value) and not (value.magnitude and value.magnitude.remainder) for value in operands):
        return None

    @functools.cache
    def remainder(divisor: int) -> Tensor:
        a, *others = (_remainder(value, divisor) for value in operands)
        if node.op == "Mul":
            return _product_modulo(a, others[0], divisor)
        return (0 - a if node.op == "Neg" else a + others[0] if node.op == "Add" else a - others[0]) % divisor

    return remainder


def _remainder(value: Value, divisor: int) -> Tensor:
    if value.tensor.is_constant:
        return constant(value.tensor.array % divisor)
    return (
        value.magnitude.remainder(divisor) if value.magnitude and value.magnitude.remainder else value.tensor % divisor
    )


def _product_modulo(a: Tensor, b: Tensor, divisor: int) -> Tensor:
    """Of two remainders, by long multiplication in a base so small that no step passes 32 bits."""
    a, b = (b, a) if a.is_constant else (a, b)
    base, largest = 2**30 // divisor, int(b.array.max(initial=0)) if b.is_constant else divisor - 1
    unit = 1
    while unit * base <= largest:
        unit *= base
    total = exact_product(a, b / unit) % divisor
    while unit > 1:
        unit //= base
        total = (exact_product(total, base) + exact_product(a, b / unit % base)) % divisor
    return total
