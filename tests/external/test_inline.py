import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import DataType, OpType
from tests.support.devices import faults
from tests.support.mnn import assert_identical, field_differences, mnnconvert, stored_net
from tests.support.nets import Builder, floats, packed_weights, two_convolutions, write
from tests.support.placement_cases import INLINE_ONLY
from tests.support.places import FIXTURES, REAL_MODELS, SHARED, listing, needs_shared, weights_of
from tests.support.samples import sample_for


def move_out(file, table, *fields, owner=None):
    """Externalize by hand: append the fields to an open file. A field of None is a segment of size 0."""
    table.external = [file.tell()]
    for field in fields:
        holder = owner if field in ("buffer", "alpha") else table
        table.external.append(file.write(getattr(holder, field).read()) if field else 0)
        if field:
            setattr(holder, field, None)


@pytest.mark.parametrize("name", ["digits", "transformer"])
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--fp16"],
        ["--weightQuantBits", 8],
        ["--weightQuantBits", 4, "--weightQuantBlock", 16, "--weightQuantScaleBit", 16],
    ],
    ids=str,
)
def test_pairs_from_mnnconvert(name, flags, run, tmp_path):
    whole, pair, ours = tmp_path / "whole.mnn", tmp_path / "pair.mnn", tmp_path / "ours.mnn"
    mnnconvert(FIXTURES / f"{name}.onnx", "--MNNModel", whole, *flags)
    mnnconvert(FIXTURES / f"{name}.onnx", "--MNNModel", pair, "--saveExternalData", *flags)
    assert graphopt.inline(pair, ours).before.weight_bytes > 0
    assert graphopt.diff(whole, ours).differences == []
    assert {finding.code for finding in faults(pair)} <= {"low-memory"}  # its 4-bit layers are too narrow for ARM
    assert_identical(run(pair, sample_for(pair)), run(ours, sample_for(pair)))


@needs_shared
def test_a_pair_with_subgraphs(tmp_path):
    graphopt.inline(REAL_MODELS / "silero_vad_ext.mnn", tmp_path / "m.mnn")
    assert {d.path for d in field_differences(REAL_MODELS / "silero_vad.mnn", tmp_path / "m.mnn")} <= {"mnn_uuid"}


@needs_shared
def test_every_record_of_the_llm_exporter(tmp_path):
    graphopt.inline(SHARED / "data" / "smollm2" / "llm.mnn", tmp_path / "llm.mnn")
    assert graphopt.inspect(tmp_path / "llm.mnn").external_bytes == 0
    assert faults(tmp_path / "llm.mnn") == []
    assert graphopt.diff(SHARED / "data" / "smollm2" / "llm.mnn", tmp_path / "llm.mnn").same


@pytest.mark.parametrize("fields", [("buffer", "alpha"), ("buffer", "alpha", "bias"), ("buffer", "alpha", None, None)])
def test_each_form_of_a_quantized_record(fields, run, tmp_path):
    b = Builder()
    b.conv(b.input(1, 8, 5, 5), 8, 8, encode=packed_weights)
    conv = b.last.main
    if None in fields:
        conv.bias = None
    with open(tmp_path / "m.mnn.weight", "wb") as file:
        move_out(file, conv, *fields, owner=conv.quanParameter)
    expected = run(b.write(tmp_path / "m.mnn"), b.sample)
    for rewrite in (graphopt.inline, graphopt.externalize):
        rewrite(tmp_path / "m.mnn", tmp_path / "out.mnn")
        assert_identical(expected, run(tmp_path / "out.mnn", b.sample))
    assert stored_net(tmp_path / "out.mnn").oplists[1].main.external[3] == (0 if None in fields else 32)


