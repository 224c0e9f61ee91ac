"""What today's PyTorch exports, in the forms that are quick. A slow form is only where its hazard can occur."""

import copy
from collections import Counter

import numpy as np
import pytest
from onnx import numpy_helper

import graphopt
from graphopt.mnn.tables import OpType
from tests.frontends.onnx.models import ints, parsed, reference_session
from tests.support.mnn import relative_error

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, "float32")


def graph_of(model):
    converted = graphopt.from_onnx(model)
    converted.optimize()
    return converted.graph


def ops_of(model):
    return Counter(op.type.name for op in graph_of(model))


@pytest.mark.parametrize(("side", "op"), [("14", "Pooling"), ("56", "Reduction"), ("n", "Reduction")])
def test_squeeze_and_excitation_converts_no_image_back(side, op, agrees):
    nodes = "c = Conv(x, w) m = ReduceMean(c, plane) e = Conv(m, w) s = Sigmoid(e) g = Mul(c, s) y = Conv(g, w)"
    model = parsed(
        f"(float[1,16,{side},{side}] x) => (y) {{ {nodes} }}", w=normal(16, 16, 1, 1) / 4, plane=ints(-1, -2)
    )
    graph = graph_of(model)
    (mean,) = (each for each in graph if each.type in (OpType.Pooling, OpType.Reduction))
    assert mean.type.name == op and graph.input(mean).layout.name == ("NC4HW4" if op == "Pooling" else "NHWC")
    length = int(side) if side.isdigit() else 30
    agrees(model, {"x": normal(1, 16, length, length)})


@pytest.mark.parametrize(
    ("nodes", "is_plain"),
    [
        ("c = Conv(x, w, b) y = Tanh(c)", True),
        ("c = Conv(x, w, b) s = Softplus(c) y = Tanh(s)", True),
        ("c = Conv(x, w) n = BatchNormalization(c, one, b, one, one) y = Tanh(n)", True),
        ("s = Add(x, bias) y = Tanh(s)", True),
        ("c = Conv(x, tiny) y = Tanh(c)", False),
        ("s = Div(x, cap) c = Conv(s, w) y = Tanh(c)", False),
        ("c = Conv(x, w, b) t = Transpose(c) s = Div(t, cap) y = Tanh(s)", False),
        ("s = Div(x, cap) y = Tanh(s)", False),
    ],
)
def test_tanh_is_one_op_unless_its_input_may_be_tiny(nodes, is_plain, run, tmp_path):
    weights = normal(8, 8, 1, 1)
    constants = {"w": weights, "tiny": weights * 1e-6, "cap": np.float32(1e6), "b": normal(8), "one": np.ones(8, "f")}
    model = parsed(f"(float[1,8,4,4] x) => (y) {{ {nodes} }}", bias=normal(4), **constants)
    assert ("Select" not in graphopt.convert(model, tmp_path / "m.mnn").optimize.op_counts_after) == is_plain
    sample = {"x": normal(1, 8, 4, 4)}
    (expected,) = reference_session(model).run(None, sample)
    assert relative_error(expected, run(tmp_path / "m.mnn", sample)["y"]) < 1e-5


ATTENTION = parsed(
    """(float[b,2,n,8] q, float[b,2,8,m] k, float[b,2,m,8] v, bool[b,1,n,m] seen) => (y) {
    mask = Where(seen, zero, never) s = MatMul(q, k) t = Add(s, mask) p = Softmax(t)
    lost = IsNaN(p) w = Where(lost, zero, p) y = MatMul(w, v) }""",
    zero=np.float32(0),
    never=np.float32(-np.inf),
)


def test_attention_neither_copies_nor_searches_its_scores():
    graph = graph_of(ATTENTION)
    (softmax,) = (op for op in graph if op.type == OpType.Softmax)
    scores = [graph.output(op) for op in graph if graph.output(op).shape and graph.output(op).rank == 5]
    kinds = [x.producer.type.name for x in scores]
    assert kinds == ["Unsqueeze", "MatMul", "BinaryOp", "Softmax", "BinaryOp", "MatMul"]
    assert scores[0].operands[0].name == "q" and graph.output(softmax).sole_reader


def test_a_row_that_the_mask_leaves_empty_gives_zeros(agrees):
    def sample(batch, rows, columns):
        seen = np.broadcast_to(np.tri(rows, columns, k=-2, dtype=bool), (batch, 1, rows, columns))
        sizes = {"q": (rows, 8), "k": (8, columns), "v": (columns, 8)}
        return {name: normal(batch, 2, *size) for name, size in sizes.items()} | {"seen": seen.copy()}

    agrees(ATTENTION, sample(2, 6, 9), sample(1, 1, 1), sample(3, 20, 20))


