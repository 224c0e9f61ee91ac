import json

import numpy as np
import onnx
import pytest

import graphopt
from graphopt import Verify
from graphopt.mnn import tables as t
from tests.support.mnn import relative_error
from tests.support.tails import DETECTOR, SAMPLES, ending_in

SOFTMAX = "y = Softmax(z)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A classifier as ONNX, in floats and at 5 bits, and a sample."""
    folder = tmp_path_factory.mktemp("softmax")
    onnx.save(ending_in(SOFTMAX), folder / "m.onnx")
    graphopt.convert(folder / "m.onnx", folder / "float.mnn")
    graphopt.quantize(folder / "float.mnn", folder / "small.mnn", 5, plain=True)
    np.savez(folder / "x.npz", **SAMPLES[0])
    return folder


@pytest.mark.parametrize("reference", ["m.onnx", "float.mnn"])
def test_lossy_weights_are_judged_by_the_logits(reference, folder, run):
    report = graphopt.verify(folder / reference, folder / "small.mnn", Verify(inputs=SAMPLES[0], tolerance=0.05))
    (output,) = report.outputs
    assert report.ok and report.measure == "relative L2 before the final Softmax" and not report.notes
    a, b = (run(folder / name, SAMPLES[0])["y"] for name in ("float.mnn", "small.mnn"))
    assert relative_error(a, b) > 0.05
    logits = (np.log(p) - np.log(p).mean(-1, keepdims=True) for p in (a, b))
    assert output.name == "y" and output.error == pytest.approx(relative_error(*logits), rel=0.01)


def test_an_exact_conversion_is_judged_by_its_outputs(folder):
    report = graphopt.verify(folder / "m.onnx", folder / "float.mnn")
    assert report.ok and report.measure == "relative L2" and report.outputs[0].measured_at is None


def test_a_fault_in_the_tail_does_not_pass(folder):
    model = graphopt.load(folder / "small.mnn")
    (softmax,) = (op for op in model.net.oplists if op.type == t.OpType.Softmax)
    softmax.main.axis -= 1
    report = graphopt.verify(folder / "m.onnx", model, Verify(inputs=SAMPLES, tolerance=0.1))
    assert not report.ok and "gives other results in the two" in report.notes[0]


def test_a_small_fault_in_the_tail_is_not_put_down_to_rounding(folder):
    model = graphopt.from_onnx(ending_in("p = Softmax(z)  more = Constant<value=float {1.03}>()  y = Mul(p, more)"))
    model.quantize(5, plain=True)
    report = graphopt.verify(folder / "m.onnx", model, Verify(inputs=SAMPLES[0], tolerance=0.05))
    assert not report.ok and "gives other results in the two" in report.notes[0]


def test_scores_near_zero_do_not_fail_the_check_of_the_tail(tmp_path):
    onnx.save(ending_in("low = Constant<value=float {-35}>()  t = Add(z, low)  y = Sigmoid(t)"), tmp_path / "m.onnx")
    settings = Verify(inputs=SAMPLES, tolerance=0.01)
    saved = graphopt.convert(tmp_path / "m.onnx", tmp_path / "m.mnn", bits=5, plain=True, verify=settings)
    assert saved.verification.outputs[0].measured_at


def test_a_detector_passes_though_its_list_changes(tmp_path, run):
    onnx.save(ending_in(DETECTOR), tmp_path / "m.onnx")
    graphopt.convert(tmp_path / "m.onnx", tmp_path / "float.mnn")
    saved = graphopt.convert(tmp_path / "m.onnx", tmp_path / "m.mnn", bits=6, plain=True, verify=Verify(inputs=SAMPLES))
    assert saved.verification.measure == "relative L2 before the final Sigmoid and NMS"
    a, b = (run(tmp_path / name, SAMPLES[0])["y"] for name in ("float.mnn", "m.mnn"))
    assert a.shape != b.shape or relative_error(a, b) > saved.verification.tolerance


def test_the_command_says_where_it_measured(folder, cli, run, tmp_path):
    a, b, inputs = folder / "float.mnn", folder / "small.mnn", ("--inputs", folder / "x.npz")
    text = cli("verify", a, b, *inputs, "--metric", "cosine", "--html", tmp_path / "page.html").stdout
    assert "cosine distance before the final Softmax" in text and "tolerance of 5e-07" in text
    assert "--tolerance 0.005" in text and "before the final Softmax" in (tmp_path / "page.html").read_text("utf-8")

    report = json.loads(cli("verify", a, b, *inputs, "--metric", "top1", "--json").stdout)
    best_a, best_b = (run(path, SAMPLES[0])["y"].argmax(-1) for path in (a, b))
    assert report["metric"] == "top1" and report["outputs"][0]["error"] == pytest.approx(np.mean(best_a != best_b))


@pytest.mark.parametrize("flags", [[], ["--bits", "8", "--plain"]])
def test_one_flag_serves_the_quantizer_and_verify(flags, folder, cli, tmp_path):
    result = cli("convert", folder / "m.onnx", "-o", tmp_path / "m.mnn", *flags, "--metric", "cosine", "--verify")
    assert result.exit_code == 0 and "the cosine distance" in result.stdout


def test_a_function_judges_the_real_outputs(folder, run, tmp_path):
    def largest_change(a, b):
        return np.abs(a["y"] - b["y"]).max()

    settings = Verify(inputs=SAMPLES[0], tolerance=0.01)
    with pytest.raises(graphopt.VerificationError, match="the function largest_change") as failure:
        graphopt.quantize(
            folder / "float.mnn", tmp_path / "m.mnn", 5, plain=True, metric=largest_change, verify=settings
        )
    expected = largest_change(*(run(folder / name, SAMPLES[0]) for name in ("float.mnn", "small.mnn")))
    assert failure.value.report.outputs[0].error == pytest.approx(expected, rel=1e-3)


def test_profile_gives_each_layers_error_by_the_metric(folder):
    settings = {"inputs": SAMPLES[0], "metric": "cosine"}
    report = graphopt.profile(folder / "float.mnn", bits=5, **settings)
    (output,) = graphopt.verify(folder / "float.mnn", folder / "small.mnn", Verify(**settings)).outputs
    assert report.measure == "cosine distance before the final Softmax"
    assert max(layer.output_error or 0 for layer in report.layers) == pytest.approx(output.error, rel=0.01)
    with pytest.raises(graphopt.OptionError, match="add `bits`"):
        graphopt.profile(folder / "float.mnn", **settings)


def test_verify_takes_the_samples_that_the_quantizer_made_up(digits, cli, tmp_path):
    flags = "--bits", 8, "--mean", 0, "--std", 255, "--verify", "--json"
    report = json.loads(cli("quantize", digits, "-o", tmp_path / "m.mnn", *flags).stdout)
    (output,) = report["verification"]["outputs"]
    assert report["verification"]["made_up_inputs"] in report["quantize"]["measured_on"]
    assert output["error"] == pytest.approx(report["quantize"]["output_error"], rel=0.5)