def test_a_layer_norm_without_beta_keeps_its_gamma(run, tmp_path):
    b = Builder()
    b.layer_norm(b.plain_input(3, 8), 8, beta=None)
    with open(tmp_path / "m.mnn.weight", "wb") as file:
        move_out(file, b.last.main, "gamma", None)
    graphopt.inline(b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn")
    assert_identical(run(tmp_path / "m.mnn", b.sample), run(tmp_path / "out.mnn", b.sample))


def test_the_file_overrides_the_inline_bias_of_a_float_convolution(run, tmp_path):
    b = two_convolutions()
    with open(tmp_path / "m.mnn.weight", "wb") as file:
        move_out(file, b.last.main, "weight", "bias")
    b.last.main.bias = floats([100] * 8)
    graphopt.inline(b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn")
    assert_identical(run(tmp_path / "m.mnn", b.sample), run(tmp_path / "out.mnn", b.sample))


@pytest.mark.parametrize("case", ["dilation", "float_convolution_between_int8", "calibrated_with_half_scales"])
@pytest.mark.parametrize("rewrite", [graphopt.inline, graphopt.externalize])
def test_records_that_mnnconvert_should_not_have_moved_come_back(case, rewrite, run, tmp_path):
    b = Builder()
    INLINE_ONLY[case][0](b)
    original, broken = b.write(tmp_path / "m.mnn"), tmp_path / "broken.mnn"
    mnnconvert(original, "--MNNModel", broken, "--saveExternalData", "--optimizeLevel", 0)
    assert "unsafe-external" in {finding.code for finding in faults(broken)}
    rewrite(broken)
    assert graphopt.check(broken).ok
    assert_identical(run(original, b.sample), run(broken, b.sample))


def test_the_lone_bias_that_mnnconvert_moves_from_an_int8_convolution(tmp_path):
    b = Builder()
    INLINE_ONLY["conv_int8_symmetric"][0](b)
    b.ops[2].main.bias = floats(range(16))
    mnnconvert(
        b.write(tmp_path / "m.mnn"), "--MNNModel", tmp_path / "out.mnn", "--saveExternalData", "--optimizeLevel", 0
    )
    assert stored_net(tmp_path / "out.mnn").oplists[2].main.external == [0, 64]
    graphopt.inline(tmp_path / "out.mnn")
    assert graphopt.diff(tmp_path / "m.mnn", tmp_path / "out.mnn").differences == []


@pytest.mark.parametrize("rewrite", [graphopt.inline, graphopt.externalize])
def test_partly_external_with_a_file_for_one_op_and_gaps(rewrite, run, tmp_path):
    b = two_convolutions()
    b.scale(2, 8)
    expected = run(b.write(tmp_path / "plain.mnn"), b.sample)
    (tmp_path / "parts").mkdir()
    with open(tmp_path / "parts" / "first.bin", "wb") as own, open(tmp_path / "m.mnn.weight", "wb") as default:
        default.write(b"gap")
        move_out(own, b.ops[1].main, "weight", "bias")
        move_out(default, b.ops[2].main, "weight", "bias")
        default.write(b"trailing bytes")
    b.ops[1].externalPath = "parts/first.bin"
    assert_identical(expected, run(b.write(tmp_path / "m.mnn"), b.sample))
    (tmp_path / "elsewhere").mkdir()
    report = rewrite(tmp_path / "m.mnn", out := tmp_path / "elsewhere" / "m.mnn")
    assert_identical(expected, run(out, b.sample))
    assert all(op.externalPath is None for op in stored_net(out).oplists)
    assert report.after.weight_bytes == (4 * (1168 + 1160) if rewrite is graphopt.externalize else 0)


def test_more_weight_files_than_are_held_open(tmp_path):
    b = Builder()
    for number in range(50):
        b.const([float(number)])
        with open(tmp_path / f"{number}.bin", "wb") as file:
            move_out(file, b.last.main, "float32s")
        b.last.externalPath = f"{number}.bin"
    graphopt.inline(b.write(tmp_path / "m.mnn"))
    assert [op.main.float32s.array("float32")[0] for op in stored_net(tmp_path / "m.mnn").oplists] == list(range(50))


def test_offsets_past_4_gib(run, tmp_path):
    b = two_convolutions()
    expected = run(b.write(tmp_path / "plain.mnn"), b.sample)
    with open(tmp_path / "m.mnn.weight", "wb") as file:
        file.seek(5 << 30)  # a hole, which takes no space
        move_out(file, b.last.main, "weight", "bias")
    assert_identical(expected, run(b.write(tmp_path / "m.mnn"), b.sample))
    assert graphopt.externalize(tmp_path / "m.mnn").after.weight_bytes == 4 * (1168 + 1160)
    assert_identical(expected, run(tmp_path / "m.mnn", b.sample))


def test_a_result_of_2_gib_is_refused_before_anything_is_written(tmp_path):
    b = Builder()
    b.op(OpType.Const, main=t.Blob(dims=[2**29], external=[0, 2**31]))
    with open(tmp_path / "m.mnn.weight", "wb") as file:
        file.truncate(2**31)
    written = []
    with pytest.raises(graphopt.LimitError, match="2 GiB"):
        graphopt.inline(b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn", progress=lambda *step: written.append(step))
    assert written == []
    assert listing(tmp_path) == ["m.mnn", "m.mnn.weight"]


def test_a_constant_that_runs_only_when_external_is_not_inlined(tmp_path):
    b = Builder()
    b.op(OpType.Const, main=t.Blob(dims=[4], dataType=DataType.DT_BOOL, external=[0, 16]))
    np.ones(4, "int32").tofile(tmp_path / "m.mnn.weight")
    with pytest.raises(graphopt.UnsupportedError, match="no inline form"):
        graphopt.inline(write(b.net(), tmp_path / "m.mnn"))


def test_weights_from_another_file(external_digits, tmp_path):
    weights_of(external_digits).rename(tmp_path / "other.bin")
    report = graphopt.inline(external_digits, weights=tmp_path / "other.bin")
    assert field_differences(FIXTURES / "digits.mnn", external_digits) == []
    assert (tmp_path / "other.bin").exists() and "other.bin" in report.notes[0]
