"""The functions that do what the commands do."""

import json
from dataclasses import asdict

import numpy as np
import pytest

import graphopt
from graphopt.mnn.tables import OpType
from tests.frontends.onnx.models import normal, parsed
from tests.support.mnn import relative_error
from tests.support.places import FIXTURES, listing
from tests.support.samples import digit_images

DIGITS = FIXTURES / "digits.mnn"
FORMS = {
    "path": lambda: DIGITS,
    "text": lambda: str(DIGITS),
    "bytes": DIGITS.read_bytes,
    "Model": lambda: graphopt.load(DIGITS),
}


def first_convolution(model):
    return next(op for op in model.graph if op.type == OpType.Convolution)


def inner_tensor():
    model = graphopt.load(DIGITS)
    return model.graph.output(first_convolution(model)).name


STEPS = {
    "optimize": ({"static": True}, ["--static"]),
    "cut": ({"outputs": [inner_tensor()]}, ["--outputs", inner_tensor()]),
    "quantize": ({"bits": 4, "block": 16, "plain": True}, ["--bits", 4, "--block", 16, "--plain"]),
    "externalize": ({}, []),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("step", STEPS)
def test_a_function_writes_what_its_command_does_from_any_form(step, form, cli, tmp_path):
    (options, flags), given = STEPS[step], FORMS[form]()
    printed = json.loads(cli(step, DIGITS, "-o", tmp_path / "command.mnn", *flags, "--json").stdout)
    report = getattr(graphopt, step)(given, tmp_path / "function.mnn", verify=True, **options)
    assert (tmp_path / "function.mnn").read_bytes() == (tmp_path / "command.mnn").read_bytes()
    assert report.verification.ok
    if step != "externalize":
        assert asdict(getattr(report, step)) == printed[step]
    assert graphopt.diff(DIGITS, given).same


@pytest.mark.parametrize("form", FORMS)
def test_a_model_is_examined_in_any_form(form, tmp_path):
    given = FORMS[form]
    assert graphopt.inspect(given()).op_counts == graphopt.inspect(DIGITS).op_counts
    assert graphopt.check(given()).ok and graphopt.verify(given(), given()).ok
    graphopt.export_weights(given(), tmp_path / "w.npz")
    graphopt.import_weights(given(), tmp_path / "w.npz", tmp_path / "out.mnn")
    assert graphopt.diff(given(), tmp_path / "out.mnn").same


def test_a_model_is_judged_as_it_now_stands():
    model = graphopt.load(DIGITS)
    model.quantize(2, plain=True)
    assert not graphopt.verify(DIGITS, model).ok and not graphopt.diff(DIGITS, model).same


def test_a_model_made_for_a_shape_is_verified_at_it(tmp_path, run):
    model = graphopt.load(DIGITS)
    model.optimize(input_shapes={"image": [3, 1, 8, 8]})
    assert model.save(tmp_path / "m.mnn", verify=True).verification.ok
    assert run(tmp_path / "m.mnn", {"image": normal(3, 1, 8, 8)})["logits"].shape == (3, 10)


def test_a_search_and_its_verification_agree(tmp_path):
    random = np.random.default_rng(0)
    noise = ({"image": random.standard_normal((1, 1, 8, 8))} for _ in range(60))
    report = graphopt.quantize(DIGITS, tmp_path / "m.mnn", max_error=0.02, calibration=noise, verify=True)
    assert report.verification.ok and report.verification.pooled
    assert 0 < report.quantize.output_error <= 0.02 and report.quantize.held_out_samples == 20


def test_a_size_may_have_a_unit(tmp_path):
    samples = [{"image": images} for images in np.split(digit_images(held_out=False)[0][:120], 6)]
    report = graphopt.quantize(DIGITS, tmp_path / "m.mnn", max_size="0.03MB", calibration=samples)
    assert 24_000 < report.after.model_bytes <= 30_000


def test_one_wild_sample_is_named_and_does_no_harm(tmp_path, run):
    images, unseen = digit_images(held_out=False)[0][:31].copy(), {"image": digit_images(held_out=True)[0]}
    images[7, 0, 3, 3] = 1e6

    def error_and_notes(**options):
        notes = graphopt.quantize(DIGITS, tmp_path / "m.mnn", 8, **options).quantize.notes
        return relative_error(run(DIGITS, unseen)["logits"], run(tmp_path / "m.mnn", unseen)["logits"]), notes

    error, notes = error_and_notes(calibration=[{"image": image[None]} for image in images])
    assert error <= error_and_notes(plain=True)[0]
    assert [note.split(" is ")[0] for note in notes] == ["sample 7"]


def test_conversion_takes_bytes_and_quantizes(tmp_path):
    data = parsed("(float[1,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64)).SerializeToString()
    assert graphopt.from_onnx(data).inspect().op_counts["Convolution"] == 1
    report = graphopt.convert(data, tmp_path / "m.mnn", bits=8, block=32, verify=True)
    assert [(layer.encoding_after, layer.block) for layer in report.quantize.layers] == [("int8", 32)]
    assert report.optimize.ops_after <= report.optimize.ops_before


def test_the_tables_the_graph_and_the_weights_are_one_state(tmp_path, run):
    data = parsed("(float[1,4] x) => (y) { y = Add(x, offset) }", offset=normal(1, 4)).SerializeToString()
    model = graphopt.from_onnx(data)
    graph = model.graph
    constant, add = (next(op for op in graph if op.type == kind) for kind in (OpType.Const, OpType.BinaryOp))
    assert graph.constant(constant.outputs[0]).any()
    model.weights[constant.name] = np.full((1, 4), 2, "float32")
    assert (graph.constant(constant.outputs[0]) == 2).all()

    graph.set_inputs(add, [add.inputs[0], graph.add_constant(np.full((1, 4), 3.0), near=add)])
    assert constant not in model.net.oplists and set(model.net.oplists) == set(graph)
    assert [array.max() for array in model.weights.values()] == [3]

    add.inputIndexes = [add.inputs[0]] * 2
    assert model.net is not None and {op.name for op in model.graph.predecessors(add)} == {"x"}
    model.save(tmp_path / "m.mnn")
    assert run(tmp_path / "m.mnn", {"x": np.full((1, 4), 5, "float32")})["y"].tolist() == [[10] * 4]


@pytest.mark.parametrize("step", ["optimize", "externalize", "export_weights", "convert"])
def test_an_empty_output_path_is_refused(step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(graphopt.OptionError, match="empty"):
        getattr(graphopt, step)(DIGITS, "")
    assert listing(tmp_path) == []
