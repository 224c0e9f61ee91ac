"""`--fp16-safe` where values come near zero or infinity. The emulated A76 judges what it calls safe.

More random graphs: python -m tests.devices.test_near_zero 0 500
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import graphopt
from graphopt.quantization.float16.simulation import Arithmetic, in_float16
from graphopt.runtime.options import FLOAT16_ARITHMETIC_ERROR
from tests.frontends.onnx.models import ints, narrowed, parsed, reference_session
from tests.support.devices import launcher
from tests.support.mnn import Runtime, relative_error, run_on

_SHAPE = 1, 8, 6, 6
_PORTS = "(float[1,8,6,6] x) => (y)"


def image(seed, black=True):
    x = np.random.default_rng(seed).standard_normal(_SHAPE, "float32")
    x[..., : 2 * black] = 0
    return {"x": x}


def after_a_convolution(nodes, **numbers):
    w = np.random.default_rng(0).standard_normal((8, 8, 1, 1), "float32")
    constants = {name: np.float32(value) for name, value in numbers.items()}
    return parsed(f"{_PORTS} {{ c = Conv(x, w) {nodes} }}", w=w, axes=ints(1), **constants)


_SUM = "q = Mul(c, c) s = ReduceSum(q, axes)"
EPSILONS = {
    "a normalized image": after_a_convolution("n = ReduceL2(c, axes) k = Clip(n, tiny) y = Div(c, k)", tiny=1e-12),
    "a log of silence": after_a_convolution("p = Mul(c, c) k = Add(p, tiny) y = Log(k)", tiny=1e-10),
    "a log of a clip": after_a_convolution("p = Sigmoid(c) q = Mul(p, c) k = Max(q, tiny) y = Log(k)", tiny=1e-30),
    "under a root": after_a_convolution(f"{_SUM} k = Add(s, tiny) r = Sqrt(k) y = Div(c, r)", tiny=1e-20),
    "an inverse root": after_a_convolution(f"{_SUM} k = Max(s, tiny) r = Pow(k, p) y = Mul(c, r)", tiny=1e-12, p=-0.5),
    "a reciprocal": after_a_convolution(
        "t = Tanh(c) n = ReduceL1(t, axes) k = Add(n, tiny) r = Reciprocal(k) y = Mul(c, r)", tiny=1e-6
    ),
}


def float16_findings(path):
    return [finding.message for finding in graphopt.check(path).findings if finding.code == "float16"]


@pytest.mark.parametrize("name", EPSILONS)
def test_an_epsilon_is_named_and_fixed(name, run, there, tmp_path):
    plain, safe, sample = tmp_path / "plain.mnn", tmp_path / "safe.mnn", image(1)
    (expected,) = reference_session(EPSILONS[name]).run(None, sample)
    graphopt.convert(EPSILONS[name], plain)
    # Users' samples need not hold the input that the epsilon is there for.
    graphopt.convert(EPSILONS[name], safe, fp16_safe=True, calibration=[image(0, black="log" in name)])
    assert any("an epsilon this small" in message for message in float16_findings(plain))
    assert not float16_findings(safe)
    assert relative_error(expected, run(safe, sample)["y"]) < 1e-3
    before, after = (there("a76")(path, sample, precision="low")["y"] for path in (plain, safe))
    assert not relative_error(expected, before) < 0.1 and relative_error(expected, after) < 0.02


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_row_that_a_mask_leaves_empty(kind, run, there, tmp_path):
    source = parsed(
        f"(float[1,8,6,6] x, {kind}[6,6] m) => (float[1,8,6,6] y) {{ y = Attention(x, x, x, m) }}", opset=23
    )
    plain, safe = tmp_path / "plain.mnn", tmp_path / "safe.mnn"

    def sample(diagonal):
        kept = np.tri(6, k=diagonal, dtype=bool)
        return narrowed(image(0) | {"m": kept if kind == "bool" else np.where(kept, 0, -np.inf)})

    graphopt.convert(source, plain)
    graphopt.convert(source, safe, fp16_safe=True, calibration=[sample(0)])  # which leaves no row empty
    assert any("mask leaves empty" in message for message in float16_findings(plain)) and not float16_findings(safe)
    expected = run(plain, sample(-1))["y"]
    assert not expected[..., 0, :].any() and relative_error(expected, run(safe, sample(-1))["y"]) < 1e-6
    assert relative_error(expected, there("a76")(safe, sample(-1), precision="low")["y"]) < 0.01


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("p = Mul(c, large) s = Sigmoid(p) k = Sub(one, s) e = Add(k, tiny) y = Log(e)", "an error of"),
        ("p = Mul(c, large) t = Softmax<axis=1>(p) s = Sqrt(t) y = Log(s)", "an error of|NaN"),
        ("a = Abs(c) p = Sub(shift, a) e = Exp(p) s = ReduceSum(e, axes) y = Div(e, s)", "NaN.*starting at the tensor"),
    ],
)
def test_what_has_no_fix_is_refused(nodes, why, tmp_path):
    source = after_a_convolution(nodes, large=2, one=1, tiny=1e-7, shift=-40)
    with pytest.raises(graphopt.UnsupportedError, match=why):
        graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, calibration=[image(0)])


def test_a_blur_can_turn_zeros_negative(there, tmp_path):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, 32, 24, 24), "float32"), random.random((32, 32, 3, 3), "float32") / 10
    x[..., :10] = 0
    nodes = "q = Mul(x, x) c = Conv<pads=[1,1,1,1]>(q, w) k = Add(c, epsilon) y = Sqrt(k)"
    source = parsed(f"(float[1,32,24,24] x) => (y) {{ {nodes} }}", w=w, epsilon=np.float32(1e-3))
    graphopt.convert(source, tmp_path / "plain.mnn")
    assert np.isnan(there("a76")(tmp_path / "plain.mnn", {"x": x}, precision="low")["y"]).any()
    with pytest.raises(graphopt.UnsupportedError, match="NaN"):
        graphopt.convert(source, tmp_path / "safe.mnn", fp16_safe=True, calibration=[{"x": x}])


def test_a_branch_that_is_not_chosen_may_overflow(there, tmp_path):
    source, sample = after_a_convolution("p = Mul(c, large) y = Elu(p)", large=4), image(0)
    graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, calibration=[sample])
    (expected,) = reference_session(source).run(None, sample)
    assert np.exp(expected.max()) > 65504
    assert relative_error(expected, there("a76")(tmp_path / "m.mnn", sample, precision="low")["y"]) < 0.01


def test_the_inside_of_a_loop_is_tried(tmp_path):
    body = "b (int64 i, bool go, float[1,8,6,6] h) => (bool on, float[1,8,6,6] g)"
    steps = "on = Identity(go) p = Mul(h, large) q = Mul(p, p) r = Sqrt(q) g = Div(r, large)"
    source = parsed(
        f"(float[1,8,6,6] x, int64 n) => (y) {{ y = Loop<body = {body} {{ {steps} }}>(n, yes, x) }}",
        large=np.float32(1000),
        yes=np.array(True),
    )
    with pytest.raises(graphopt.UnsupportedError, match="rounded to float16"):
        graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, calibration=[image(0) | {"n": np.int32(2)}])


@pytest.mark.parametrize("clips", [True, False])
def test_the_simulation_rounds_as_numpy_does(clips, run, tmp_path):
    random = np.random.default_rng(0)
    x = np.float32(
        [*(random.standard_normal(995) * 10 ** random.uniform(-10, 6, 995)), 0, np.inf, -np.inf, np.nan, 7e4]
    )
    model = graphopt.from_onnx(parsed("(float[1000] x) => (y) { y = Neg(x) }"))
    model._state.program = in_float16(model._state.program, Arithmetic(clips, loses_digits=True))
    model.save(tmp_path / "m.mnn")
    with np.errstate(over="ignore"):
        expected = -(x.clip(-65504, 65504) if clips else x).astype("float16").astype("float32")
    found = run(tmp_path / "m.mnn", {"x": x})["y"]
    np.testing.assert_allclose(found, expected, rtol=2**-10)  # a tie may go either way
    assert (found == expected).mean() > 0.98


# Each reads {a} and perhaps {b}, and writes {y}. {t} and {u} are its own, {e} is an epsilon and {k} a factor.
_STEPS = [
    "{y} = Conv({a}, {w})",
    "{y} = Conv<pads=[1,1,1,1]>({a}, {v})",
    "{y} = Mul({a}, {k})",
    "{y} = Mul({a}, {b})",
    "{y} = Add({a}, {b})",
    "{y} = MatMul({a}, {b})",
    "{y} = Softmax({a})",
    "{y} = Exp({a})",
    "{y} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({a})",
    *(f"{{y}} = {name}({{a}})" for name in ("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Gelu", "Elu", "Mish")),
    '{y} = Gelu<approximate="tanh">({a})',
    "{y} = LayerNormalization<epsilon=1e-12>({a}, ones)",
    "{t} = ReduceL2({a}, axes) {u} = Max({t}, {e}) {y} = Div({a}, {u})",
    "{t} = ReduceSumSquare({a}, axes) {u} = Add({t}, {e}) {t}r = Pow({u}, root) {y} = Mul({a}, {t}r)",
    "{t} = Mul({a}, {a}) {u} = Add({t}, {e}) {y} = Log({u})",
    "{t} = Abs({a}) {u} = Add({t}, {e}) {y} = Div({b}, {u})",
    "{t} = Abs({a}) {u} = Add({t}, {e}) {y} = Pow({u}, power)",
    "{t} = ReduceMean({a}, axes) {y} = Sub({a}, {t})",
    "{t} = Add({a}, {k}) {u} = ReduceL2({t}, axes) {u}n = Div({t}, {u}) {y} = Acos({u}n)",
    "{t} = Softmax({a}) {u} = Add({t}, {e}) {y} = Log({u})",
    "{t} = Mul({a}, {a}) {u} = Add({t}, {e}) {u}r = Sqrt({u}) {u}n = Div({a}, {u}r) {y} = Asin({u}n)",
    "{t} = Sigmoid({a}) {u} = Sub(one, {t}) {u}e = Add({u}, {e}) {y} = Log({u}e)",
]


def random_model(seed):
    random, names, nodes = np.random.default_rng(seed), ["x"], []
    constants = {"ones": np.ones(6), "one": 1, "power": -0.3, "root": -0.5}
    for at in range(random.integers(2, 6)):
        own = {letter: f"{letter}{at}" for letter in "ytuekwv"}
        factor = 10 ** random.uniform(-4, 3) if random.random() < 0.5 else 1
        constants |= {own["e"]: 10 ** random.uniform(-14, -3), own["k"]: 10 ** random.uniform(-5, 3)}
        constants |= {own[w]: random.standard_normal((8, 8, n, n)) * factor / 3 / n for w, n in (("w", 1), ("v", 3))}
        nodes.append(random.choice(_STEPS).format(a=names[-1], b=random.choice(names), **own))
        names.append(own["y"])
    numbers = {name: np.float32(value) for name, value in constants.items()}
    return parsed(f"{_PORTS} {{ {' '.join(nodes)} y = Identity({names[-1]}) }}", axes=ints(1), **numbers)


def is_called_safe(seed, on_a76, path):
    source, sample = random_model(seed), image(seed)
    try:
        graphopt.convert(source, path, fp16_safe=True, calibration=[sample])
    except (graphopt.UnsupportedError, graphopt.RunError) as error:
        assert "cannot be made safe" in str(error) or "gives NaN or infinity on a calibration sample" in str(error)
        return False
    (expected,), found = reference_session(source).run(None, sample), on_a76(path, sample, precision="low")["y"]
    assert np.isfinite(found).all(), seed
    assert not expected.any() or relative_error(expected, found) < 2 * FLOAT16_ARITHMETIC_ERROR, seed
    return True


def test_random_graphs_that_are_called_safe_are(there, tmp_path):
    verdicts = [is_called_safe(seed, there("a76"), tmp_path / f"{seed}.mnn") for seed in range(4)]
    assert sum(verdicts) >= 2


@pytest.mark.parametrize(
    ("seed", "is_fixed"),
    [
        pytest.param(15, True, id="a factor between an epsilon and its root"),
        pytest.param(156, True, id="the inside of MNN's GELU"),
        pytest.param(169, False, id="a product that cancels in a divisor"),
        pytest.param(206, False, id="a convolution that cancels in a divisor"),
        pytest.param(215, False, id="a long sum of subnormals"),
    ],
)
def test_random_graphs_that_go_wrong_inside_an_op(seed, is_fixed, there, tmp_path):
    assert is_called_safe(seed, there("a76"), tmp_path / "m.mnn") == is_fixed


def test_the_simulation_keeps_nan_where_x86_drops_it(run, tmp_path):
    nodes = (
        "q = Mul(x, x) d = Sub(q, q) m = Max(d, one) c = Clip(d, zero, one) s = Sigmoid(d) y = Concat<axis=0>(m, c, s)"
    )
    model = graphopt.from_onnx(parsed(f"(float[8] x) => (y) {{ {nodes} }}", zero=np.float32(0), one=np.float32(1)))
    model._state.program = in_float16(model._state.program, Arithmetic(clips=True, loses_digits=True))
    model.save(tmp_path / "m.mnn")
    assert np.isnan(run(tmp_path / "m.mnn", {"x": np.full(8, 300, "float32")})["y"]).all()


if __name__ == "__main__":
    with Runtime() as runtime, tempfile.TemporaryDirectory() as folder:
        a76 = functools.partial(run_on, runtime, python=launcher("a76"))
        seeds = range(*map(int, sys.argv[1:]))
        print(sum(is_called_safe(seed, a76, Path(folder, f"{seed}.mnn")) for seed in seeds), "were called safe")
