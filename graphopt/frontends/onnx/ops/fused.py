"""The ops that onnxruntime's optimizer leaves in a model, each decomposed again."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Lower, Lowered, Node, Value, lowers
from graphopt.frontends.onnx.ops.activations import activation_named
from graphopt.frontends.onnx.ops.convolution import convolution
from graphopt.frontends.onnx.ops.dense import general_product
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import tanh_gelu
from graphopt.graph.ops.arrange import (
    arange,
    concat,
    cut,
    gather,
    item,
    length,
    move_axis,
    permute,
    positions,
    reshape,
    split,
    unsqueeze,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import matmul, reduce, select, softmax, to_float, unary
from graphopt.graph.ops.dense import matrix_product
from graphopt.graph.ops.normalization import normalized

_LOWEST = float(np.finfo(np.float32).min)


def _lowers(*ops: str, limits: str = "") -> Callable[[Lower], Lower]:
    return lowers(*(f"com.microsoft.{op}" for op in ops), limits=limits)


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


@_lowers("FusedConv")
def fused_convolution(node: Node) -> Tensor:
    y, name = convolution(node), node.attribute("activation")
    y = _plus(y, node.optional(3))
    if not name:
        return y
    activation = activation_named(name)
    return activation.apply(y, *node.attribute("activation_params", activation.defaults))


@_lowers("FusedGemm")
def fused_general_product(node: Node) -> Tensor:
    apply, defaults = activation_named(node.attribute("activation", ""))
    numbers = (
        node.attribute(f"activation_{name}", value) for name, value in zip(("alpha", "beta"), defaults, strict=False)
    )
    return apply(general_product(node), *numbers)


@_lowers("FusedMatMul")
def fused_product(node: Node) -> Tensor:
    operands = []
    for x, side in zip(node.operands, "AB", strict=True):
        x = move_axis(x, 0, -2) if node.attribute(f"transBatch{side}", 0) else x
        operands.append(move_axis(x, -1, -2) if node.attribute(f"trans{side}", 0) and x.rank > 1 else x)
    return matrix_product(*operands) * float(node.attribute("alpha", 1))


@_lowers("Gelu", "BiasGelu", "FastGelu")
def gelu(node: Node) -> Tensor:
    x = _plus(node[0], node.optional(1))
    return tanh_gelu(x) if node.op == "FastGelu" else unary("GELU_STANDARD", x)


@_lowers("QuickGelu")
def quick_gelu(node: Node) -> Tensor:
    return node[0] * unary("SIGMOID", node[0] * float(node.attribute("alpha", 1.702)))


@_lowers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", limits="Without the statistics as outputs")
def skip_normalization(node: Node) -> Lowered:
    is_rms = node.op != "SkipLayerNormalization"
    beta, bias = (None, node.optional(3)) if is_rms else (node.optional(3), node.optional(4))
    total = _plus(node[0], bias) + node[1]
    return [normalized(total, node[2], beta, node.attribute("epsilon", 1e-12), is_rms=is_rms), None, None, total]


@_lowers("EmbedLayerNormalization")
def embedding(node: Node) -> Lowered:
    node.ignore("mask_index_type")
    ids, segments, mask = node[0], node.optional(1), node.optional(7)
    total = gather(node[2], ids, 0) + gather(node[3], node.optional(8) or arange(0, length(ids, 1)), 0)
    total = _plus(total, segments and gather(node[4], segments, 0))
    lengths = reduce("SUM", mask or ids * 0, [1], keep=False)
    y = normalized(total, node[5], node[6], node.attribute("epsilon", 1e-12))
    return [y, Value(lengths, TensorProto.INT32), total]


def _heads(node: Node, x: Tensor) -> Tensor:
    """[batch, length, features] as [batch, head, length, features of a head]."""
    count, features = node.attribute("num_heads"), x.dims[-1]
    each = features // count if isinstance(features, int) else -1
    return permute(reshape(x, [0, 0, count, each]), [0, 2, 1, 3])


def _kept(mask: Tensor, scores: Tensor) -> Tensor:
    """Which keys count, to broadcast against the scores."""
    if mask.rank == 1:  # each item's length, and then perhaps its start
        batch, keys = length(scores, 0), positions(scores, 3)
        with_starts = concat([mask, mask * 0], 0)
        ends, starts = (unsqueeze(cut(with_starts, 0, at, at + batch), [1, 2, 3]) for at in (constant(0), batch))
        return (keys < ends) * (keys >= starts)
    if mask.rank > 3:
        raise Refusal("its mask has more than three dimensions")
    return unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]) > 0


def _attend(node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    scale = node.attribute("scale") or constant(1.0) / unary("SQRT", to_float(length(query, 3)))
    scores = matmul(query * scale, key, transpose_b=True)
    penalty = float(node.attribute("mask_filter_value", -10000))
    offsets = mask and to_float(1 - _kept(mask, scores)) * penalty
    if node.attribute("unidirectional", 0):
        is_past = positions(scores, 3) <= positions(scores, 2) + (length(key, 2) - length(query, 2))
        offsets = select(is_past, offsets or constant(0.0), _LOWEST)
    weights = softmax(_plus(_plus(scores, offsets), bias), -1)
    return reshape(permute(matmul(weights, value), [0, 2, 1, 3]), [0, 0, -1])


@_lowers("Attention", limits="No `do_rotary` or `past_present_share_buffer`")
def attention(node: Node) -> Lowered:
    node.choice("do_rotary", 0)
    node.choice("past_present_share_buffer", 0)
    node.ignore("rotary_embedding_dim")
    x, weights, bias, past = node[0], node[1], node.optional(2), node.optional(4)
    sizes = node.attribute("qkv_hidden_sizes") or [weights.fixed_dims("weights")[1] // 3] * 3
    query, key, value = (_heads(node, part) for part in split(_plus(matrix_product(x, weights), bias), 2, sizes))
    if past:
        key, value = concat([item(past, 0), key], 2), concat([item(past, 1), value], 2)
    present = concat([unsqueeze(key, [0]), unsqueeze(value, [0])], 0) if node.wants(1) else None
    return [_attend(node, query, key, value, node.optional(3), node.optional(5)), present]


@_lowers("MultiHeadAttention", limits="Separate query, key and value; no shared buffer for the cache")
def multi_head_attention(node: Node) -> Lowered:
    if node[0].rank != 3 or node.optional(2) is None or any(node.values[8:]):
        raise Refusal("its query, key and value are not separate inputs, or its cache is a shared buffer")
    bias, parts, start = node.optional(3), [], constant(0)
    for x in (node[0], node[1], node[2]):
        if x.rank == 3:  # a key or value that is in heads already has had its bias
            stop = start + length(x, 2)
            x, start = _heads(node, _plus(x, bias and cut(bias, 0, start, stop))), stop
        parts.append(x)
    query, key, value = parts
    if node.optional(6):
        key, value = concat([node[6], key], 2), concat([node[7], value], 2)
    return [_attend(node, query, key, value, node.optional(4), node.optional(5)), key, value]
