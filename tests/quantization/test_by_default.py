"""`quantize` with no samples and no flags: it calibrates, measures, widens, and says so."""

import json

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.quantization import calibration, probes
from graphopt.quantization.algorithms.allocation import Option, damage_of, first_within, frontier, size_of
from graphopt.runtime.process import Runtime
from tests.support.mnn import relative_error
from tests.support.nets import Builder, floats
from tests.support.places import FIXTURES, listing
from tests.support.samples import digit_images

DIGITS = FIXTURES / "digits.mnn"


def chain(path, depth, tail=None):
    b = Builder()
    x = b.input(1, 32, 6, 6)
    for number in range(depth):
        rotation = np.linalg.qr(b.normal(32, 32))[0].astype(np.float32)  # so that errors neither grow nor fade
        x = b.conv(x, 32, 32, kernel=1, weights=rotation, name=f"conv{number}")
        b.last.main.bias = floats(np.zeros(32))
    if tail:
        tail(b, x)
    return b, b.write(path)


def widths(report):
    return {layer.name: layer.encoding_after for layer in report.layers}


def test_it_beats_plain_rounding_on_real_inputs_and_repeats_itself(run, tmp_path):
    images = {"image": digit_images(held_out=True)[0]}

    def error(name, **options):
        graphopt.quantize(DIGITS, tmp_path / name, 4, **options)
        return relative_error(run(DIGITS, images)["logits"], run(tmp_path / name, images)["logits"])

    assert error("a.mnn") < min(0.1, error("plain.mnn", plain=True))
    graphopt.quantize(DIGITS, tmp_path / "b.mnn", 4)
    assert (tmp_path / "a.mnn").read_bytes() == (tmp_path / "b.mnn").read_bytes()


def test_layers_are_widened_until_the_limit_holds_and_the_recipe_repeats_it(cli, run, tmp_path):
    b, path = chain(tmp_path / "m.mnn", 6)
    out, recipe = tmp_path / "q.mnn", tmp_path / "r.toml"
    said = cli("quantize", path, "-o", out, "--bits", 4, "--save-recipe", recipe).stdout
    assert "within the limit of 0.1" in said and "samples of made-up" in said and "of 6 layers got more bits" in said
    assert relative_error(run(path, b.sample)["conv5"], run(out, b.sample)["conv5"]) < 0.13
    again = json.loads(cli("quantize", path, "-o", tmp_path / "again.mnn", "--recipe", recipe, "--json").stdout)
    assert {layer["encoding_after"] for layer in again["quantize"]["layers"]} == {"int4", "int8"}
    assert again["quantize"]["max_error"] is None and out.read_bytes() == (tmp_path / "again.mnn").read_bytes()


def test_no_limit_keeps_the_width_and_still_measures(tmp_path):
    report = graphopt.load(chain(tmp_path / "m.mnn", 6)[1]).quantize(4, max_error="none")
    assert set(widths(report).values()) == {"int4"} and not any(layer.widened for layer in report.layers)
    assert report.output_error > 0.1 and report.made_up_samples and report.max_error is None


def test_a_limit_that_a_recipe_rules_out_writes_nothing(tmp_path):
    _, path = chain(tmp_path / "m.mnn", 3)
    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nlayers = "conv1"\nbits = 2\n')
    with pytest.raises(graphopt.UnsupportedError, match=r"0.1 cannot be met.*raise `max_error`, or change `recipe`"):
        graphopt.quantize(path, tmp_path / "q.mnn", 8, recipe=recipe)
    assert listing(tmp_path) == ["m.mnn", "r.toml"]


def test_shared_weights_stay_shared(run, tmp_path):
    b = Builder()
    x, weights = b.input(1, 64, 4, 4), b.normal(64, 64) / 8
    left, right = (b.conv(each, 64, 64, kernel=1, weights=weights) for each in (x, b.unary("ABS", x)))
    b.binary("SUB", left, right, name="y")
    path = b.write(tmp_path / "m.mnn")
    plain = graphopt.quantize(path, tmp_path / "plain.mnn", 8, plain=True)
    report = graphopt.quantize(path, tmp_path / "q.mnn", 4, max_error=0.02)
    assert report.after.model_bytes == plain.after.model_bytes < 2 * 64 * 64
    assert [layer.widened for layer in report.quantize.layers] == [True, True]
    assert relative_error(run(path, b.sample)["y"], run(tmp_path / "q.mnn", b.sample)["y"]) < 0.02


