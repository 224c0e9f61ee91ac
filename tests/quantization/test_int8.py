"""`quantize --int8`. tests/devices/test_int8.py runs each of its forms."""

import json

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import OpType
from tests.quantization.int8_models import MODELS, samples
from tests.support.mnn import relative_error, stored_net
from tests.support.nets import Builder, packed_weights
from tests.support.places import FIXTURES
from tests.support.samples import digit_images, sample_for

DIGITS = FIXTURES / "digits.mnn"


@pytest.fixture(scope="module")
def images():
    return [{"image": batch} for batch in np.array_split(digit_images(held_out=False)[0][::4], 12)]


@pytest.fixture
def error(run):
    sample = {"image": digit_images(held_out=True)[0]}
    return lambda path: relative_error(run(DIGITS, sample)["logits"], run(path, sample)["logits"])


def in_int8(path):
    return {op.name for op in int8_convolutions(Scope(stored_net(path)))}


def test_from_the_command_line(images, error, cli, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for number, sample in enumerate(images):
        np.savez(folder / f"{number}.npz", **sample)
    flags = "--int8", "--calibration", folder, "--verify"
    said = cli("quantize", DIGITS, "-o", tmp_path / "a.mnn", *flags).stdout
    assert "In int8: 6 of 6 convolutions and 100.0% of the multiply-adds" in said
    assert "slower than float" in said and "`graphopt profile " in said and "FLOAT.mnn" not in said
    report = json.loads(cli("convert", FIXTURES / "digits.onnx", "-o", tmp_path / "b.mnn", *flags, "--json").stdout)
    assert report["min_runtime"] == "3.5.0" and report["quantize"]["int8"]["casts"] <= 6
    for path in (tmp_path / "a.mnn", tmp_path / "b.mnn"):
        assert len(in_int8(path)) == 6 and error(path) < 0.02 and path.stat().st_size < 0.35 * DIGITS.stat().st_size


@pytest.mark.parametrize(
    ("name", "casts"), {"residual": 2, "concat": 2, "nearest": 2, "maximum": 4, "slopes": 3}.items()
)
def test_a_region_runs_through_what_lies_between_layers(name, casts):
    assert graphopt.from_onnx(MODELS[name]).quantize(int8=True, calibration=samples(2, 0)).int8.casts == casts


def test_an_even_number_of_pixels_needs_no_spare_outputs():
    model = graphopt.from_onnx(MODELS["ten outputs of an even number of pixels"])
    model.quantize(int8=True, calibration=samples(2, 0))
    assert [op.main.common.outputCount for op in model.net.oplists if op.type == OpType.Convolution] == [8, 10]


def test_a_model_of_tokens(tmp_path):
    path, random = FIXTURES / "transformer.mnn", np.random.default_rng(0)
    ((name, _),) = sample_for(path).items()
    texts = [{name: random.integers(0, 30, (1, length))} for length in range(4, 16)]
    settings = graphopt.Verify(inputs=texts[::5], tolerance=0.04)
    report = graphopt.quantize(path, tmp_path / "m.mnn", int8=True, calibration=texts, verify=settings).quantize
    assert 0.5 < report.int8.multiply_add_share < 1 and set(report.bytes_after) == {"int8"}


@pytest.mark.parametrize("position", range(6))
def test_a_skipped_layer_stays_as_it_is(position, images, error, tmp_path):
    graphopt.optimize(DIGITS, source := tmp_path / "float.mnn")
    name = graphopt.load(source).quantize(8, plain=True).layers[position].name
    graphopt.quantize(source, out := tmp_path / "m.mnn", int8=True, calibration=images[:4], skip=[name], external=True)
    assert len(in_int8(out)) == 5 and name not in in_int8(out) and error(out) < 0.02
    before, after = (graphopt.load(path).weights for path in (source, out))
    own = [key for key in before if key.startswith(name)]
    assert own and all(np.array_equal(before[key], after[key]) for key in own)


def test_a_target_and_its_recipe(images, tmp_path):
    out, again, recipe = tmp_path / "m.mnn", tmp_path / "again.mnn", tmp_path / "r.toml"
    report = graphopt.quantize(DIGITS, out, int8=True, calibration=images, max_error=0.005, save_recipe=recipe).quantize
    others = graphopt.Verify(inputs={"image": digit_images(held_out=False)[0][2::4]}, tolerance=1.3 * 0.005)
    assert 0 < report.int8.convolutions < 6 and graphopt.verify(DIGITS, out, others).ok
    assert in_int8(out) == {layer.name for layer in report.layers if layer.computes_in_int8}
    graphopt.quantize(DIGITS, again, recipe=recipe, calibration=images)
    assert in_int8(again) == in_int8(out) and recipe.read_text().startswith("version = 2")


def test_a_recipe_of_version_1_keeps_its_layers_in_float(images, error, tmp_path):
    (recipe := tmp_path / "r.toml").write_text('version = 1\n[[rule]]\nlayers = "*hidden*"\nbits = 4\nblock = 32\n')
    report = graphopt.quantize(DIGITS, out := tmp_path / "m.mnn", int8=True, calibration=images, recipe=recipe)
    assert len(in_int8(out)) == 5 and "int4" in report.quantize.bytes_after and error(out) < 0.05


@pytest.mark.parametrize("spike", [30, 1e3, 1e6])
def test_one_wild_pixel_does_no_harm(spike, images, error, tmp_path):
    wild = images[0]["image"].copy()
    wild[0, 0, 3, 3] = spike
    graphopt.quantize(DIGITS, tmp_path / "m.mnn", int8=True, calibration=[{"image": wild}, *images[1:]])
    assert error(tmp_path / "m.mnn") < 0.02


def test_channels_of_unlike_sizes_are_evened_out(run, tmp_path):
    b, sizes = Builder(), np.geomspace(1, 1 / 50, 8).astype("float32")
    b.conv(b.conv(b.conv(b.input(2, 8, 9, 7), 8, 8, 1, relu=True), 8, 8, 3, OpType.ConvolutionDepthwise), 8, 8, 1)
    model = graphopt.load(b.write(tmp_path / "float.mnn"))
    first, bias, second = list(model.weights)[:3]
    for key, factors in ((first, sizes.reshape(8, 1, 1, 1)), (bias, sizes), (second, 1 / sizes.reshape(8, 1, 1, 1))):
        model.weights[key] = model.weights[key] * factors
    graphopt.quantize(model, tmp_path / "m.mnn", int8=True, calibration=samples(6, 0))
    (before,), (after,) = (run(tmp_path / name, b.sample).values() for name in ("float.mnn", "m.mnn"))
    assert relative_error(before, after) < 0.04


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": None}, "needs `calibration`"),
        ({"bits": 4}, "8-bit weights"),
        ({"block": 32}, "cannot be used with `block`"),
        ({"min_runtime": "3.0.0"}, "needs MNN 3.5.0"),
        ({"skip": ["*"]}, "no layer that can be made"),
        ({"max_error": 1e-6}, "cannot be met"),
    ],
)
def test_a_refusal_changes_nothing(options, words, images):
    model = graphopt.load(DIGITS)
    with pytest.raises(graphopt.GraphoptError, match=words):
        model.quantize(int8=True, **{"calibration": images[:3]} | options)
    assert graphopt.diff(model, DIGITS).same


