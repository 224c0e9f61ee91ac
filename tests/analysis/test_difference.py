import numpy as np
import pytest

import graphopt
from tests.support.nets import Builder, floats, half_weights, two_convolutions, write
from tests.support.places import FIXTURES


def differences_after(edit, tmp_path):
    b = two_convolutions()
    b.write(tmp_path / "a.mnn")
    edit(b)
    graphopt.externalize(b.write(tmp_path / "b.mnn", 2))
    return graphopt.diff(tmp_path / "a.mnn", tmp_path / "b.mnn").differences


def test_storage_makes_no_difference(external_digits, cli):
    assert cli("diff", FIXTURES / "digits.mnn", external_digits).exit_code == 0
    assert cli("diff", FIXTURES / "transformer.mnn", external_digits).exit_code == 1


def test_tensor_numbers_and_metadata_make_no_difference(tmp_path):
    net = two_convolutions().net()
    write(net, tmp_path / "a.mnn")
    net.tensorName, net.mnn_uuid = net.tensorName[::-1], "another"
    for op in net.oplists:
        op.inputIndexes, op.outputIndexes = ([2 - t for t in ts or ()] for ts in (op.inputIndexes, op.outputIndexes))
    assert graphopt.diff(tmp_path / "a.mnn", write(net, tmp_path / "b.mnn")).same


def test_one_changed_weight(tmp_path):
    def edit(b):
        weights = b.last.main.weight.array("float32")
        weights[7] += np.linalg.norm(weights) / 4
        b.last.main.weight = floats(weights)

    (difference,) = differences_after(edit, tmp_path)
    assert (difference.kind, difference.op, difference.relative_l2) == ("weights", "second", pytest.approx(0.25))


def test_another_encoding_is_one_difference(tmp_path):
    def edit(b):
        b.last.main.quanParameter, b.last.main.weight = half_weights(b.last.main.weight.array("float32")), None

    (difference,) = differences_after(edit, tmp_path)
    assert "float32 [8, 16, 3, 3] -> float16" in difference.message and 0 < difference.relative_l2 < 1e-3


def test_fields_wiring_and_new_ops(tmp_path):
    def edit(b):
        b.ops[1].main.common.relu = True
        b.ops[1].main.bias = floats([0] * 16)
        b.ops[2].inputIndexes = [b.unary("ABS", 1, name="extra")]

    found = [(difference.kind, difference.op, difference.field) for difference in differences_after(edit, tmp_path)]
    assert found == [
        ("changed", "first", "main.common.relu"),
        ("weights", "first", "main.bias"),
        ("changed", "second", "inputs"),
        ("added", "extra", None),
    ]


def test_a_renamed_tensor_changes_only_the_op_that_writes_it(tmp_path):
    net = two_convolutions().net()
    write(net, tmp_path / "a.mnn")
    net.tensorName[1] = "renamed"
    (difference,) = graphopt.diff(tmp_path / "a.mnn", write(net, tmp_path / "b.mnn")).differences
    assert (difference.kind, difference.op, difference.field) == ("changed", "first", "outputs")


@pytest.mark.parametrize("has_names", [True, False])
def test_a_convolution_that_absorbs_an_op_is_changed(has_names, tmp_path):
    b = Builder()
    b.binary("MUL", b.conv(b.input(1, 4, 5, 5), 4, 8, name="conv"), b.const(np.float32(3)))
    for op in () if has_names else b.ops:
        op.name = None
    graphopt.optimize(b.write(tmp_path / "a.mnn"), tmp_path / "b.mnn")
    first, *rest = graphopt.diff(tmp_path / "a.mnn", tmp_path / "b.mnn").differences
    assert (first.kind, first.op, first.relative_l2) == ("weights", "conv", pytest.approx(2))
    assert {each.message.split()[0] for each in rest if each.kind == "removed"} == {"Const", "BinaryOp"}
