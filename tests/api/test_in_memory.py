"""What a converter toolchain needs: bytes out, and running a model."""

import logging
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import graphopt
from graphopt.mnn.tables import OpType
from tests.support.devices import launcher
from tests.support.llm import make_llm_folder
from tests.support.nets import Builder
from tests.support.places import FIXTURES, ROOT, weights_of

DIGITS = FIXTURES / "digits.mnn"
IMAGE = np.random.default_rng(0).random((2, 1, 8, 8), np.float32)


@pytest.fixture(scope="module")
def logits():
    return onnxruntime.InferenceSession(FIXTURES / "digits.onnx").run(None, {"image": IMAGE})[0]


def test_the_bytes_are_those_that_would_be_saved(external_digits, tmp_path):
    model = graphopt.load(external_digits)
    model.optimize()
    model.save(tmp_path / "inline.mnn", external=False)
    model.save(pair := tmp_path / "pair.mnn", external=True, align=64, min_elements=0)
    assert graphopt.to_bytes(model) == (tmp_path / "inline.mnn").read_bytes()
    data, weights = graphopt.to_external_bytes(model, align=64, min_elements=0)
    assert (data, weights) == (pair.read_bytes(), weights_of(pair).read_bytes())
    assert graphopt.diff(model, graphopt.load(data, weights=weights)).same


def test_bytes_are_not_made_of_the_wrong_weights(external_digits):
    weights_of(external_digits).write_bytes(weights_of(external_digits).read_bytes()[::-1])
    for function in (graphopt.to_bytes, graphopt.to_external_bytes):
        with pytest.raises(graphopt.WeightFileError):
            function(external_digits)


def test_a_language_model_is_more_than_a_pair(tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match="LLM folder"):
        graphopt.to_external_bytes(make_llm_folder(tmp_path / "llm"))


@pytest.mark.parametrize("form", ["path", "external", "bytes", "pair", "Model", "onnx"])
def test_any_form_of_model_runs(form, external_digits, logits):
    data, weights = graphopt.to_external_bytes(DIGITS)
    forms = {"path": DIGITS, "external": external_digits, "bytes": DIGITS.read_bytes(), "pair": data}
    forms |= {"Model": graphopt.load(DIGITS), "onnx": FIXTURES / "digits.onnx"}
    outputs = graphopt.run(forms[form], {"image": IMAGE}, weights=weights if form == "pair" else None)
    assert type(outputs) is dict and list(outputs) == ["logits"]
    np.testing.assert_allclose(outputs["logits"], logits, rtol=1e-3, atol=1e-3)


def test_a_runner_loads_once_and_takes_any_batch(digits, logits):
    with graphopt.Runner(digits) as runner:
        assert (runner.inputs, runner.outputs) == (["image"], ["logits"])
        runner.run({"image": IMAGE})
        digits.unlink()
        for rows in (slice(0, 1), slice(0, 2), slice(1, 2)):
            np.testing.assert_allclose(runner.run({"image": IMAGE[rows]})["logits"], logits[rows], rtol=1e-3, atol=1e-3)
        with pytest.raises(graphopt.OptionError, match="lacks the input 'image'"):
            runner.run({"picture": IMAGE})
        with pytest.raises(graphopt.OptionError, match="2 samples"):
            runner.run([{"image": IMAGE}] * 2)
    with pytest.raises(graphopt.RunError, match="closed"):
        runner.run({"image": IMAGE})


def test_a_runner_outlives_a_failed_run(logits):
    with graphopt.Runner(DIGITS) as runner:
        with pytest.raises(graphopt.RunError):
            runner.run({"image": np.ones((1, 1, 30, 30))})
        np.testing.assert_allclose(runner.run({"image": IMAGE})["logits"], logits, rtol=1e-3, atol=1e-3)


def test_a_model_runs_in_float16_on_a_phone(logits):
    outputs = graphopt.run(DIGITS, {"image": IMAGE}, python=launcher("a76"), precision="low")["logits"]
    assert (outputs == outputs.astype(np.float16)).all()
    assert np.linalg.norm(outputs - logits) < 0.02 * np.linalg.norm(logits)


def test_a_target_that_would_be_ignored_is_refused():
    with pytest.raises(graphopt.RunError, match="back end"):
        graphopt.run(DIGITS, {"image": IMAGE}, backend="cuda")


def test_notes_go_to_logging_once(external_digits, caplog):
    external_digits.with_name("copy.mnn").write_bytes(external_digits.read_bytes())
    report = graphopt.quantize(external_digits, external_digits, 4, plain=True, external=False)
    notes = [*report.notes, *report.quantize.notes]
    assert report.notes and report.quantize.notes
    assert caplog.record_tuples == [("graphopt", logging.WARNING, note) for note in notes]


def test_without_a_handler_nothing_is_printed():
    script = f"import graphopt; assert graphopt.load({str(DIGITS)!r}).quantize(4, plain=True).notes"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=ROOT, check=True)
    assert result.stdout == result.stderr == b""


def test_a_net_is_still_encoded_as_it_is():
    b = Builder()
    b.unary("TANH", b.plain_input(4))
    assert graphopt.load(graphopt.to_bytes(b.net())).net.oplists[-1].type == OpType.UnaryOp
