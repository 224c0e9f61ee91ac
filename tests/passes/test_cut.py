import json

import pytest

import graphopt
from graphopt.mnn.tables import OpType
from tests.support.devices import faults
from tests.support.llm import make_llm_folder
from tests.support.mnn import assert_identical, relative_error
from tests.support.nets import Builder, floats, two_convolutions
from tests.support.placement_cases import MOVABLE
from tests.support.places import fixture_models
from tests.support.samples import sample_for


def part(path, target, **options):
    model = graphopt.load(path)
    report = model.cut(**options)
    model.save(target)
    assert faults(target) == []
    return report


@pytest.mark.parametrize("path", fixture_models())
def test_the_head_followed_by_the_tail_equals_the_whole(path, run, tmp_path):
    graph, sample = graphopt.load(path).graph, sample_for(path)
    whole = run(path, sample)["logits"]
    kinds = (OpType.Convolution, OpType.LayerNorm, OpType.Slice, OpType.Concat)
    for name in [graph.tensor_name(op.outputIndexes[-1]) for op in graph if op.type in kinds]:
        part(path, tmp_path / "head.mnn", outputs=[name])
        report = part(path, tmp_path / "tail.mnn", inputs=[name])
        assert report.inputs[0] == name and len(report.notes) == len(report.inputs) - 1
        middle = run(tmp_path / "head.mnn", sample)
        assert relative_error(whole, run(tmp_path / "tail.mnn", sample | middle)["logits"]) < 1e-6


def test_only_the_parts_weights_are_kept(tmp_path):
    graphopt.externalize(path := two_convolutions().write(tmp_path / "m.mnn"))
    part(path, tmp_path / "tail.mnn", inputs=["first"])
    tail = graphopt.inspect(tmp_path / "tail.mnn")
    assert (tail.weight_bytes, tail.inputs[0].shape, tail.inputs[0].layout) == (4 * 1160, [1, 16, 4, 4], "NC4HW4")


def test_exposing_and_renaming_from_the_command_line(cli, run, tmp_path):
    b = two_convolutions()
    path, out = b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn"
    renames = ["--rename", "first=features", "--rename", "x=image"]
    result = json.loads(
        cli("cut", path, "--outputs", "first", "second", "-o", out, *renames, "--verify", "--json").stdout
    )
    assert (result["cut"]["inputs"], result["cut"]["outputs"]) == (["image"], ["features", "second"])
    assert [output["name"] for output in result["verification"]["outputs"]] == ["first", "second"]
    assert_identical(run(path, b.sample), {"second": run(out, {"image": b.sample["x"]})["second"]})


def test_a_tail_is_verified_against_the_whole(tmp_path):
    model = graphopt.load(two_convolutions().write(tmp_path / "m.mnn"))
    model.cut(inputs=["first"], rename={"first": "start"})
    assert model.save(tmp_path / "tail.mnn", verify=True).verification.ok
    model.net.oplists[-1].main.bias = floats([5] * 8)
    with pytest.raises(graphopt.VerificationError):
        model.save(tmp_path / "tail.mnn", verify=True)


def test_after_an_if_the_runtime_says_what_a_tensor_holds_and_subgraphs_go(run, tmp_path):
    b = Builder()
    MOVABLE["subgraphs_of_if"](b)
    name = b.last.name
    b.unary("TANH", b.last.outputIndexes[0])
    path = b.write(tmp_path / "m.mnn")
    assert part(path, tmp_path / "tail.mnn", inputs=[name]).ops_after == 2
    part(path, tmp_path / "head.mnn", outputs=[name])
    assert_identical(run(path, b.sample), run(tmp_path / "tail.mnn", run(tmp_path / "head.mnn", b.sample)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["secnd"]}, "nearest names are 'second'"),
        ({"inputs": ["second"], "outputs": ["first"]}, "no output depends on 'second'"),
        ({"inputs": ["first"], "outputs": ["first"]}, "both an input and an output"),
        ({"rename": {"first": "second"}}, "taken"),
        ({"rename": {"third": "y"}}, "no tensor 'third'"),
    ],
)
def test_a_cut_that_makes_no_sense_changes_nothing(options, words, tmp_path):
    model = graphopt.load(two_convolutions().write(tmp_path / "m.mnn"))
    with pytest.raises(graphopt.OptionError, match=words):
        model.cut(**options)
    model.save(tmp_path / "same.mnn")
    assert (tmp_path / "same.mnn").read_bytes() == (tmp_path / "m.mnn").read_bytes()


def test_the_name_of_an_op_leads_to_its_output(digits):
    with pytest.raises(graphopt.OptionError, match="is an op; its output is the tensor"):
        graphopt.load(digits).cut(outputs=["/down/Conv_output_0"])


def test_an_int8_tensor_is_no_place_to_cut(tmp_path):
    b = Builder()
    MOVABLE["conv_int8"](b)
    with pytest.raises(graphopt.UnsupportedError, match="int8"):
        graphopt.load(b.write(tmp_path / "m.mnn")).cut(outputs=[b.ops[2].name])


def test_a_part_cannot_replace_the_model_of_an_llm_folder(tmp_path):
    model = graphopt.load(path := make_llm_folder(tmp_path / "llm"))
    model.cut(outputs=[model.net.tensorName[1]])
    with pytest.raises(graphopt.FileError, match="belongs with this folder's llm_config"):
        model.save(path)
    model.save(tmp_path / "head.mnn")
