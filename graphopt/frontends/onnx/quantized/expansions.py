"""Each op on quantized tensors, as a float op between DequantizeLinear and QuantizeLinear."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from onnx import NodeProto, helper

from graphopt.mnn.values import Array

MICROSOFT = "com.microsoft"


class Writer(Protocol):
    opset: int

    def node(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str: ...

    def replace(self, node: NodeProto, op: str, inputs: Sequence[str]) -> None:
        """By another with its outputs and attributes."""

    def constant(self, values: Array, output: str | None = None) -> str: ...

    def value(self, name: str) -> Array | None:
        """If it is stored in the model."""

    def dims(self, name: str) -> list[int] | None:
        """Likewise."""

    def zero_like(self, quantized: str) -> str | None:
        """A zero point of 0 with the type of that tensor, if the type is known."""

    def stands_for(self, integers: str, floats: str) -> None:
        """Have a Cast of the one read the other."""


Expansion = Callable[[Writer, NodeProto], bool]
"""Says whether it has replaced the node."""

EXPANSIONS: dict[str, Expansion] = {}


def _expands(*ops: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(ops, expansion))
        return expansion

    return register


def _inputs(node: NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _attributes(node: NodeProto, *without: str) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if each.name not in without}


def _real(out: Writer, quantized: str, scale: str, zero: str, axis: int = -1) -> str:
    """By onnxruntime's op, which has an axis in every opset."""
    zeros, scales = out.value(zero), out.value(scale)
    if zeros is not None and scales is not None and zeros.shape != scales.shape:
        scale, zero = (out.constant(np.array(each)) for each in np.broadcast_arrays(scales, zeros))
    return out.node(f"{MICROSOFT}.DequantizeLinear", quantized, scale, *filter(None, [zero]), axis=axis)


def _finish(out: Writer, node: NodeProto, y: str, scale: str, zero: str, first: int = 0) -> bool:
    """Without a zero point, the result has the type of the operand at `first`, which its own zero point has too."""
    quantized, _, own_zero = _inputs(node, first + 3)[first:]
    if (typed := zero or out.zero_like(own_zero) or out.zero_like(quantized)) is None:
        return False
    out.node("QuantizeLinear", y, scale, typed, output=node.output[0])
    return True


def _named(node: NodeProto) -> str:
    """A layer is named after its output."""
    return f"{node.output[0].removesuffix('_quantized')}/layer"


def _bias(out: Writer, quantized: str, first_scale: str, second_scale: str) -> list[str]:
    if not quantized:
        return []
    return [out.node("Mul", out.node("Cast", quantized, to=1), out.node("Mul", first_scale, second_scale))]


@_expands("QLinearConv", "QLinearConvTranspose")
def _convolution(out: Writer, node: NodeProto) -> bool:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _inputs(node, 9)
    if _attributes(node).get("channels_last"):
        return False
    kind = node.op_type.removeprefix("QLinear")
    operands = _real(out, x, x_scale, x_zero), _real(out, w, w_scale, w_zero, int(kind != "Conv"))
    offsets = _bias(out, bias, x_scale, w_scale)
    y = out.node(kind, *operands, *offsets, output=_named(node), **_attributes(node, "channels_last"))
    return _finish(out, node, y, scale, zero)


@_expands("QLinearMatMul", "QLinearAdd", "QLinearMul")
def _binary(out: Writer, node: NodeProto) -> bool:
    names = _inputs(node, 8)
    a, b = _real(out, names[0], names[1], names[2], -2), _real(out, names[3], names[4], names[5])
    y = out.node(node.op_type.removeprefix("QLinear"), a, b, output=_named(node))
    return _finish(out, node, y, names[6], names[7])


@_expands("QGemm")
def _general_product(out: Writer, node: NodeProto) -> bool:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = _inputs(node, 9)
    if scale and not zero:  # onnxruntime declares floats then, and writes integers
        return False
    attributes = _attributes(node)
    operands = _real(out, a, a_scale, a_zero), _real(out, b, b_scale, b_zero, 1 - attributes.get("transB", 0))
    offsets = _bias(out, c, a_scale, b_scale) or [out.constant(np.zeros(1, np.float32))]
    output = _named(node) if scale else node.output[0]
    y = out.node("Gemm", *operands, *offsets, output=output, beta=attributes.get("alpha", 1.0), **attributes)
    return _finish(out, node, y, scale, zero) if scale else True


