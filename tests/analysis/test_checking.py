from functools import partial

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import DataType, OpType
from graphopt.storage.payload import Memory
from tests.support.devices import faults
from tests.support.mnn import mnnconvert, relative_error, stored_net
from tests.support.nets import Builder, floats, half_weights, packed_weights, raw, write
from tests.support.placement_cases import MOVABLE, convolution
from tests.support.places import FIXTURES, fixture_models, real_models, weights_of


def codes(path, severity="error"):
    return {finding.code for finding in graphopt.check(path).findings if finding.severity == severity}


@pytest.mark.parametrize("path", fixture_models() + real_models(runnable=True))
def test_real_models_are_sound(path, tmp_path):
    if path.stem == "ppocrv5_det_fp16":  # it averages whole images in one pool, which `optimize` mends
        (found,) = faults(path)
        assert found.code == "float16" and "an average pool" in found.message
        graphopt.optimize(path, path := tmp_path / "m.mnn")
    assert faults(path) == []


@pytest.mark.parametrize("case", MOVABLE)
def test_what_runs_is_sound_inline_and_external(case, tmp_path):
    b = Builder()
    MOVABLE[case](b)
    assert codes(b.write(tmp_path / "m.mnn")) == set()
    graphopt.externalize(tmp_path / "m.mnn")
    assert codes(tmp_path / "m.mnn") == set()


def change(path, value):
    def apply(net):
        *steps, last = path.split(".")
        target = net
        for step in steps:
            target = target[int(step)] if step.isdigit() else getattr(target, step)
        setattr(target, last, value)

    return apply


FAULTS = [
    ("weight-size", change("oplists.1.main.weight", floats(range(100)))),
    ("weight-size", change("oplists.1.main.weight", None)),
    ("weight-size", change("oplists.1.main.bias", None)),
    ("weight-size", change("oplists.1.main.common.inputCount", 5)),
    ("weight-size", change("oplists.2.main.quanParameter.alpha", floats(range(14)))),
    ("weight-size", change("oplists.2.main.quanParameter.buffer", raw(b"\x02\x08\0\x48\0\x02\0\x01"))),
    ("weight-size", change("oplists.2.main.quanParameter.type", 8)),
    ("weight-size", change("oplists.3.main.scaleData", floats([1]))),
    ("weight-size", change("oplists.4.main.beta", floats([1]))),
    ("weight-size", change("oplists.5.main.dims", [9])),
    ("encoding", change("oplists.2.main.quanParameter.quantScale", 0.0)),
    ("encoding", change("oplists.5.main.dataType", DataType.DT_INT64)),
    ("empty-vector", change("oplists.1.main.common.pads", [])),
    ("empty-vector", change("oplists.3.main.biasData", floats([]))),
    ("empty-vector", change("oplists.4.main.axis", [])),
    ("empty-vector", change("outputName", [])),
    ("metadata", change("extraInfo", t.ExtraInfo(buffer=Memory(b'{"raw": "json"}')))),
    ("metadata", change("extraInfo", t.ExtraInfo(buffer=Memory(b"")))),
    ("structure", change("outputName", ["nothing"])),
    ("structure", change("oplists.6.main", None)),
    ("structure", change("oplists.6.inputIndexes", [4, -1])),
    ("structure", change("usage", t.Usage.INFERENCE_STATIC)),
    ("order", lambda net: net.oplists.reverse()),
    ("order", lambda net: net.oplists.pop(3)),
    ("unsupported-op", change("oplists.6.type", 999)),
]


@pytest.mark.parametrize(("code", "spoil"), FAULTS)
def test_each_fault_is_found(code, spoil, tmp_path):
    b = Builder()
    y = b.conv(b.conv(b.input(1, 8, 8, 8), 8, 8), 8, 8, encode=packed_weights)
    b.binary("ADD", b.layer_norm(b.scale(y, 8), 4), b.const(b.normal(4)))
    net = b.net()
    assert codes(write(net, tmp_path / "m.mnn")) == set()
    spoil(net)
    assert codes(write(net, tmp_path / "m.mnn")) == {code}


@pytest.mark.parametrize("encode", [half_weights, partial(packed_weights, bits=4)])
def test_narrow_weights_between_int8_tensors(encode, tmp_path):
    b = Builder()
    b.quantized(*convolution(b, encode=encode))
    assert codes(b.write(tmp_path / "m.mnn")) == {"encoding"}


@pytest.mark.parametrize(
    ("options", "groups", "wrong"),
    [({}, 16, False), ({}, 64, False), ({}, 128, True), ({"group": 2}, 16, True), ({"inputCount": 0}, 16, True)],
)
def test_the_low_memory_warning_is_true(options, groups, wrong, run, tmp_path):
    b = Builder()
    convolution(b, encode=partial(packed_weights, groups=groups), **options)
    path = b.write(tmp_path / "m.mnn")
    assert any("gives wrong results in low-memory mode" in finding.message for finding in faults(path)) == wrong
    if not wrong:  # the others may corrupt the process
        (normal,), (low,) = run(path, b.sample).values(), run(path, b.sample, low_memory=True).values()
        assert 0 < relative_error(normal, low) < 0.04


@pytest.mark.parametrize(
    ("case", "spoil"),
    [
        ("constant_float16", change("oplists.0.main.uint8s", None)),
        ("subgraphs_of_if", change("subgraphs.0.nodes.4.main.uint8s", Memory(b""))),
        ("constant_float32", change("oplists.0.main.dims", [10])),
        ("Convolution_float", change("oplists.1.main.external", [0, 9216, 0])),
        ("layer_norm", change("oplists.1.main.external", [0, 0, 0])),
    ],
)
def test_external_records_that_crash_the_runtime(case, spoil, tmp_path):
    b = Builder()
    MOVABLE[case](b)
    graphopt.externalize(path := b.write(tmp_path / "m.mnn"))
    spoil(net := stored_net(path))
    assert codes(write(net, path)) == {"unsafe-external"}
    graphopt.externalize(path)
    assert codes(path) == set()


def test_what_mnnconvert_makes_of_an_external_model(external_digits, tmp_path):
    net = stored_net(external_digits)
    mnnconvert(external_digits, "--MNNModel", tmp_path / "zeros.mnn")
    assert any(op.type == OpType.Convolution for op in net.oplists)
    assert faults(tmp_path / "zeros.mnn") != []

    quantized = tmp_path / "q.mnn"
    mnnconvert(FIXTURES / "digits.onnx", "--MNNModel", quantized, "--weightQuantBits", 8, "--saveExternalData")
    mnnconvert(quantized, "--MNNModel", tmp_path / "stale.mnn", "--saveExternalData")
    assert not graphopt.check(tmp_path / "stale.mnn").ok


def test_all_zero_weights_are_a_warning(external_digits):
    np.zeros(weights_of(external_digits).stat().st_size, "uint8").tofile(weights_of(external_digits))
    report = graphopt.check(external_digits, ignore_fingerprint=True)
    assert report.ok and "zero-weights" in [finding.code for finding in report.findings]


def test_a_missing_weight_file_is_one_finding(external_digits):
    weights_of(external_digits).unlink()
    assert [finding.code for finding in graphopt.check(external_digits).findings] == ["weight-file"]
