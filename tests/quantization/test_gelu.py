"""A lossy result takes GELU's tanh approximation."""

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.models import parsed, reference_session
from tests.support.mnn import relative_error

_random = np.random.default_rng(0)
UP, DOWN = (_random.standard_normal(shape, "float32") / 6 for shape in ((32, 64), (64, 32)))
MLP = parsed("(float[1,n,32] x) => (y) { h = MatMul(x, up) g = Gelu(h) y = MatMul(g, down) }", up=UP, down=DOWN)
GATED = parsed("(float[1,n,32] x) => (y) { h = MatMul(x, up) g = Gelu(h) y = Mul(g, h) }", up=UP)
SAMPLES = [{"x": _random.standard_normal((1, 20, 32), "float32")} for _ in range(6)]


def arithmetic(path):
    return [op.main.opType.name for op in graphopt.load(path).net.oplists if hasattr(op.main, "opType")]


@pytest.mark.parametrize("options", [{"bits": 8}, {"bits": 8, "plain": True}, {"fp16": True}, {"int8": True}], ids=str)
@pytest.mark.parametrize("optimize", [False, True])
def test_a_lossy_result_has_one_op_for_gelu(options, optimize, run, tmp_path):
    graphopt.convert(MLP, tmp_path / "exact.mnn", optimize=optimize)
    given = {"calibration": SAMPLES} if "int8" in options else {}
    report = graphopt.quantize(tmp_path / "exact.mnn", tmp_path / "m.mnn", **options, **given).quantize
    assert any("tanh approximation" in note for note in report.notes)
    assert [name for name in arithmetic(tmp_path / "m.mnn") if name != "MUL" or not given] == ["GELU"]
    (expected,) = reference_session(MLP).run(None, SAMPLES[0])
    limit = 0.002 if "fp16" in options else 0.03
    assert relative_error(expected, run(tmp_path / "m.mnn", SAMPLES[0])["y"]) < limit


@pytest.mark.parametrize("options", [{"fp32": True}, {"max_error": 0.0005, "widths": [8, 16]}], ids=str)
def test_float32_and_a_tight_limit_keep_the_exact_one(options, tmp_path):
    graphopt.convert(MLP, tmp_path / "m.mnn", **options)
    assert "SIGMOID" in arithmetic(tmp_path / "m.mnn")


@pytest.mark.parametrize(("model", "left"), [(MLP, ["GELU"]), (GATED, ["GELU", "MUL"])], ids=["folded", "gated"])
def test_approximate_finds_our_own_form_again(model, left, run, tmp_path):
    graphopt.convert(model, tmp_path / "exact.mnn")
    assert graphopt.optimize(tmp_path / "exact.mnn", tmp_path / "m.mnn", approximate=True).optimize.lossy
    assert arithmetic(tmp_path / "m.mnn") == left
    (expected,) = reference_session(model).run(None, SAMPLES[0])
    errors = [relative_error(expected, run(tmp_path / name, SAMPLES[0])["y"]) for name in ("exact.mnn", "m.mnn")]
    assert errors[0] < 2e-5 and errors[1] < 1e-3