def test_only_pointwise_layers_get_blocks():
    b = Builder()
    x = b.conv(b.input(1, 128, 4, 4), 128, 128, kernel=1, name="pointwise")
    b.conv(x, 128, 8, name="wide")
    model = graphopt.load(graphopt.to_bytes(b.net()))
    report = model.quantize(4, max_error="none")
    assert [layer.block for layer in report.layers] == [64, None] and model.inspect().min_runtime == "3.0.0"


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (lambda b, x: b.unary("SQRT", b.binary("SUB", b.unary("NEG", b.unary("ABS", x)), b.const([1.0]))), "NaN"),
        (lambda b, x: b.binary("MUL", x, b.const([0.0])), "the same answer every time"),
        (lambda b, x: b.op(t.OpType.Plugin, [x], t.Plugin(type="unknown")), "could not"),
    ],
)
def test_a_model_that_cannot_be_measured(tail, cause, tmp_path):
    _, path = chain(tmp_path / "m.mnn", 1, tail)
    with pytest.raises(graphopt.RunError, match=f"4 bits can ruin a model.*{cause}.*`plain`"):
        graphopt.quantize(path, tmp_path / "q.mnn", 4)
    assert listing(tmp_path) == ["m.mnn"]
    report = graphopt.quantize(path, tmp_path / "q.mnn", 8).quantize
    graphopt.quantize(path, tmp_path / "plain.mnn", 8, plain=True)
    assert report.output_error is None and cause in report.unmeasured
    assert (tmp_path / "q.mnn").read_bytes() == (tmp_path / "plain.mnn").read_bytes()


def test_plain_runs_nothing(monkeypatch):
    monkeypatch.delattr(Runtime, "load")
    report = graphopt.load(DIGITS).quantize(4, plain=True)
    assert report.output_error is report.unmeasured is None and not any(layer.block for layer in report.layers)


def test_a_branch_that_no_sample_takes_keeps_8_bits(tmp_path):
    b = Builder()

    def body(inner, x):
        return inner.conv(x, 32, 32, kernel=1)

    b.branch(b.input(1, 32, 4, 4), (1, 32, 4, 4), body, body)
    report = graphopt.load(b.write(tmp_path / "m.mnn")).quantize(4, max_error=0.5)
    assert sorted(widths(report).values()) == ["int4", "int8"]
    assert [layer.encoding_after for layer in report.layers if "no sample took" in (layer.note or "")] == ["int8"]


def test_calibration_that_misleads_is_dropped(monkeypatch, run, tmp_path):
    """The samples that calibrate vary along one line, far from the others."""
    b, path = chain(tmp_path / "m.mnn", 1)
    direction, random = b.normal(1, 32, 1, 1), np.random.default_rng(0)
    alike = [{"x": 50 + direction * random.normal(size=(1, 1, 6, 6))} for _ in range(8)]
    usual = [{"x": random.normal(size=(1, 32, 6, 6))} for _ in range(4)]
    for rows in (256, 0):  # judged layer by layer, and only as a whole
        if not rows:
            monkeypatch.setattr(calibration, "some_rows", lambda *_: {})
        graphopt.quantize(path, tmp_path / "q.mnn", 4, calibration=alike + usual, max_error="none")
        graphopt.quantize(path, tmp_path / "plain.mnn", 4, plain=True)
        assert (tmp_path / "q.mnn").read_bytes() == (tmp_path / "plain.mnn").read_bytes()


def test_the_runs_of_a_search_do_not_grow_with_the_depth(monkeypatch, tmp_path):
    monkeypatch.setattr(probes, "_MOST_PROBES", 4)
    steps = []
    report = graphopt.load(chain(tmp_path / "m.mnn", 16)[1]).quantize(4, progress=lambda *step: steps.append(step))
    assert {total for label, _, total in steps if label == "Trying the layers"} == {4}
    assert 0.07 < report.output_error <= 0.1


def test_values_are_kept_within_float16(run, tmp_path):
    b = Builder()
    x = b.conv(b.input(1, 32, 4, 4), 32, 32, kernel=1)
    x = b.binary("MUL", x, b.const([1e6]), name="large")
    b.binary("MUL", b.conv(x, 32, 32, kernel=1), b.const([1e-6]), name="y")
    report = graphopt.quantize(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 8).quantize
    assert any("rescaled" in note for note in report.notes)
    layers = graphopt.profile(tmp_path / "q.mnn", inputs=b.sample).layers
    assert not any(layer.overflows for layer in layers)
    assert relative_error(run(tmp_path / "m.mnn", b.sample)["y"], run(tmp_path / "q.mnn", b.sample)["y"]) < 0.02


def test_convert_takes_the_range_of_pixels_without_images(tmp_path):
    report = graphopt.convert(FIXTURES / "digits.onnx", tmp_path / "m.mnn", bits=8, mean=0, std=255)
    assert "from 0 to 1" in report.quantize.measured_on


@pytest.mark.parametrize("seed", range(20))
def test_a_few_tries_find_the_smallest_allocation_within_a_limit(seed):
    random = np.random.default_rng(seed)
    sizes, damages = random.integers(10, 1000, 200).tolist(), random.lognormal(0, 2, 200).tolist()
    layers = [
        [Option(n, d), Option(2 * n, d / 256), Option(4 * n, d / 1e5)] for n, d in zip(sizes, damages, strict=True)
    ]
    ranked, power, tried = frontier(layers), random.uniform(0.35, 1), []

    def error(allocation):
        return damage_of(layers, allocation) ** power

    limit = error(ranked[0]) * 10 ** -random.uniform(0.1, 1.5)
    found = first_within(layers, ranked, lambda each: tried.append(each) or error(each), limit)
    best = next(each for each in ranked if error(each) <= limit)
    assert error(found) <= limit and size_of(layers, found) <= 1.011 * size_of(layers, best) and len(tried) <= 12
    assert first_within(layers, ranked, error, error(ranked[-1]) / 2) is None
