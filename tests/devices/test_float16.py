"""No rewrite makes a model worse in float16 arithmetic."""

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.frontends.onnx.models import parsed
from tests.support.mnn import relative_error
from tests.support.nets import Builder, floats, half_weights, packed_weights


def picture(b, scale=1.0, channels=8, side=4):
    return b.input(1, channels, side, side, value=b.normal(1, channels, side, side) * np.float32(scale))


def conv(b, x, scale, kernel=1, channels=8, **options):
    y = b.conv(x, channels, channels, kernel, weights=b.normal(channels, channels, kernel, kernel) * scale, **options)
    b.last.main.bias = floats(np.zeros(channels))
    return y


def times(b, x, factor):
    return b.binary("MUL", x, b.const(np.asarray(factor, "float32")))


def by_channel(*values):
    return np.resize(values, 8).reshape(1, 8, 1, 1)


def scaled_norm(b):
    gamma = {"gamma": floats(np.full(16, 1e-3)), "beta": floats(np.zeros(16))}
    return times(b, times(b, b.layer_norm(b.plain_input(2, 16), 16, **gamma), 2**-12), 1.0)


HARMFUL = {
    "pcm into a convolution": lambda b: conv(b, b.binary("REALDIV", picture(b, 8000), b.const(32768.0)), 0.01),
    "pcm into integer weights": lambda b: conv(b, times(b, picture(b, 8000), 2**-15), 0.01, encode=packed_weights),
    "pcm in some channels": lambda b: conv(b, times(b, picture(b, by_channel(8000, 1)), by_channel(2**-13, 1)), 0.002),
    "large inputs into Winograd": lambda b: conv(b, times(b, picture(b, 8000, 32, 24), 2**-12), 1.0, 3, 32),
    "a small factor after": lambda b: times(b, conv(b, picture(b, 8000), 0.002), 2**-13),
    "a large factor after": lambda b: times(b, conv(b, picture(b, 0.001), 30.0), 10000),
    "a quiet channel": lambda b: conv(b, times(b, conv(b, picture(b, 8000), 0.002), by_channel(2**-13, 1e-2)), 1.0),
    "two large factors": lambda b: times(b, times(b, picture(b, 0.01), 300), 300),
    "two small factors": lambda b: times(b, times(b, picture(b, 8000), 0.0005), 0.0005),
    "two small convolutions": lambda b: conv(b, conv(b, picture(b, 8000), 3e-4), 3e-4),
    "two large convolutions": lambda b: conv(b, conv(b, picture(b, 0.001), 300.0), 300.0),
}
ORDINARY = {
    "pixels": lambda b: conv(b, b.binary("REALDIV", picture(b, 100), b.const(255.0)), 0.05, 3),
    "a channel that training switched off": lambda b: times(b, conv(b, picture(b), 0.1), by_channel(1e-9, 1, 0, 2)),
    "two factors": lambda b: conv(b, times(b, times(b, picture(b), 30), 0.02), 0.1),
}


def before_and_after(build, tmp_path, **options):
    b = Builder()
    build(b)
    model = graphopt.load(b.write(tmp_path / "before.mnn"))
    report = model.optimize(**options)
    model.save(tmp_path / "after.mnn")
    return b.sample, report


@pytest.mark.parametrize("case", [*HARMFUL, *ORDINARY])
def test_optimizing_does_no_harm(case, run, there, tmp_path):
    sample, _ = before_and_after((HARMFUL | ORDINARY)[case], tmp_path)
    ((name, exact),) = run(tmp_path / "before.mnn", sample).items()
    before, after = (
        there("a76")(tmp_path / f"{when}.mnn", sample, precision="low")[name] for when in ("before", "after")
    )
    assert relative_error(exact, after) < max(2e-3, 1.5 * relative_error(exact, before))


@pytest.mark.parametrize("case", HARMFUL)
def test_harmful_folds_are_not_made(case, tmp_path):
    _, report = before_and_after(HARMFUL[case], tmp_path)
    computing = {kind: count for kind, count in report.op_counts_after.items() if kind not in ("Input", "Const")}
    assert sum(computing.values()) == 2


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_folds_go_on(case, tmp_path):
    assert before_and_after(ORDINARY[case], tmp_path)[1].op_counts_after == {"Input": 1, "Convolution": 1}


def test_a_norm_does_not_take_a_factor_that_would_sink_its_gamma(tmp_path):
    assert before_and_after(scaled_norm, tmp_path)[1].op_counts_after["BinaryOp"] == 1


