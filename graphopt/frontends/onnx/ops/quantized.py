"""The quantized ops that are left once a model is unrounded: those on weights, and those that must be exact."""

import math

import numpy as np
from onnx import TensorProto

from graphopt.compat.clip_bounds import LARGEST_FLOAT
from graphopt.errors import Refusal
from graphopt.frontends.common.quantization import Quantization
from graphopt.frontends.onnx.node import Lowered, Node, Value, lowers
from graphopt.frontends.onnx.protos import FLOAT_TYPES, QUANTIZED_RANGES, type_name
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, reshape
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, minimum, round_to_even, to_float, to_int
from graphopt.graph.ops.dense import linear
from graphopt.mnn.values import Array

_LIMITS = "Integer types. Blocks only on constants"
_LARGEST_SCALE = LARGEST_FLOAT / 2**16  # with a larger one, some value overflows float32


def _range_of(onnx_type: int) -> tuple[int, int]:
    if onnx_type not in QUANTIZED_RANGES:
        raise Refusal(f"MNN has no {type_name(onnx_type)} tensors")
    return QUANTIZED_RANGES[onnx_type]


def _check_scale(scale: Tensor) -> None:
    if not scale.is_float:
        raise Refusal("its scale is not a float")
    if scale.is_constant and not (np.abs(scale.array) < _LARGEST_SCALE).all():
        raise Refusal(f"it has a scale of {np.abs(scale.array).max():.3g}, so the file is damaged")


def _parameters(node: Node) -> list[Tensor]:
    """The scale and the zero point, shaped to broadcast against the first input."""
    x, axis, block = node[0], node.attribute("axis", 1), node.attribute("block_size", 0)
    parameters = [node[1], to_float(node.optional(2) or constant(np.zeros(node[1].fixed_dims("scale"))))]
    _check_scale(node[1])
    if node.optional(2) and node[2].is_float:
        raise Refusal("its zero point is not an integer")
    if parameters[1].size not in (None, 1, node[1].size):
        raise Refusal(f"it has {node[1].size} scales and {parameters[1].size} zero points")
    if node[1].size == 1:
        return [reshape(each, []) for each in parameters]
    if not block:
        size = x.dims[x.axis(axis)]
        if isinstance(size, int) and node[1].size not in (None, size):
            raise Refusal(f"it has {node[1].size} scales for an axis of {size}")
        return [along(each, x.axis(axis), x.rank) for each in parameters]
    if not all(each.is_constant for each in (x, *parameters)):
        raise Refusal("it has blocks on a tensor that is not constant")
    places = np.arange(x.fixed_dims()[x.axis(axis)]) // block
    needed = tuple(math.ceil(size / block) if at == x.axis(axis) else size for at, size in enumerate(x.fixed_dims()))
    if any(each.shape != needed for each in parameters):
        raise Refusal(f"its blocks of {block} need scales and zero points of the shape {list(needed)}")
    return [constant(each.array.take(places, axis)) for each in parameters]


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear", limits=_LIMITS)
def quantize(node: Node) -> Lowered:
    node.ignore("saturate", "precision")
    given = node.attribute("output_dtype", 0)
    onnx_type = node.value(2).onnx_type if node.optional(2) else given or TensorProto.UINT8
    x, (low, high), (scale, zero) = to_float(node[0]), _range_of(onnx_type), _parameters(node)
    if x.is_constant and scale.is_constant and zero.is_constant:
        return [Value(constant((np.rint(x.array / scale.array) + zero.array).clip(low, high), False), onnx_type)]
    return [Value(to_int(minimum(maximum(round_to_even(x / scale) + zero, low), high)), onnx_type)]


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear", limits=_LIMITS)
def dequantize(node: Node) -> Lowered:
    x, source, (scale, zero) = node[0], node.value(0).onnx_type, _parameters(node)
    onnx_type = node.attribute("output_dtype", 0) or node.value(1).onnx_type
    limits = None if source == TensorProto.INT32 else _range_of(source)
    if onnx_type not in FLOAT_TYPES:
        raise Refusal(f"MNN has no {type_name(onnx_type)} tensors")
    if not (x.is_constant and scale.is_constant and zero.is_constant):
        return [Value((to_float(x) - zero) * scale, onnx_type)]
    weights = (x.array.astype(np.float32) - zero.array) * scale.array
    if limits:
        scales, zeros = np.broadcast_arrays(scale.array, zero.array)
        node.context.remember(Quantization.of(weights, scales, zeros, limits))
    return [Value(constant(weights), onnx_type)]


def _unpacked(data: Array, rows: int, bits: int) -> Array:
    """The lowest bits come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(data.astype(np.uint8).reshape(rows, -1, 1) >> shifts & (1 << bits) - 1).reshape(rows, -1)


@lowers("com.microsoft.MatMulNBits", limits="Constant weights, without `g_idx`")
def product_by_few_bits(node: Node) -> Tensor:
    node.ignore("accuracy_level")
    inputs, outputs, block, bits = *map(node.attribute, ("K", "N", "block_size")), node.choice("bits", 4, 2, 8)
    if not all(isinstance(size, int) and size > 0 for size in (inputs, outputs, block)):
        raise Refusal("its K, N and block_size are not all positive")
    zero, bias, blocks = node.optional(3), node.optional(5), math.ceil(inputs / block)
    if node.optional(4) or not all(each.is_constant for each in (node[1], node[2], zero or node[2])):
        raise Refusal("its weights are not constant, or it has `g_idx`")
    _check_scale(node[2])
    if (node[1].size, node[2].size) != (outputs * blocks * block * bits // 8, outputs * blocks):
        raise Refusal(f"its weights and scales do not fit K={inputs}, N={outputs} and block_size={block}")
    zeros = np.full((outputs, blocks), 1 << bits - 1, np.float32)
    if zero:
        given = zero.array if zero.is_float else _unpacked(zero.array, outputs, bits)
        zeros[:] = given.reshape(outputs, -1)[:, :blocks]
    scales, zeros = (each.reshape(outputs, blocks).repeat(block, 1)[:, :inputs] for each in (node[2].array, zeros))
    weights = (_unpacked(node[1].array, outputs, bits)[:, :inputs] - zeros) * scales
    node.context.remember(Quantization.of(weights, scales, zeros, (0, (1 << bits) - 1)))
    y = linear(node[0], constant(weights))
    return y + bias if bias else y
