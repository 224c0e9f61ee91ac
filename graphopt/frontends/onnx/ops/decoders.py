"""The attention ops of decoders that keep a cache, and its update."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    along,
    arange,
    concat,
    cut,
    fill,
    gather,
    item,
    length,
    move_axis,
    permute,
    positions,
    reshape,
    shape_of,
    split,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import matmul, maximum, select, softmax, unary, unequal
from graphopt.graph.ops.indexing import by_offsets

_MASKED = float(np.finfo(np.float16).min)  # not infinite, as a row of padding may see no key at all


@lowers("TensorScatter")
def cache_updated(node: Node) -> Tensor:
    cache, starts = node[0], node.optional(2)
    axis, is_circular = cache.axis(node.attribute("axis", -2)), node.choice("mode", "linear", "circular") != "linear"
    if axis == 0:
        raise Refusal("its axis is that of the batch")
    size, count = length(cache, axis), length(node[1], axis)
    places = unsqueeze(arange(0, size), [0])
    steps = places - unsqueeze(starts, [1]) if starts else places
    steps = steps % size if is_circular else steps
    sources = select((steps >= 0) * (steps < count), steps + size, places)
    joined = move_axis(concat([cache, node[1]], axis), axis, 1)
    return move_axis(by_offsets(joined, [along(arange(0, length(cache, 0)), 0, 2), sources]), 1, axis)


def _features(x: Tensor) -> int:
    if not isinstance(size := x.dims[-1], int):
        raise Refusal("the number of its features is not fixed")
    return size


def _heads(x: Tensor, count: int) -> Tensor:
    """[batch, length, features] as [batch, head, length, features of a head]."""
    if count < 1 or _features(x) % count:
        raise Refusal(f"its {_features(x)} features do not make {count} heads")
    return permute(reshape(x, [0, 0, count, _features(x) // count]), [0, 2, 1, 3])


def _merged(heads: Tensor) -> Tensor:
    return reshape(permute(heads, [0, 2, 1, 3]), vector(0, 0, length(heads, 1) * length(heads, 3)))


def _rotated(heads: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, half: int, is_interleaved: bool) -> Tensor:
    """The first `half` pairs of each head's features turn. `places` is [batch or 1, length]."""
    size, pairs = _features(heads), np.arange(half)
    if not 0 < half <= min(size // 2, _features(cosines)):
        raise Refusal("its tables of angles do not fit its heads")
    if is_interleaved:
        angles, partners, signs = pairs.repeat(2), np.arange(2 * half) ^ 1, np.tile([-1.0, 1.0], half)
    else:
        angles, partners, signs = np.tile(pairs, 2), np.roll(np.arange(2 * half), half), np.repeat([-1.0, 1.0], half)
    rows = unsqueeze(places, [1])
    cosine, sine = (gather(gather(table, rows, 0), constant(angles), 3) for table in (cosines, sines))
    turned = cut(heads, 3, 0, 2 * half) * cosine + gather(heads, constant(partners), 3) * (sine * constant(signs))
    return turned if 2 * half == size else concat([turned, cut(heads, 3, 2 * half, size)], 3)


@lowers("com.microsoft.RotaryEmbedding", limits="No `scale` or `is_packed_batching`")
def rotary_embedding(node: Node) -> Tensor:
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    x, places, count = node[0], node[1], node.attribute("num_heads", 0)
    half = node.attribute("rotary_embedding_dim", 0) // 2
    heads = x if x.rank == 4 else _heads(x, count or _features(x) // (2 * _features(node[2])))
    if places.rank < 2:  # only the first position
        places = unsqueeze(arange(0, length(heads, 2)), [0]) + reshape(places, [1, 1])
    is_interleaved = bool(node.attribute("interleaved", 0))
    y = _rotated(heads, places, node[2], node[3], half or _features(heads) // 2, is_interleaved)
    return y if x.rank == 4 else _merged(y)


def _appended(past: Tensor | None, new: Tensor, kept: Tensor, size: Tensor) -> Tensor:
    """A cache of `size` steps. For each item: `kept` steps of the past, then the new ones, then zeros."""
    zeros = fill(vector(shape_of(new, 0, 2), 1, length(new, 3)), constant(0.0))
    joined, count = concat([new, zeros, *([past] if past else [])], 2), length(new, 2)
    places, kept = along(arange(0, size), 2, 3), along(kept, 0, 3)
    sources = select(places < kept, places + (count + 1), select(places - kept < count, places - kept, count))
    items, heads = (along(arange(0, length(new, axis)), axis, 3) for axis in (0, 1))
    return by_offsets(joined, [items, heads, sources])


@lowers(
    "com.microsoft.GroupQueryAttention",
    limits="Needs MNN's Module API. Causal, with a float cache, and no inputs after `sin_cache`",
)
def grouped_attention(node: Node) -> Lowered:
    if any(node.values[9:]):
        raise Refusal("it has an input after `sin_cache`")
    for name, *usual in (("causal", 1), ("qk_output", 0), ("sliding_window_cache", 0), ("smooth_softmax", 0, -1)):
        node.choice(name, *usual)
    count, shared = node.attribute("num_heads", 0), node.attribute("kv_num_heads", 0)
    if shared < 1 or count % shared:
        raise Refusal("its num_heads is not a multiple of its kv_num_heads")
    if node.optional(1):
        query, key, value = _heads(node[0], count), _heads(node[1], shared), _heads(node[2], shared)
    else:
        query, key, value = split(_heads(node[0], count + 2 * shared), 1, [count, shared, shared])
    steps, size, past = length(query, 2), _features(query), node.optional(3)
    ends = reshape(node[5], [-1]) + 1
    total = item(reshape(node[6], [1]), 0)  # a stored model does not tell that an input is a scalar; this does
    kept = (ends - steps) * unequal(total, steps)  # a first prompt has no past, and may be padded at its end
    places = unsqueeze(kept, [1]) + arange(0, steps)

    is_interleaved = bool(node.attribute("rotary_interleaved", 0))
    if node.attribute("do_rotary", 0):
        query, key = (_rotated(x, places, node[7], node[8], _features(node[7]), is_interleaved) for x in (query, key))
    room = maximum(total, length(past, 2)) if past else total
    keys, values = _appended(past, key, kept, room), _appended(node.optional(4), value, kept, room)

    # The heads that share their keys become more rows of one product.
    rows = reshape(query * float(node.attribute("scale") or size**-0.5), [0, shared, -1, size])
    scores = reshape(matmul(rows, keys, transpose_b=True), vector(0, count, steps, room))
    if cap := node.attribute("softcap", 0.0):
        scores = unary("TANH", scores / cap) * cap
    at, own = positions(scores, 3), unsqueeze(places, [1, 3])
    is_seen = (at <= own) * (at < along(ends, 0, 4))
    if (window := node.attribute("local_window_size", -1)) == 0:
        raise Refusal("its local_window_size is 0")
    if window > 0:
        is_seen = is_seen * (at > own - window)
    weights = reshape(softmax(select(is_seen, scores, _MASKED), -1), vector(0, shared, -1, room))
    heads = reshape(matmul(weights, values), [0, count, -1, size]).assume(dims=query.shape)
    if window > 0:  # a row of padding whose window ends up beyond the prompt gives zeros
        heads = select(own - (window - 1) < along(ends, 0, 4), heads, 0)
    return [_merged(heads), keys, values]