def test_float16_weights_are_rounded_again_only_when_asked(run, cli, tmp_path):
    def build(b):
        return times(b, conv(b, times(b, picture(b), 0.3), 0.1, encode=half_weights), 0.7)

    sample, report = before_and_after(build, tmp_path)
    (exact,), (result,) = (run(tmp_path / f"{when}.mnn", sample).values() for when in ("before", "after"))
    assert np.array_equal(exact, result)
    assert report.approximate_gain == 4 and "`approximate=True` would remove 4 more" in report.notes[0]
    assert before_and_after(build, tmp_path, approximate=True)[1].ops_after == report.ops_after - 4
    assert "rounded again" in cli("optimize", tmp_path / "before.mnn", "-o", tmp_path / "o.mnn", "--approximate").stdout


def test_a_power_of_two_needs_no_rounding(tmp_path):
    _, report = before_and_after(lambda b: times(b, conv(b, picture(b), 0.1, encode=half_weights), 4), tmp_path)
    assert (report.ops_after, report.notes) == (2, [])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda b: conv(b, picture(b), 3e-7), "lose precision"),
        (lambda b: times(b, picture(b), 2e-7), "lose precision"),
        (lambda b: conv(b, picture(b), 1e5), "past 65,504"),
        (lambda b: times(b, picture(b), 90000), "past 65,504"),
        (lambda b: b.scale(conv(b, picture(b), 1e-3), 8), None),
        (lambda b: b.binary("ADD", picture(b), b.const(1e-12)), None),
        (lambda b: b.op(OpType.ConvertTensor, [picture(b)], t.TensorConvertInfo(dest=Layout.NCHW)), None),
    ],
)
def test_check_finds_values_that_float16_cannot_hold(build, words, tmp_path):
    build(b := Builder())
    report = graphopt.check(b.write(tmp_path / "m.mnn"))
    found = [finding.message for finding in report.findings if finding.code == "float16"]
    assert report.ok and ([words in message for message in found] == [True] if words else not found)


def test_nothing_overflows_inside_gelu(there, tmp_path):
    graphopt.convert(parsed("(float[128] x) => (y) { y = Gelu(x) }"), tmp_path / "m.mnn")
    sample = {"x": np.resize(np.float32([-6e4, -300, 300, 13000, 6e4]), 128)}
    assert not any(layer.overflows for layer in graphopt.profile(tmp_path / "m.mnn", inputs=sample).layers)
    found = there("a76")(tmp_path / "m.mnn", sample, precision="low")["y"]
    np.testing.assert_allclose(found, sample["x"].clip(0), rtol=4e-3, atol=1e-3)


def test_cubic_weights_do_not_cancel(there, tmp_path):
    """Each pixel is 1, and so is each result. The positions are exact in float16, so only the weights can be off."""
    model = parsed('(float[1,1,4,8] x, float[1,1,128,2] grid) => (y) { y = GridSample<mode="cubic">(x, grid) }')
    across = np.arange(-64, 64, dtype="float32") / 256
    sample = {"x": np.ones((1, 1, 4, 8), "float32"), "grid": np.stack([across, across / 4], -1)[None, None]}
    graphopt.convert(model, tmp_path / "m.mnn")
    assert np.abs(there("a76")(tmp_path / "m.mnn", sample, precision="low")["y"] - 1).max() < 3e-3


@pytest.mark.parametrize("command", [graphopt.optimize, lambda *paths: graphopt.quantize(*paths, fp16=True)])
def test_large_averages_of_other_tools_are_mended(command, there, tmp_path):
    b = Builder()
    x = b.conv(b.input(1, 8, 90, 90), 8, 16, kernel=1, relu=True)
    window = t.Pool(type=t.PoolType.AVEPOOL, kernelX=80, kernelY=80, strideX=5, strideY=5)
    whole = b.op(OpType.Pooling3D, [x], t.Pool3D(isGlobal=True, type=t.PoolType.AVEPOOL))
    original = b.write(tmp_path / "original.mnn", whole, b.op(OpType.Pooling, [x], window))
    command(original, tmp_path / "m.mnn")
    expected = there("a76")(original, b.sample)
    before, after = (there("a76")(path, b.sample, precision="low") for path in (original, tmp_path / "m.mnn"))
    assert len(expected) == 2
    for name, value in expected.items():
        assert relative_error(value, before[name]) > 0.05 and relative_error(value, after[name]) < 0.005
