"""Attention with a cache. onnxruntime is the reference."""

import numpy as np
import pytest
from onnx import helper

from tests.frontends.onnx.models import ints, normal, one_node, random


def contrib(op, operands, samples, **options):
    model = one_node(op, operands, samples, domain="com.microsoft", **options)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("mode", ["linear", "circular"])
@pytest.mark.parametrize("axis", [1, -2])
def test_cache_updates(op, mode, axis):
    def sample(size, count, *starts):
        cache, x = (normal(len(starts), n, 2, 4).swapaxes(1, axis).copy() for n in (size, count))
        return {"cache": cache, "x": x, "at": ints(*starts)}

    samples = sample(7, 3, 4, 0), sample(5, 2, 9 if mode == "circular" else 1)
    op("TensorScatter", ["cache", "x", "at"], *samples, opset=24, mode=mode, axis=axis)
    op("TensorScatter", ["cache", "x"], {name: samples[0][name] for name in ("cache", "x")}, opset=24, axis=axis)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("half", "options"), [(4, {}), (2, {"num_heads": 2, "rotary_embedding_dim": 4})])
def test_rotary_embedding(agrees, interleaved, half, options):
    sizes, operands = ((2, 3), (1, 5)), ["x", "at", normal(12, half), normal(12, half)]
    for samples in (
        [{"x": normal(b, n, 16), "at": random.integers(0, 12, (b, n))} for b, n in sizes],
        [{"x": normal(b, 2, n, 8), "at": ints(n)} for b, n in sizes],
    ):
        agrees(contrib("RotaryEmbedding", operands, samples, interleaved=interleaved, **options), *samples)


def step(count, room, *ends):
    batch = len(ends)
    sample = {name: normal(batch, count, size) for name, size in (("q", 128), ("k", 64), ("v", 64))}
    sample |= {name: normal(batch, 2, room, 32) for name in ("keys", "values")}
    return sample | {"last": np.int32(ends) - 1, "total": np.array(max(ends), "int32")}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "scale": 0.3},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5},
        {"local_window_size": 2},
    ],
)
def test_grouped_attention(agrees, options, is_packed):
    """A prompt, a padded one, a token, tokens at different places, more of a prompt, and a cache with room to spare."""
    samples = [step(3, 0, 3), step(4, 0, 4, 3), step(1, 5, 6), step(1, 5, 6, 3), step(3, 2, 5), step(1, 9, 4)]
    samples.append(step(5, 0, 5, 1))  # rows of padding that a window does not reach the prompt from
    operands = list(samples[0])
    if is_packed:
        operands[1:3] = None, None
        for sample in samples:
            sample["q"] = np.concatenate([sample["q"], sample.pop("k"), sample.pop("v")], 2)
    if "do_rotary" in options:
        operands += [np.cos(normal(12, 16 if is_packed else 8)) for _ in range(2)]
    model = contrib("GroupQueryAttention", operands, samples, outputs=3, num_heads=4, kv_num_heads=2, **options)
    agrees(model, *samples)
