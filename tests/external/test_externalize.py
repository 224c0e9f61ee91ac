import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.records import external_of
from graphopt.mnn.tables import DataType, OpType
from graphopt.wire.flatbuf.table import walk
from tests.support.mnn import assert_identical, field_differences, stored_net
from tests.support.nets import Builder, floats, packed_weights, two_convolutions
from tests.support.placement_cases import INLINE_ONLY, MOVABLE
from tests.support.places import FIXTURES, fixture_models, real_models, weights_of
from tests.support.samples import digit_images, sample_for


def externals(path):
    return [external for table in walk(stored_net(path)) if (external := external_of(table))]


def assert_same_on_every_api(run, before, after, sample):
    net = stored_net(before)
    # Sessions cannot run subgraphs, and rearranging corrupts the heap where a float convolution has int8 tensors.
    for api in (
        ["module"] + ([] if net.subgraphs else ["session"]) + ([] if net.extraTensorDescribe else ["rearranged"])
    ):
        assert_identical(run(before, sample, api), run(after, sample, api))


def assert_round_trip(original, external):
    back = external.with_name("back.mnn")
    graphopt.inline(external, back)
    assert field_differences(original, back) == []


@pytest.mark.parametrize("case", MOVABLE)
def test_moves_what_the_runtime_can_load(case, run, tmp_path):
    b = Builder()
    MOVABLE[case](b)
    original, out = b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn"
    is_small_norm = b.net().oplists[-1].type.name in ("Scale", "LayerNorm")
    report = graphopt.externalize(original, out, min_elements=0 if is_small_norm else None)
    assert report.external_records == len(externals(out)) > 0
    assert all("at most 1024" in kept.reason or kept.bytes <= 128 for kept in report.kept_inline)
    assert_same_on_every_api(run, original, out, b.sample)
    assert_round_trip(original, out)


@pytest.mark.parametrize("case", INLINE_ONLY)
def test_keeps_what_the_runtime_cannot_load_and_says_why(case, run, tmp_path):
    build, reason = INLINE_ONLY[case]
    b = Builder()
    build(b)
    original, out = b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn"
    report = graphopt.externalize(original, out)
    assert any(reason in kept.reason for kept in report.kept_inline)
    assert len(externals(out)) == (1 if case == "weights_as_inputs" else 0)
    assert_same_on_every_api(run, original, out, b.sample)
    assert_round_trip(original, out)


