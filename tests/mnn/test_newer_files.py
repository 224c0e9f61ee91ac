"""Files from an MNN whose schema has more than ours."""

import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.wire.flatbuf.compare import differences
from graphopt.wire.flatbuf.table import Field, Kind, fields_by_name
from tests.support.mnn import assert_identical, field_differences, stored_net
from tests.support.nets import floats, two_convolutions, write
from tests.support.places import listing


def newer(table, kind, value, code="I"):
    """`table`, as a schema with one more field would hold it."""
    cls = type(table)
    extra = Field("novelty", max(field.slot for field in cls.FIELDS) + 2, kind, code)
    table.__class__ = type(cls.__name__, (cls,), {"FIELDS": (*cls.FIELDS, extra)})
    table.novelty = value
    assert "novelty" in fields_by_name(type(table))


@pytest.mark.parametrize(("value", "code"), [(True, "?"), (300, "H"), (0, "i"), (-1, "i"), (1.5, "f"), (2**40, "q")])
def test_a_field_that_cannot_be_an_offset_is_carried_and_its_op_left_alone(value, code, run, tmp_path):
    b = two_convolutions()
    newer(b.last.main.common, Kind.SCALAR, value, code)
    original = b.write(tmp_path / "m.mnn")
    report = graphopt.externalize(original, tmp_path / "out.mnn")
    assert [(kept.ops, "newer MNN" in kept.reason) for kept in report.kept_inline] == [(["second"], True)]
    assert_identical(run(original, b.sample), run(tmp_path / "out.mnn", b.sample))
    graphopt.inline(tmp_path / "out.mnn")
    assert field_differences(original, tmp_path / "out.mnn") == []
    assert list(differences(two_convolutions().net(), stored_net(tmp_path / "out.mnn"))) != []


def test_a_field_that_may_be_an_offset_can_be_inspected_but_not_rewritten(tmp_path):
    b = two_convolutions()
    newer(b.last.main.common, Kind.STRING, "text")
    path = b.write(tmp_path / "m.mnn")
    assert graphopt.inspect(path).unknown_fields == ["Convolution2DCommon: field in slot 18"]
    with pytest.raises(graphopt.UnsupportedError, match=r"'second'.*slot 18 of its Convolution2DCommon"):
        graphopt.externalize(path)
    assert listing(tmp_path) == ["m.mnn"]


def test_an_unknown_union_member_can_be_inspected_but_not_rewritten(tmp_path, monkeypatch):
    b = two_convolutions()
    b.op(OpType(700), [2], t.StringVec(data=["x"]), name="future")
    with monkeypatch.context() as patch:
        patch.setitem(t.OpParameter, 200, t.StringVec)
        path = b.write(tmp_path / "m.mnn")
    assert graphopt.inspect(path).op_counts["700"] == 1
    assert not graphopt.check(path).ok
    with pytest.raises(graphopt.UnsupportedError, match=r"'future'.*union member 200"):
        graphopt.inline(path)


def test_an_external_op_with_a_new_flag_is_repacked_but_not_inlined(run, tmp_path):
    b = two_convolutions()
    path = b.write(tmp_path / "m.mnn")
    expected = run(path, b.sample)
    graphopt.externalize(path)
    net = stored_net(path)
    newer(net.oplists[2].main.common, Kind.SCALAR, True, "?")
    graphopt.externalize(write(net, path), align=4096)
    assert stored_net(path).oplists[2].main.external[0] == 8192
    assert_identical(expected, run(path, b.sample))
    with pytest.raises(graphopt.UnsupportedError, match=r"'second'.*newer MNN"):
        graphopt.inline(path)


def test_records_nested_in_a_fused_op_are_found(tmp_path):
    b = two_convolutions()
    member = t.Convolution2D(common=t.Convolution2DCommon(outputCount=1, inputCount=2), external=[4, 8, 4])
    b.op(OpType.FusedLinear, [2], t.FusedLinearParam(convs=[member], ln=t.LayerNorm(external=[16, 4, 4])))
    (tmp_path / "m.mnn.weight").write_bytes(floats(range(6)).read())
    graphopt.externalize(b.write(tmp_path / "m.mnn"))
    assert stored_net(tmp_path / "m.mnn").oplists[-1].main.convs[0].weight is None
    graphopt.inline(tmp_path / "m.mnn")
    fused = stored_net(tmp_path / "m.mnn").oplists[-1].main
    payloads = fused.convs[0].weight, fused.convs[0].bias, fused.ln.gamma, fused.ln.beta
    assert [payload.array("float32").tolist() for payload in payloads] == [[1, 2], [3], [4], [5]]
