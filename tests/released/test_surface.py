"""A program that was written against a release keeps working."""

import pytest

import graphopt
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, OpType
from tests.released.surface import surface
from tests.support.nets import Builder
from tests.support.places import FIXTURES

STORED = FIXTURES / "stored"
# `block=None` means what `block=0` meant. The manual never showed the name `root`.
RESPELLED = {"Model.quantize()": {"block=0"}, "profile()": {"block=0"}, "to_bytes()": {"root", "root@0", "model!"}}


@pytest.fixture(scope="module")
def now():
    return surface()


@pytest.mark.parametrize("release", ["e64d6b0", "8c71b8c"])
def test_all_that_was_released_is_still_there_and_nothing_more_is_required(release, now):
    for line in (STORED / f"surface-{release}.txt").read_text("utf-8").splitlines():
        name, _, words = line.partition(": ")
        released = set(words.split()) - RESPELLED.get(name, set())
        assert {word for word in released - now[name] if not word.endswith("!")} == set(), name
        assert {word for word in now[name] - released if word.endswith("!")} <= RESPELLED.get(name, set()), name


def test_the_plugin_as_that_manual_had_it(cli, tmp_path):
    b, out = Builder(), tmp_path / "out.mnn"
    b.unary("TANH", b.unary("NEG", b.unary("NEG", b.plain_input(4))))
    result = cli(
        "optimize", b.write(tmp_path / "m.mnn"), "-o", out, "--plugin", STORED / "plugin-e64d6b0.py", "--verify", "-v"
    )
    assert "cancel-double-negation" in result.stdout and graphopt.inspect(out).ops == 2


def test_a_rule_that_uses_every_released_method(tmp_path):
    """It turns `x - c` into `x + -c`, and passes tensors by number."""

    @graphopt.rule(OpType.BinaryOp)
    def add_the_negative(graph, op):
        x, c = op.inputIndexes
        if op.main.opType != BinaryOpOperation.SUB:
            return False
        assert graph.tensor_name(x) == "x" and graph.producer(x).type == OpType.Input and graph.readers(c) == [op]
        assert graph.sole_reader(c) is op and graph.sole_producer(op, 1) is graph.producer(c)
        assert graph.is_exposed(op.outputIndexes[0]) and not graph.is_exposed(x)
        fact = graph.fact(c)
        assert (fact.dims, fact.dtype, fact.layout.name) == ((4,), "float32", "NCHW")
        negative = graph.add_constant(-graph.constant(c), near=op)
        total = graph.add_op(OpType.BinaryOp, [x, c], BinaryOp(opType=BinaryOpOperation.ADD), near=op)
        assert type(total) is type(negative) is int
        graph.set_inputs(graph.producer(total), [x, negative])
        graph.rewrite(op, OpType.Identity, [total], None)
        graph.absorb(op, into=graph.producer(total))
        return True

    b = Builder()
    b.binary("SUB", b.plain_input(4), b.const(b.normal(4)))
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    assert model.optimize(extra_passes=[add_the_negative]).changes == {"add-the-negative": 1}
    assert model.save(tmp_path / "out.mnn", verify=True).verification.ok and len(model.net.oplists) == 3
