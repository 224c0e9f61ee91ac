"""`profile`."""

import json
import shlex

import numpy as np
import pytest

import graphopt
from tests.devices.forms import FORMS
from tests.support.devices import launcher
from tests.support.mnn import relative_error
from tests.support.nets import Builder
from tests.support.places import FIXTURES
from tests.support.samples import digit_images

DIGITS = FIXTURES / "digits.mnn"


@pytest.fixture
def images(tmp_path):
    np.savez(tmp_path / "images.npz", image=digit_images(held_out=False)[0][:64])
    return tmp_path / "images.npz"


def test_the_figures_are_those_of_the_layers(run, tmp_path):
    b = Builder()
    b.unary("TANH", b.conv(b.conv(b.input(1, 8, 40, 40), 8, 64, name="big"), 64, 4, 1, name="small"))
    path = b.write(tmp_path / "m.mnn")
    report = graphopt.profile(path, inputs=b.sample)
    big, small, last = report.layers
    values = run(path, b.sample, outputs=["big"])["big"]
    assert (big.name, big.shape, big.bytes) == ("big", list(values.shape), 4 * (64 * 72 + 64))
    assert (big.multiply_adds, small.multiply_adds, last.multiply_adds) == (values.size * 72, values.size * 4, 0)
    assert (big.low, big.high) == pytest.approx((values.min(), values.max()))
    assert last.float16_headroom == pytest.approx(65504 / max(-last.low, last.high))
    assert big.float16_headroom == pytest.approx(65504 / 25 / np.abs(b.sample["x"]).max())
    assert all(layer.milliseconds > 0 and layer.output_error is None for layer in report.layers)
    assert report.made_up_inputs is None


def test_without_inputs_samples_are_made_up():
    report = graphopt.profile(DIGITS)
    assert report.made_up_inputs and "noise" not in report.made_up_inputs
    assert report.samples == 0 and report.layers[0].low is None


@pytest.mark.parametrize("flags", [["--bits", 4, "--block", 32], ["--int8"]], ids=str)
def test_each_error_is_that_of_quantizing_its_layer_alone(flags, images, cli, run, tmp_path):
    layers = json.loads(cli("profile", DIGITS, "--inputs", images, *flags, "--json").stdout)["layers"]
    blamed = sorted((layer for layer in layers if layer["output_error"]), key=lambda layer: layer["output_error"])
    assert len(blamed) == 6 < len(layers)
    skips = [word for layer in blamed[:-1] for word in ("--skip", layer["name"])]
    calibration = ["--calibration", images] * ("--int8" in flags)
    assert (
        cli("quantize", DIGITS, "-o", tmp_path / "m.mnn", *flags, *(calibration or ["--plain"]), *skips).exit_code == 0
    )
    before, after = (run(path, {"image": np.load(images)["image"]})["logits"] for path in (DIGITS, tmp_path / "m.mnn"))
    assert blamed[-1]["output_error"] == pytest.approx(relative_error(before, after), rel=0.3 if calibration else 1e-3)


def test_it_ends_with_a_command_that_works(images, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = cli("profile", DIGITS, "--inputs", images, "--bits", 3).stdout
    assert all(title in said for title in ("Largest", "Slowest", "Least headroom", "Most error"))
    assert cli(*shlex.split(said.splitlines()[-1])[1:]).exit_code == 0 and (tmp_path / "small.mnn").exists()


def test_a_table_is_a_layer():
    layers = graphopt.profile(FIXTURES / "transformer.mnn", bits=8).layers
    assert any(layer.kind == "Embedding" and layer.output_error and layer.bytes for layer in layers)


def test_a_model_with_a_loop(tmp_path):
    model, sample = FORMS["loop"]
    report = graphopt.profile(graphopt.from_onnx(model), inputs=sample, bits=8)
    assert report.milliseconds > 0 and "Module API" in report.notes[0]
    assert all(layer.milliseconds is None for layer in report.layers)
    assert sum(layer.output_error is not None for layer in report.layers) == 1


def test_a_model_that_computes_in_int8(images):
    model = graphopt.load(DIGITS)
    model.quantize(int8=True, calibration=images)
    ours, theirs = (graphopt.profile(each, inputs=images).layers[-1] for each in (model, DIGITS))
    assert ours.high == pytest.approx(theirs.high, rel=0.05)


def test_times_can_be_another_runtimes():
    report = graphopt.profile(DIGITS, python=launcher("a76"), precision="low")
    assert "aarch64" in report.runtime and "float16" in report.runtime and report.milliseconds > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--int8"], "needs --inputs"), (["--precision", "low"], "ignores"), (["--html", "m.mnn"], "ends in .html")],
)
def test_what_cannot_be_done(flags, words, cli):
    result = cli("profile", DIGITS, *flags)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize("command", [["profile", DIGITS], ["diff", DIGITS, DIGITS], ["verify", DIGITS, DIGITS]])
def test_a_page_replaces_only_a_page_unless_forced(command, cli, tmp_path):
    page, theirs = tmp_path / "index.html", "<!doctype html><title>My site</title>"
    page.write_text(theirs)
    refused = cli(*command, "--html", page)
    assert refused.exit_code == 2 and "--force" in refused.stderr and page.read_text() == theirs
    assert cli(*command, "--html", page, "--force").exit_code == 0 and "graphopt" in page.read_text("utf-8")
    assert cli(*command, "--html", page).exit_code == 0