@pytest.mark.parametrize(
    ("kind", "main"),
    [
        (OpType.GroupNorm, t.GroupNorm(gamma=floats([1] * 8), beta=floats([2] * 8))),
        (OpType.RoPE, t.RoPEParam(q_norm=t.LayerNorm(gamma=floats([1] * 8), beta=floats([2] * 8)))),
        (OpType.LayerNorm, t.LayerNorm(beta=floats([2] * 8))),
        (OpType.InnerProduct, t.InnerProduct(weight=floats([1] * 4096))),
        (OpType.LSTM, t.LSTM(weightI=t.Blob(dims=[4096], float32s=floats([1] * 4096)))),
        (OpType.Const, t.Blob(dims=[2048], dataType=DataType.DT_INT64, int64s=floats([1] * 4096))),
        (OpType.Const, t.Blob(dims=[4096], dataType=DataType.DT_BOOL, int32s=floats([1] * 4096))),
        (OpType.FusedLinear, t.FusedLinearParam(convs=[two_convolutions().last.main])),
    ],
)
def test_keeps_weights_that_no_runtime_test_can_vouch_for(kind, main, tmp_path):
    b = Builder()
    b.op(kind, [b.input(1, 8, 2, 2)], main)
    report = graphopt.externalize(b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn", min_elements=0)
    assert (report.external_records, len(report.kept_inline)) == (0, 1)
    assert field_differences(tmp_path / "m.mnn", tmp_path / "out.mnn") == []


@pytest.mark.parametrize("min_elements", [None, 0])
@pytest.mark.parametrize("path", fixture_models() + real_models(runnable=True))
def test_real_models_give_identical_outputs(path, min_elements, run, tmp_path):
    graphopt.externalize(path, tmp_path / path.name, min_elements=min_elements)
    assert_same_on_every_api(run, path, tmp_path / path.name, sample_for(path))


@pytest.mark.parametrize("path", fixture_models() + real_models())
def test_real_models_survive_the_round_trip(path, tmp_path):
    graphopt.externalize(path, tmp_path / "out.mnn")
    if weights_of(path).exists():
        graphopt.inline(path, path := tmp_path / "inlined.mnn")
    assert_round_trip(path, tmp_path / "out.mnn")


def test_the_trained_model_still_reads_digits(external_digits, run):
    images, labels = digit_images(held_out=True)
    assert (run(external_digits, {"image": images})["logits"].argmax(1) == labels).mean() > 0.93


def test_constants_move_above_1024_elements(tmp_path):
    b = Builder()
    b.binary("ADD", b.const(b.normal(1024, 1)), b.const(b.normal(1, 1025)))
    graphopt.externalize(b.write(tmp_path / "m.mnn"))
    assert externals(tmp_path / "m.mnn") == [[0, 4100]]


@pytest.mark.parametrize(("limit", "moved"), [(0, 3), (3, 2), (31, 2), (32, 1), (1167, 1), (1168, 0)])
def test_min_elements_applies_to_every_kind(limit, moved, tmp_path):
    b = Builder()
    b.binary("ADD", b.scale(b.conv(b.input(1, 8, 5, 5), 8, 16, encode=packed_weights), 16), b.const(b.normal(3)))
    assert graphopt.externalize(b.write(tmp_path / "m.mnn"), min_elements=limit).external_records == moved


def test_min_elements_brings_small_external_records_back(external_digits):
    assert graphopt.externalize(external_digits, min_elements=10**9).external_records == 0
    assert field_differences(FIXTURES / "digits.mnn", external_digits) == []


@pytest.mark.parametrize("align", [3, 64, 4096])
def test_align(align, run, tmp_path):
    path = FIXTURES / "transformer.mnn"
    graphopt.externalize(path, tmp_path / "m.mnn", align=align, min_elements=0)
    assert {external[0] % align for external in externals(tmp_path / "m.mnn")} == {0}
    assert_identical(run(path, sample_for(path)), run(tmp_path / "m.mnn", sample_for(path)))


@pytest.mark.parametrize("options", [{"align": 0}, {"align": 2**40}, {"min_elements": -1}])
def test_options_out_of_range(digits, options):
    with pytest.raises(graphopt.OptionError):
        graphopt.externalize(digits, **options)


@pytest.mark.parametrize(("channels", "moves"), [(512, False), (513, True)])
def test_only_a_large_scale_moves_and_check_names_the_back_ends_that_mind(channels, moves, tmp_path):
    b = Builder()
    b.scale(b.input(1, channels, 2, 2), channels)
    assert graphopt.externalize(b.write(tmp_path / "m.mnn")).external_records == moves
    messages = [finding.message for finding in graphopt.check(tmp_path / "m.mnn").findings if finding.code == "npu"]
    assert ["Core ML, NNAPI and QNN" in message for message in messages] == [True] * moves


def test_a_table_that_equals_a_layer_is_stored_once(tmp_path):
    report = graphopt.externalize(FIXTURES / "transformer.mnn", tmp_path / "m.mnn")
    assert report.shared_bytes == 200 * 32 * 4
    assert report.after.weight_bytes == sum(sum(e[1:]) for e in externals(tmp_path / "m.mnn")) - report.shared_bytes


def test_equal_records_share_and_nearly_equal_ones_do_not(run, tmp_path):
    b = Builder()
    values = b.normal(80, 80)
    nearly = values.copy()
    nearly[20, 7] += 1  # away from the places that are sampled first
    total = b.plain_input(80, 80)
    for table in (values, nearly, values):
        total = b.binary("MUL", total, b.const(table))
    graphopt.externalize(b.write(tmp_path / "m.mnn"), tmp_path / "out.mnn")
    assert [external[0] for external in externals(tmp_path / "out.mnn")] == [0, values.nbytes, 0]
    assert_identical(run(tmp_path / "m.mnn", b.sample), run(tmp_path / "out.mnn", b.sample))


def test_a_table_that_equals_packed_levels_is_stored_once(run, tmp_path):
    b = Builder()
    y = b.conv(b.input(1, 64, 1, 1), 64, 64, kernel=1, encode=packed_weights)
    levels = b.cast(b.const(b.last.main.quanParameter.buffer.array("uint8")[-4096:], "uint8"))
    report = graphopt.externalize(b.write(tmp_path / "m.mnn", y, levels), tmp_path / "out.mnn")
    assert report.shared_bytes == 4096
    assert_identical(run(tmp_path / "m.mnn", b.sample), run(tmp_path / "out.mnn", b.sample))


def test_the_same_input_gives_the_same_bytes_and_a_second_run_changes_nothing(tmp_path):
    first, second, again = (tmp_path / name for name in ("a.mnn", "b.mnn", "c.mnn"))
    graphopt.externalize(FIXTURES / "transformer.mnn", first)
    graphopt.externalize((FIXTURES / "transformer.mnn").read_bytes(), second)
    graphopt.externalize(first, again)
    assert first.read_bytes() == second.read_bytes() == again.read_bytes()
    assert weights_of(first).read_bytes() == weights_of(second).read_bytes() == weights_of(again).read_bytes()


def test_a_half_constant_keeps_a_one_byte_stub(tmp_path):
    b = Builder()
    b.const(np.ones(2000), "float16")
    graphopt.externalize(b.write(tmp_path / "m.mnn"))
    assert stored_net(tmp_path / "m.mnn").oplists[0].main.uint8s.nbytes == 1
