"""Ops that have no lowering, but only constant inputs."""

import numpy as np
import pytest

import graphopt
from graphopt.frontends.onnx import folding
from tests.frontends.onnx.models import ints, normal, parsed

MEL = "(float[4,129] x) => (y) { m = MelWeightMatrix(bands, frame, rate, low, high) y = MatMul(x, m) }"


def mel(bands=20):
    sizes = {"bands": np.array(bands), "frame": np.array(256), "rate": np.array(8000)}
    return parsed(MEL, **sizes, low=np.array(50, "float32"), high=np.array(3800, "float32"))


def test_they_are_computed_beforehand(agrees):
    agrees(mel(), {"x": normal(4, 129)})
    graph = """(float[3] x) => (y, counts, z) {
        d = Det(m) y = Mul(x, d) u, , , counts = Unique(ids) s = Add(bytes, bytes) z = Cast<to=1>(s) }"""
    agrees(parsed(graph, m=normal(3, 2, 2), ids=ints(4, 1, 4), bytes=np.uint8([3, 200])), {"x": normal(3)})


def test_size_and_time_are_limited(monkeypatch):
    with pytest.raises(graphopt.UnsupportedError, match="too many to compute"):
        graphopt.from_onnx(mel(bands=10**6))
    monkeypatch.setattr(folding, "MAX_LINES", 100)
    with pytest.raises(graphopt.UnsupportedError, match="takes too long"):
        graphopt.from_onnx(mel())


@pytest.mark.parametrize("node", ["RandomNormalLike(w)", "Bernoulli(w)", "Dropout(w, half, yes)"])
def test_noise_is_never_frozen(node):
    constants = {"w": np.float32([0.5] * 3), "half": np.array(0.5, "float32"), "yes": np.array(True)}
    with pytest.raises(graphopt.UnsupportedError):
        graphopt.from_onnx(parsed(f"(float[3] x) => (y) {{ n = {node} y = Add(x, n) }}", **constants))
