"""Quantized TFLite models on other runtimes. The reference is LiteRT."""

import pytest

import graphopt
from tests.frontends.tflite.quantized_models import mobile_block, sample_and_result
from tests.support.devices import CORES, WITH_FLOAT16, faults
from tests.support.mnn import relative_error


@pytest.fixture(scope="module", params=["int8", "uint8"])
def block(request, tmp_path_factory):
    model, path = mobile_block(request.param), tmp_path_factory.mktemp("tflite") / "block.mnn"
    graphopt.convert(model, path)
    return path, *sample_and_result(model)


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "high") for name in (*CORES, "mnn-3.5.0")), *((name, "low") for name in WITH_FLOAT16)],
)
def test_elsewhere(name, precision, block, there):
    path, sample, expected = block
    assert relative_error(expected["y"], there(name)(path, sample, precision=precision)["y"]) < 0.03


def test_check_finds_no_trap(block):
    assert not faults(block[0])