@_expands("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax")
def _unary(out: Writer, node: NodeProto) -> bool:
    x, x_scale, x_zero, scale, zero = _inputs(node, 5)
    attributes = _attributes(node)
    # Softmax changed its meaning in opset 13.
    if attributes.pop("channels_last", 0) or (attributes.pop("opset", out.opset) < 13) != (out.opset < 13):
        return False
    y = out.node(node.op_type.removeprefix("QLinear"), _real(out, x, x_scale, x_zero), **attributes)
    return _finish(out, node, y, scale, zero)


@_expands("QLinearConcat")
def _concat(out: Writer, node: NodeProto) -> bool:
    scale, zero, *rest = node.input
    parts = [_real(out, rest[at], rest[at + 1], rest[at + 2]) for at in range(0, len(rest) - 2, 3)]
    return _finish(out, node, out.node("Concat", *parts, **_attributes(node)), scale, zero, first=2)


@_expands("QLinearWhere")
def _where(out: Writer, node: NodeProto) -> bool:
    condition, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = _inputs(node, 9)
    y = out.node("Where", condition, _real(out, a, a_scale, a_zero), _real(out, b, b_scale, b_zero))
    return _finish(out, node, y, scale, zero, first=1)


@_expands("MatMulInteger", "ConvInteger")
def _sum_of_integers(out: Writer, node: NodeProto) -> bool:
    (a, b, a_zero, b_zero), one = _inputs(node, 4), out.constant(np.ones((), np.float32))
    kind = node.op_type.removesuffix("Integer")
    operands = _real(out, a, one, a_zero, -2), _real(out, b, one, b_zero, 0 if kind == "Conv" else -1)
    out.stands_for(node.output[0], out.node(kind, *operands, output=_named(node), **_attributes(node)))
    return False


def _product(out: Writer, node: NodeProto, a: str, b: str, bias: str) -> bool:
    y = out.node("MatMul", a, b, output=_named(node) if bias else node.output[0])
    if bias:
        out.node("Add", y, bias, output=node.output[0])
    return True


@_expands("DynamicQuantizeMatMul")
def _dynamic_product(out: Writer, node: NodeProto) -> bool:
    a, b, scale, zero, bias = _inputs(node, 5)
    return _product(out, node, a, _real(out, b, scale, zero), bias)


@_expands("MatMulIntegerToFloat")
def _product_to_float(out: Writer, node: NodeProto) -> bool:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(node, 7)
    return _product(out, node, _real(out, a, a_scale, a_zero, -2), _real(out, b, b_scale, b_zero), bias)


@_expands("QAttention")
def _attention(out: Writer, node: NodeProto) -> bool:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _inputs(node, 9)
    operands = _real(out, x, x_scale, x_zero), _real(out, w, w_scale, w_zero), bias, mask, past
    out.replace(node, f"{MICROSOFT}.Attention", operands)
    return True


@_expands("DynamicQuantizeLSTM")
def _lstm(out: Writer, node: NodeProto) -> bool:
    x, *names = _inputs(node, 12)
    matrices = []
    for quantized, scale, zero in ((names[0], names[7], names[8]), (names[1], names[9], names[10])):
        dims, scales, zeros = out.dims(quantized), out.value(scale), out.value(zero)
        if dims is None or len(dims) != 3 or scales is None or zeros is None:
            return False
        # It is stored with a column for each gate, and has a scale for each direction or each of those.
        sides, inputs, gates = dims
        each_row = [np.broadcast_to(each.reshape(sides, -1), (sides, gates)).ravel() for each in (scales, zeros)]
        rows = out.node("Transpose", quantized, perm=[0, 2, 1])
        rows = out.node("Reshape", rows, out.constant(np.array([-1, inputs], np.int64)))
        rows = _real(out, rows, out.constant(each_row[0]), out.constant(each_row[1]), 0)
        matrices.append(out.node("Reshape", rows, out.constant(np.array([sides, gates, inputs], np.int64))))
    out.replace(node, "LSTM", [x, *matrices, *names[2:7]])
    return True