def test_a_group_norm_is_scaled_in_the_layout_of_its_convolution(agrees):
    nodes = "n = GroupNormalization<num_groups=2>(c, gamma, beta) s = Sigmoid(n) a = Mul(n, s) y = Conv(a, w)"
    constants = {"gamma": normal(8), "beta": normal(8), "w": normal(8, 8, 1, 1)}
    model = parsed(f"(float[1,8,h,v] x) => (y) {{ c = Conv(x, w) {nodes} }}", opset=21, **constants)
    ops = ops_of(model)
    assert ops["Scale"] == 1 and not ops["BinaryOp"]
    agrees(model, {"x": normal(1, 8, 5, 6)}, {"x": normal(1, 8, 2, 2)})


def test_tokens_become_an_image_without_a_barrier(agrees):
    model = parsed(
        """(float[1,n,8] x, float[h,v] like) => (y) { d = MatMul(x, m) f = Reshape(d, tokens)
        t = Transpose<perm=[0,2,1]>(f) size = Shape(like) s = Concat<axis=0>(front, size) r = Reshape(t, s)
        y = Conv(r, w) }""",
        tokens=ints(1, -1, 8),
        front=ints(1, 8),
        m=normal(8, 8),
        w=normal(8, 8, 1, 1),
    )
    assert not ops_of(model)["BinaryOp"]
    agrees(model, *({"x": normal(1, h * w, 8), "like": normal(h, w)} for h, w in ((2, 4), (3, 5), (1, 1), (8, 8))))


def test_verify_mends_what_onnxruntime_rejects(tmp_path):
    model = parsed(
        '(float[4] x) => (y) { y = ScatterND<reduction="add">(x, at, ones) }',
        at=np.int32([[1], [1], [3]]),
        ones=np.ones(3, "float32"),
    )
    assert graphopt.convert(model, tmp_path / "m.mnn", verify=True).verification.outputs[0].worst_relative_l2 == 0


def test_a_sort_of_too_many_fails_the_run(run, tmp_path, monkeypatch):
    monkeypatch.setattr("graphopt.graph.ops.scatter_extremes.MAX_SORTED", 16)
    model = parsed(
        '(float[4] x, int64[n] at, float[n] new) => (y) { y = ScatterElements<reduction="max">(x, at, new) }'
    )
    graphopt.convert(model, tmp_path / "m.mnn")

    def result(count):
        sample = {"x": np.zeros(4, "float32"), "at": np.zeros(count, "int32"), "new": np.arange(count, dtype="float32")}
        return run(tmp_path / "m.mnn", sample)["y"].tolist()

    assert result(15) == [14, 0, 0, 0]
    with pytest.raises(graphopt.RunError):
        result(16)


def test_a_row_of_the_lowest_float_is_even_and_can_be_made_safe(agrees, tmp_path):
    model = copy.deepcopy(ATTENTION)
    (never,) = (each for each in model.graph.initializer if each.name == "never")
    never.CopyFrom(numpy_helper.from_array(np.finfo("float32").min, "never"))
    seen = np.tri(6, 9, k=-2, dtype=bool)[None, None]
    sample = {"q": normal(1, 2, 6, 8), "k": normal(1, 2, 8, 9), "v": normal(1, 2, 9, 8), "seen": seen}
    agrees(model, sample)
    report = graphopt.convert(model, tmp_path / "safe.mnn", fp16_safe=True, calibration=[sample])
    assert "limited 1 mask to 10,000, to fit float16" in report.optimize.notes


def test_gelu_of_a_masked_value_is_zero(run, tmp_path):
    model = parsed("(float[n] x) => (y) { y = Gelu(x) }", opset=20)
    graphopt.convert(model, tmp_path / "m.mnn")
    assert np.abs(run(tmp_path / "m.mnn", {"x": np.float32([-1e30, -1e9, -10])})["y"]).max() < 1e-6


def test_gelu_keeps_a_nan_that_the_graph_makes(run, tmp_path):
    graphopt.convert(parsed("(float[n] x) => (y) { l = Log(x) y = Gelu(l) }", opset=20), tmp_path / "m.mnn")
    found = run(tmp_path / "m.mnn", {"x": np.float32([-1, 2] * 8)})["y"]
    np.testing.assert_allclose(found, [np.nan, 0.52394] * 8, atol=3e-5)


def test_mish_of_a_constant_keeps_its_small_values(run, tmp_path):
    table = np.linspace(-10, 10, 10_000, dtype="float32")
    model = parsed("(float[1] x) => (y) { m = Mish(table) y = Mul(m, x) }", table=table)
    graphopt.convert(model, tmp_path / "m.mnn")
    (expected,) = reference_session(model).run(None, sample := {"x": np.float32([1])})
    np.testing.assert_allclose(run(tmp_path / "m.mnn", sample)["y"], expected, rtol=1e-3, atol=1e-7)