def test_other_commands_leave_the_regions_whole(images, error, tmp_path):
    graphopt.quantize(DIGITS, path := tmp_path / "m.mnn", int8=True, calibration=images[:3])
    before = error(path)
    for step in (graphopt.optimize, graphopt.externalize, lambda a, b: graphopt.quantize(a, b, 16), graphopt.inline):
        step(path, path)
        assert error(path) == pytest.approx(before, rel=0.02) and len(in_int8(path)) == 6


def _conv(b, x, outputs=8):
    return b.conv(x, 8, outputs, 1, encode=lambda w: packed_weights(w, 8, outputs))


def _sum(b, x, **fields):
    return b.op(OpType.BinaryOp, [x, x], t.BinaryOp(opType=t.BinaryOpOperation.ADD, **fields))


def _pool(b, x, kind):
    return b.op(OpType.Pooling, [x], t.Pool(type=kind, isGlobal=True))


@pytest.mark.parametrize(
    ("build", "severity", "words"),
    [
        (lambda b, x: [x, _sum(b, x, activationType=1)], "error", "clamps at the quantized value 0"),
        (lambda b, x: [x, _pool(b, x, t.PoolType.AVEPOOL)][:1], "warning", "inherits"),
        (lambda b, x: [x, _pool(b, x, t.PoolType.MAXPOOL)], "warning", "a maximum in int8"),
        (lambda b, x: [x, _conv(b, x, 10)], "warning", "i8mm"),
        (lambda b, x: [x, b.conv(x, 8, 8)], "warning", "float weights"),
        (lambda b, x: [odd := b.plain_input(3, 3, name="z"), _sum(b, odd)], "warning", "last elements"),
    ],
)
def test_check_knows_the_traps(build, severity, words, tmp_path):
    b = Builder()
    marked = build(b, b.input(1, 8, 4, 4))
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    info = t.TensorQuantInfo(scale=0.03, zero=-20, type=t.DataType.DT_INT8)
    model.net.extraTensorDescribe = [t.TensorDescribe(index=index, quantInfo=info) for index in marked]
    assert [found.severity for found in graphopt.check(model).findings if words in found.message] == [severity]


def test_a_layer_too_large_for_an_image_stays_in_float(tmp_path):
    """A GPU would hand it back to the CPU, which would read its floats as int8."""
    b = Builder()
    b.conv(b.conv(b.conv(b.input(1, 8, 1, 4100), 8, 8, 1), 8, 16, 1), 16, 8, 1)
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    layers = model.quantize(int8=True, calibration=[b.sample]).layers
    assert [layer.computes_in_int8 for layer in layers] == [True, False, False] and "a GPU" in layers[1].note
    model.save(tmp_path / "q.mnn")
    assert not any("too large" in finding.message for finding in graphopt.check(tmp_path / "q.mnn").findings)
    model.net.oplists[0].main.dims[3] *= 2
    model.save(tmp_path / "wide.mnn")
    assert any("too large" in finding.message for finding in graphopt.check(tmp_path / "wide.mnn").findings)
