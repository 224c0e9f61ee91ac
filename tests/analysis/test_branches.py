"""`verify` names the branches that its samples left out."""

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.models import normal, parsed
from tests.support.mnn import mnnconvert

NESTED = """(float[1,64] x, bool a, bool b) => (float[1,64] y) {
    [outer] y = If(a) <
        then_branch = g1 () => (float[1,64] u) {
            [inner] u = If(b) <
                then_branch = g2 () => (float[1,64] p) { p = MatMul(x, w) },
                else_branch = g3 () => (float[1,64] q) { q = Neg(x) }>
        },
        else_branch = g4 () => (float[1,64] v) { v = Abs(x) }>
}"""
IN_A_LOOP = """(float[4] x, int64 n, bool a) => (y) {
    y = Loop(n, , x) <body = g (int64 i, bool c, float[4] s) => (bool d, float[4] u) {
        d = Identity(c)
        u = If(a) <then_branch = g1 () => (float[4] p) { p = Neg(s) },
            else_branch = g2 () => (float[4] q) { q = Abs(s) }>
    }>
}"""


def taking(*ways):
    return graphopt.Verify(inputs=[{"x": normal(1, 64), "a": np.array(a), "b": np.array(b)} for a, b in ways])


@pytest.mark.parametrize(
    ("ways", "missed"),
    [
        ([(0, 1)], ["outer/then' (the 'then' branch"]),
        ([(1, 1)], ["inner/else' (the 'else' branch", "outer/else' (the 'else' branch"]),
        ([(1, 0), (0, 1)], ["inner/then' (the 'then' branch"]),
        ([(1, 0), (0, 0), (1, 1)], []),
    ],
)
def test_a_conversion(ways, missed, tmp_path):
    model = parsed(NESTED, w=normal(64, 64))
    report = graphopt.convert(model, tmp_path / "m.mnn", external=True, verify=taking(*ways)).verification
    said = " ".join(report.notes)
    assert report.ok and said.count("branch") == len(missed) and all(branch in said for branch in missed)


def test_a_model_from_mnns_converter(cli, tmp_path):
    (tmp_path / "m.onnx").write_bytes(parsed(NESTED, w=normal(64, 64)).SerializeToString())
    mnnconvert(tmp_path / "m.onnx", "--MNNModel", path := tmp_path / "m.mnn")
    result = cli("verify", path, path)
    assert result.exit_code == 0 and result.stdout.count("'else' branch") == 2 and "never ran" in result.stdout
    assert graphopt.verify(path, path, taking((1, 0), (0, 0), (1, 1))).notes == []


def test_an_if_in_a_loop_is_owned_up_to(tmp_path):
    (note,) = graphopt.convert(parsed(IN_A_LOOP), tmp_path / "m.mnn", verify=True).verification.notes
    assert "inside a loop" in note
