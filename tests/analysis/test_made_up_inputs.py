"""Without samples, a sound model passes whatever sizes and values it needs, and an unsound one does not."""

import numpy as np
import onnx
import pytest

import graphopt
from tests.frontends.onnx.models import normal, parsed

CASES = {
    "a frame of one length": (
        "(float[N,L] x) => (y) { y = MatMul(x, w) }",
        {"w": normal(512, 4)},
        ({"x": [1, 512]}, "seeded noise"),
    ),
    "a state whose batch is second": (
        "(float[N,L] x, float[2,N,4] state) => (y) { m = ReduceMean(x, one) s = Reshape(state, row) "
        "y = Concat<axis=1>(m, s) }",
        {"one": np.array([1]), "row": np.array([1, 8])},
        ({"x": [1, 64], "state": [2, 1, 4]}, "seeded noise"),
    ),
    "a mask over a cache": (
        "(float[1,S] x, float[1,P] past, float[1,T] mask) => (y) { all = Concat<axis=1>(past, x) "
        "t = Transpose(mask) y = MatMul(all, t) }",
        {},
        ({"x": [1, 64], "past": [1, 64], "mask": [1, 128]}, "seeded noise"),
    ),
    "a logarithm": (
        "(float[1,32] x) => (y) { l = Log(x) y = MatMul(l, w) }",
        {"w": normal(32, 4)},
        ({"x": [1, 32]}, "noise from 0 to 1"),
    ),
    "values above 1": (
        "(float[1,32] x) => (y) { l = Log(x) y = Sqrt(l) }",
        {},
        ({"x": [1, 32]}, "noise from 1 to 2"),
    ),
    "an index into one row": (
        "(float[1,8] x, int64[1] at) => (y) { y = Gather(x, at) }",
        {},
        ({"x": [1, 8], "at": [1]}, "seeded noise, and zeros for integers"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_sound_model_passes(case, tmp_path):
    graph, weights, expected = CASES[case]
    report = graphopt.convert(parsed(graph, **weights), tmp_path / "m.mnn", verify=True).verification
    assert report.ok and (report.input_shapes, report.made_up_inputs) == expected


def verified(tmp_path, reference, other, **settings):
    graphopt.convert(other, tmp_path / "m.mnn")
    onnx.save(reference, tmp_path / "m.onnx")
    return graphopt.verify(tmp_path / "m.onnx", tmp_path / "m.mnn", graphopt.Verify(**settings))


def test_the_model_under_test_has_no_say(tmp_path):
    """These two agree on noise from 0 to 1."""
    report = verified(tmp_path, *(parsed(f"(float[32] x) => (y) {{ y = {op}(x) }}") for op in ("Abs", "Relu")))
    assert not report.ok and report.made_up_inputs == "seeded noise"


def test_a_fault_shows_on_the_other_values_too(tmp_path):
    report = verified(tmp_path, *(parsed(f"(float[32] x) => (y) {{ y = {op}(x) }}") for op in ("Log", "Sqrt")))
    assert not report.ok and report.made_up_inputs == "noise from 0 to 1"


def test_a_model_that_draws_noise_is_told_to_draw_none(tmp_path):
    graph = "(float[32] x, float[2] scales) => (y) {{ a, b = Split<num_outputs=2>(scales) r = {}(x) n = Mul(r, a) "
    graph += "s = Mul(x, b) y = Add(s, n) }}"
    report = verified(tmp_path, parsed(graph.format("RandomNormalLike")), parsed(graph.format("Neg")))
    assert report.ok and report.made_up_inputs.endswith("zeros and a 1 for 'scales'")


@pytest.mark.parametrize(("length", "shapes"), [(77, {}), (512, {"x": [1, 64]})])
def test_a_size_that_is_not_found_or_was_given_wrong(length, shapes, tmp_path):
    model = parsed("(float[N,L] x) => (y) { y = MatMul(x, w) }", w=normal(length, 4))
    with pytest.raises(graphopt.RunError, match="the inputs were made up"):
        verified(tmp_path, model, model, input_shapes=shapes)


def test_the_command_says_so(digits, cli, tmp_path):
    assert "The inputs were made up" in cli("verify", digits, digits).stdout
    np.savez(tmp_path / "s.npz", image=normal(1, 1, 8, 8))
    result = cli("verify", digits, digits, "--inputs", tmp_path / "s.npz")
    assert result.exit_code == 0 and "made up" not in result.stdout
