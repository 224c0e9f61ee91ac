"""Models that compute in int8, on each runtime. The reference is the float model, here."""

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.quantizing import STATIC, WEIGHTS_ONLY
from tests.quantization.int8_models import MODELS, samples
from tests.support.devices import CORES, WITH_FLOAT16, faults
from tests.support.mnn import relative_error
from tests.support.places import FIXTURES
from tests.support.samples import digit_images

_TOLERANCE = 0.06


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, run):
    """By name: a file, a sample and the float model's outputs."""
    folder, found = tmp_path_factory.mktemp("int8"), {}
    for number, (name, model) in enumerate(MODELS.items()):
        source, path, (sample,) = folder / f"{number}.mnn", folder / f"{number}-int8.mnn", samples(1, 1, (3, 8, 5, 7))
        graphopt.convert(model, source)
        report = graphopt.quantize(
            source, path, int8=True, max_error="none", calibration=samples(6, 0), external=bool(number % 2)
        )
        assert report.quantize.int8.convolutions == report.quantize.int8.all_convolutions, name
        found[name] = path, sample, run(source, sample)
    images = digit_images(held_out=False)[0]
    for number, (name, quantize) in enumerate((STATIC | {"dynamic": WEIGHTS_ONLY["dynamic"]}).items()):
        source, path, sample = folder / f"{number}.onnx", folder / f"{number}-onnx.mnn", {"image": images[-5:]}
        quantize(FIXTURES / "digits.onnx", source, [{"image": images[:200]}])
        graphopt.convert(source, path)
        found[name] = path, sample, run(FIXTURES / "digits.mnn", sample)
    return found


def wrong_outputs(run, quantized, **target):
    wrong = {}
    for name, (path, sample, expected) in quantized.items():
        try:
            outputs = run(path, sample, **target)
        except graphopt.RunError as error:
            wrong[name] = str(error)
            continue
        errors = {key: relative_error(value, outputs[key]) for key, value in expected.items()}
        wrong |= {(name, key): error for key, error in errors.items() if not error < _TOLERANCE}
    return wrong


@pytest.mark.parametrize("target", [{}, {"threads": 2}, {"low_memory": True}], ids=str)
def test_here(target, quantized, run):
    assert wrong_outputs(run, quantized, **target) == {}


def test_in_a_session(quantized, run):
    assert (
        wrong_outputs(run, {name: case for name, case in quantized.items() if "break" not in name}, api="session") == {}
    )


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "high") for name in (*CORES, "mnn-3.5.0")), *((name, "low") for name in WITH_FLOAT16)],
)
def test_elsewhere(name, precision, low_memory, quantized, there):
    assert wrong_outputs(there(name), quantized, precision=precision, low_memory=low_memory, threads=2) == {}


def test_without_their_quant_info_as_a_gpu_runs_them(quantized, run, tmp_path):
    bare = {}
    for number, (name, (path, *case)) in enumerate(quantized.items()):
        model = graphopt.load(path)
        model.net.extraTensorDescribe = None
        for main in (op.main for op in model.net.oplists if hasattr(op.main, "tableInt8")):
            main.tableInt8 = None
        model.save(tmp_path / f"{number}.mnn")
        bare[name] = tmp_path / f"{number}.mnn", *case
    assert wrong_outputs(run, bare) == {}


def test_they_do_compute_in_int8(quantized, run):
    path, sample, _ = quantized["residual"]
    assert len(np.unique(run(path, sample)["y"])) <= 256 < run(path, sample)["y"].size


def test_check_finds_no_trap_in_them(quantized):
    assert {name: found for name, (path, *_) in quantized.items() if (found := faults(path))} == {}
