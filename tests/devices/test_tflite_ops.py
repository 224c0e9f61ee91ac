"""What TFLite's ops become, on each runtime. LiteRT is the reference."""

import numpy as np
import pytest

import graphopt
from tests.devices.test_forms import wrong_outputs
from tests.frontends.onnx.models import narrowed
from tests.frontends.tflite import op_cases
from tests.frontends.tflite.models import random_inputs, run_litert
from tests.frontends.tflite.samples import upsampling, widening
from tests.frontends.tflite.test_control import branches, detector, keras_loop, loop, lstm, rnn, streaming, suppression
from tests.frontends.tflite.test_ops import batched_products, spectra
from tests.support.devices import CORES, RELEASES, WITH_FLOAT16, avoidable

# Float16 holds these, and none is on a step of FLOOR or ROUND.
PICTURE = {"x": np.floor(op_cases.FED["x"] * 16) / 16 + np.float32(1 / 32)}


def models():
    """Each with the inputs that are not random, and the shapes of its state."""
    for family in op_cases.FAMILIES:
        yield family.__name__, op_cases.model_of(family), PICTURE, {}
    for channels, activation in ((12, "LOGISTIC"), (16, "LOGISTIC"), (6, "MAXIMUM")):
        yield f"widening{channels}", widening(channels, activation), {"t0_0": np.ones((1, 6, 5, 3), np.float32)}, {}
    yield "upsampling", upsampling(), {}, {}
    yield "products", batched_products(), {}, {}
    yield "spectra", spectra(), {}, {}
    yield "suppression", suppression(5), {}, {}
    yield "rnn", rnn(), {}, {"h": (2, 5)}
    yield "if", branches(), {"flag": np.array([True])}, {}
    yield "while", loop(), {"n": np.array(3, np.int32)}, {}
    yield "list", keras_loop(), {}, {}
    yield "variables", streaming([1, 2, 3]), {}, {"window": (3,)}
    for features in ((), ("peepholes", "projection", "norm")):
        model, state = lstm(*features)
        yield f"lstm{len(features)}", model, {}, state
    for regular in (False, True):
        yield f"detection{regular:d}", detector(use_regular_nms=regular, max_detections=5), {}, {}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("tflite"), {}
    for name, model, given, state in models():
        paths, sample = (folder / f"{name}.mnn", folder / f"{name}-oldest.mnn"), random_inputs(model) | given
        graphopt.convert(model, paths[0])
        graphopt.convert(model, paths[1], min_runtime="3.0.0")
        zeros = {key: np.zeros(shape, np.float32) for key, shape in state.items()}
        found[name] = *paths, narrowed(sample) | zeros, run_litert(model, sample)
    return found


@pytest.mark.parametrize("name", [*CORES, *RELEASES])
def test_in_float32(name, converted, there):
    assert wrong_outputs(there(name), converted, 1e-3, oldest=name == "mnn-3.0.0") == {}


@pytest.mark.parametrize("name", WITH_FLOAT16)
def test_in_float16(name, converted, there):
    wrong = wrong_outputs(there(name), converted, 0.01, precision="low")
    # These jump when their operands are rounded.
    assert {key: found for key, found in wrong.items() if not key[1].startswith(("FLOOR_DIV", "FLOOR_MOD"))} == {}


def test_check_finds_no_hazard_in_them(converted):
    assert {name: found for name, (path, *_) in converted.items() if (found := avoidable(path))} == {}
