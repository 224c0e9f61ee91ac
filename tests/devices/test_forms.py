"""Each op form that we write, on each runtime. onnxruntime is the reference."""

import re

import numpy as np
import onnxruntime
import pytest

import graphopt
from graphopt.mnn.scope import scopes
from tests.devices.forms import FORMS
from tests.frontends.onnx.models import narrowed
from tests.support.devices import CORES, RELEASES, WITH_FLOAT16, avoidable
from tests.support.mnn import relative_error, stored_net
from tests.support.places import ROOT


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By form: its file by default, its file for the oldest release, its sample, and its right outputs."""
    folder, found = tmp_path_factory.mktemp("forms"), {}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    for number, (name, (model, sample)) in enumerate(FORMS.items()):
        paths = folder / f"{number}.mnn", folder / f"{number}-oldest.mnn"
        graphopt.convert(model, paths[0])
        assert graphopt.convert(model, paths[1], min_runtime="3.0.0").min_runtime == "3.0.0"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        names = [output.name for output in model.graph.output]
        found[name] = *paths, narrowed(sample), dict(zip(names, session.run(names, sample), strict=True))
    return found


def wrong_outputs(run, converted, tolerance, *, oldest=False, **target):
    wrong = {}
    for name, (usual, for_oldest, sample, expected) in converted.items():
        try:
            outputs = run(for_oldest if oldest else usual, sample, **target)
        except graphopt.RunError as error:
            wrong[name] = str(error)
            continue
        for key, value in expected.items():
            is_same = np.array_equal(value, outputs[key])
            is_close = value.dtype.kind == "f" and value.shape == outputs[key].shape
            if not (is_same or (is_close and relative_error(value, outputs[key]) < tolerance)):
                wrong[name, key] = value.ravel()[:6], outputs[key].ravel()[:6]
    return wrong


@pytest.mark.parametrize("oldest", [False, True])
def test_here(oldest, converted, run):
    assert wrong_outputs(run, converted, 1e-3, oldest=oldest) == {}


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("name", [*CORES, *RELEASES])
def test_in_float32(name, low_memory, converted, there):
    assert wrong_outputs(there(name), converted, 1e-3, oldest=name == "mnn-3.0.0", low_memory=low_memory) == {}


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("name", WITH_FLOAT16)
def test_in_float16(name, low_memory, converted, there):
    assert wrong_outputs(there(name), converted, 0.01, precision="low", low_memory=low_memory) == {}


def test_check_finds_no_hazard_in_them(converted):
    hazards = {name: found for name, (path, *_) in converted.items() if (found := avoidable(path))}
    (of_the_models_own_number,) = hazards.pop("attention with empty rows")
    assert "values past 65,504" in of_the_models_own_number.message and hazards == {}


def test_the_forms_hold_every_op_that_the_importer_names(converted):
    written = set()
    for path, *_ in converted.values():
        for op in (op for scope in scopes(stored_net(path)) for op in scope.ops):
            written |= {op.type.name, getattr(getattr(op.main, "opType", None), "name", "")}
    folders = [ROOT / "graphopt" / name for name in ("frontends/onnx", "frontends/common", "graph/ops")]
    paths = [path for folder in folders for path in folder.rglob("*.py") if path.name != "extremes.py"]  # it only reads
    source = "".join(path.read_text("utf-8") for path in paths)
    named = {*re.findall(r"OpType\.(\w+)", source), *re.findall(r'(?:unary|binary)\("(\w+)"', source)}
    assert len(named) > 60
    assert named - written == {"Extra"}  # stands in for a node that was refused
