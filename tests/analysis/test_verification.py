import importlib.util
import math

import numpy as np
import pytest

import graphopt
from graphopt import Verify
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.metrics import Distance
from graphopt.runtime.runnable import Runnable
from tests.support.mnn import mnnconvert
from tests.support.nets import Builder, floats, two_convolutions
from tests.support.places import FIXTURES, listing
from tests.support.samples import digit_images

TRANSFORMER = FIXTURES / "transformer.mnn"


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    path = tmp_path_factory.mktemp("coarse") / "2bit.mnn"
    mnnconvert(FIXTURES / "digits.mnn", "--MNNModel", path, "--weightQuantBits", 2)
    return path


def test_equal_models(external_digits):
    report = graphopt.verify(FIXTURES / "digits.mnn", external_digits)
    (output,) = report.outputs
    assert report.ok and report.first_difference is None
    assert (output.name, output.relative_l2, output.max_error, output.top1_agreement) == ("logits", 0, 0, 1)


def test_the_figures_are_those_of_the_outputs(digits, coarse, run, tmp_path):
    images = digit_images(held_out=True)[0][:200]
    (tmp_path / "samples").mkdir()
    for number, part in enumerate(np.split(images, 2)):
        np.savez(tmp_path / "samples" / f"{number}.npz", image=part.astype("float64"), label=[1])
    report = graphopt.verify(digits, coarse, Verify(inputs=tmp_path / "samples"))
    a, b = (run(path, {"image": images})["logits"].astype("float64") for path in (digits, coarse))
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (a, b))
    (output,) = report.outputs
    assert (report.ok, report.samples) == (False, 2)
    assert output.relative_l2 == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), rel=1e-4)
    assert output.max_error == pytest.approx(np.abs(a - b).max(), rel=1e-4)
    assert output.cosine == pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b), rel=1e-4)
    assert output.top1_agreement == (a.argmax(1) == b.argmax(1)).mean() < 1
    assert output.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)


def test_exit_codes(digits, coarse, cli):
    assert cli("verify", digits, coarse).exit_code == 1
    assert cli("verify", digits, coarse, "--tolerance", 10, "--low-memory").exit_code == 0
    different = cli("verify", digits, TRANSFORMER)
    assert different.exit_code == 2 and "takes image (float32)" in different.stderr


def test_the_first_tensor_that_differs_is_named(tmp_path):
    b = two_convolutions()
    b.unary("TANH", 2)
    b.write(tmp_path / "a.mnn")
    b.ops[2].main.bias = floats([3] * 8)
    assert graphopt.verify(tmp_path / "a.mnn", b.write(tmp_path / "b.mnn")).first_difference == "second"


def test_a_crash_becomes_a_message(tmp_path):
    b = Builder()
    b.op(OpType.Reshape, [b.plain_input(2, 2)], t.Reshape())
    with pytest.raises(graphopt.RunError, match=r"m\.mnn: it crashed"):
        graphopt.verify(b.write(tmp_path / "m.mnn"), tmp_path / "m.mnn")


def test_open_dimensions(cli):
    assert graphopt.verify(TRANSFORMER, TRANSFORMER).input_shapes == {"ids": [1, 64]}
    assert "ids [3, 7]" in cli("verify", TRANSFORMER, TRANSFORMER, "--input-shape", "ids=3x7").stdout
    assert "inputs are 'ids'" in cli("verify", TRANSFORMER, TRANSFORMER, "--input-shape", "idz=3,7").stderr
    assert "NAME=1,3,224,224" in cli("verify", TRANSFORMER, TRANSFORMER, "--input-shape", "3,7").stderr


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"ids": np.array([[2**40, 1]])}, "1099511627776"),
        ({"ids": np.array([[0.5, 1]])}, "0.5"),
        ({"ids": np.array([1, 2])}, "has the shape"),
        ({"ids": np.array([["a"]])}, "not numbers"),
        ({"ids": np.array([[None]])}, "plain arrays"),
        ({"arr_0": np.array([[1]])}, "lacks the input 'ids'; it holds 'arr_0'"),
    ],
)
def test_samples_that_do_not_fit(sample, words, tmp_path):
    np.savez(tmp_path / "s.npz", **sample)
    with pytest.raises(graphopt.GraphoptError, match=words):
        graphopt.verify(TRANSFORMER, TRANSFORMER, Verify(inputs=tmp_path / "s.npz"))


def test_int64_samples_as_arrays():
    assert graphopt.verify(TRANSFORMER, TRANSFORMER, Verify(inputs={"ids": np.array([[5, 199]], "int64")})).ok


def test_outputs_that_are_all_nan_prove_nothing(tmp_path):
    b = Builder()
    b.binary("MUL", b.plain_input(4), b.const([math.nan]))
    with pytest.raises(graphopt.RunError, match="no finite output"):
        graphopt.verify(b.write(tmp_path / "m.mnn"), tmp_path / "m.mnn")


@pytest.mark.parametrize(
    ("a", "b", "within"),
    [([1, math.nan], [1, math.nan], True), ([1, 2], [1, math.nan], False), ([0], [1e-9], False), ([1], [1, 1], False)],
)
def test_awkward_outputs(a, b, within):
    distance = Distance()
    distance.add(np.array(a, "float32"), np.array(b, "float32"))
    assert distance.is_within(1e-3) == within


def test_a_rewrite_that_fails_verification_is_not_published(external_digits, tmp_path):
    before = external_digits.read_bytes()
    model = graphopt.load(external_digits)
    next(op for op in model.graph if op.type == OpType.Convolution).main.bias = floats([9] * 16)
    with pytest.raises(graphopt.VerificationError, match="was not written"):
        model.save(external_digits, verify=True)
    assert external_digits.read_bytes() == before
    assert listing(tmp_path) == ["digits.mnn", "digits.mnn.weight"]


def test_without_the_runtime_it_says_how_to_install_it(digits, cli, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "MNN" else find_spec(name))
    result = cli("verify", digits, digits)
    assert result.exit_code == 2 and "needs the MNN package" in result.stderr and "wheel" in result.stderr


@pytest.mark.parametrize(
    ("name", "how"), [("digits.mnn", {"bits": 4}), ("digits.mnn", {"int8": True}), ("transformer.mnn", {"bits": 4})]
)
def test_the_layer_that_is_blamed_can_be_skipped(name, how, tmp_path):
    model, out = FIXTURES / name, tmp_path / "m.mnn"
    if "int8" in how:
        how = how | {"calibration": [seeded_sample(Runnable.of(model).inputs, {}, seed) for seed in range(4)]}
    how = how | ({"max_error": "none"} if "int8" in how else {"plain": True})
    layers = {layer.name for layer in graphopt.quantize(model, out, **how).quantize.layers}
    report = graphopt.verify(model, out)
    assert report.first_layer in layers and f"layer '{report.first_layer}'" in report.culprit
    graphopt.quantize(model, out, skip=[report.first_layer], **how)
    assert graphopt.verify(model, out).first_layer in layers - {report.first_layer}


def test_the_worst_sample_is_named(tmp_path):
    for name in ("ABS", "SQUARE"):
        b = Builder()
        b.unary(name, b.plain_input(2))
        b.write(tmp_path / f"{name}.mnn")
    samples = [{b.names[0]: np.full(2, value)} for value in (1, 2, 9, 3)]
    report = graphopt.verify(tmp_path / "ABS.mnn", tmp_path / "SQUARE.mnn", Verify(inputs=samples))
    assert (report.worst_sample, report.outputs[0].worst_relative_l2) == ("sample 2", 8)
