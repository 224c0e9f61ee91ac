"""Each fusion of activations, norms and arithmetic, on the real runtime: where it fires, and where it must not."""

import math

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.support.mnn import stored_net
from tests.support.optimizing import image, optimized


class Formula:
    """Lets a test write ops as arithmetic."""

    def __init__(self, b, tensor):
        self.b, self.tensor = b, tensor

    def binary(self, name, other, swap=False):
        operands = [self.tensor, other.tensor if isinstance(other, Formula) else self.b.const(np.float32(other))]
        return Formula(self.b, self.b.binary(name, *operands[:: -1 if swap else 1]))

    def __getattr__(self, name):
        return Formula(self.b, self.b.unary(name.upper(), self.tensor))

    def clip(self, high):
        return Formula(self.b, self.b.op(OpType.ReLU6, [self.tensor], t.Relu6(maxValue=high)))

    def relu(self):
        return Formula(self.b, self.b.op(OpType.ReLU, [self.tensor], t.Relu()))

    def mean(self, *axes):
        main = t.ReductionParam(operation=t.ReductionType.MEAN, dim=list(axes or [-1]), keepDims=True)
        return Formula(self.b, self.b.op(OpType.Reduction, [self.tensor], main))

    def select(self, yes, no):
        return Formula(self.b, self.b.op(OpType.Select, [self.tensor, yes.tensor, no.tensor]))


for symbol, operation in {"add": "ADD", "sub": "SUB", "mul": "MUL", "truediv": "REALDIV", "pow": "POW"}.items():
    setattr(Formula, f"__{symbol}__", lambda self, other, name=operation: self.binary(name, other))
    setattr(Formula, f"__r{symbol}__", lambda self, other, name=operation: self.binary(name, other, swap=True))


def only_op(tmp_path):
    return graphopt.load(tmp_path / "optimized.mnn").net.oplists[-1].main


ROOT = math.sqrt(2 / math.pi)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("HARDSWISH", lambda x: x * (x + 3).clip(6) / 6),
        ("HARDSWISH", lambda x: (x * (1 / 6) + 0.5).clip(1) * x),
        ("HARDSWISH", lambda x: x * ((x + 3).clip(6) / 6)),
        ("SILU", lambda x: x.sigmoid * x),
        ("GELU_STANDARD", lambda x: x * ((x / 2**0.5).erf + 1) * 0.5),
        ("GELU_STANDARD", lambda x: (0.5 * x) * (1 + (x * 0.70710678).erf)),
        ("GELU", lambda x: 0.5 * x * (1 + (ROOT * (x + 0.044715 * x**3)).tanh)),
        ("GELU", lambda x: x * (0.5 * (1 + (x * ROOT * (1 + 0.044715 * x * x)).tanh))),
    ],
)
def test_spelled_out_activations(name, formula, b, left, tmp_path):
    formula(Formula(b, b.plain_input(3, 50, value=b.normal(3, 50) * 3)))
    assert left(tolerance=1e-4, skip=["speed-up-gelu"]) == {"UnaryOp": 1}
    assert only_op(tmp_path).opType.name == name


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (x * 0.2 + 0.4).clip(1) * x,
        lambda x: (x * 1.702).sigmoid * x,
        lambda x: x.sigmoid * (x + 1),
        lambda x: x * ((x / 2**0.5).erf + 2),
        lambda x: 0.5 * x * (1 + (ROOT * (x + 0.05 * x**3)).tanh),
        lambda x: (lambda gate: gate * x + gate)(x.sigmoid),
    ],
)
def test_lookalikes_stay(formula, b, run, tmp_path):
    formula(Formula(b, b.plain_input(3, 50)))
    assert "fuse-gated-activations" not in optimized(b, run, tmp_path)[0].changes


@pytest.mark.parametrize("slope", [0.2, np.float16(1 / 6)])
def test_a_hard_swish_of_another_slope_stretches_the_convolutions_around_it(slope, b, left):
    x = Formula(b, b.conv(image(b), 8, 8))
    b.conv(((x * slope + 0.5).clip(1) * x).tensor, 8, 8)
    assert left() == {"Convolution": 2, "UnaryOp": 1}


@pytest.mark.parametrize("slope", ["one", "each"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, a: x.relu() + x.binary("MINIMUM", 0) * a,
        lambda x, a: x.relu() - x.neg.relu() * a,
        lambda x, a: x.relu() + (x - x.abs) * a * 0.5,
        lambda x, a: x.binary("MAXIMUM", x * a),
        lambda x, a: x.binary("GREATER", 0).select(x, x * a),
        lambda x, a: x.binary("LESS", 0).select(x * a, x),
    ],
)
def test_spelled_out_prelu(formula, slope, b, left):
    x = b.convert(b.conv(image(b), 8, 8), Layout.NC4HW4, Layout.NCHW)
    formula(Formula(b, x), 0.2 if slope == "one" else b.random.random((8, 1, 1)))
    assert left() == {"Convolution": 1, "ConvertTensor": 1, "ReLU" if slope == "one" else "PReLU": 1}


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.binary("MAXIMUM", x * 2),
        lambda x: x.binary("GREATER", 1).select(x, x * 0.1),
        lambda x: x.relu() + x.relu() * 0.1,
    ],
)
def test_prelu_lookalikes_stay(formula, b, run, tmp_path):
    formula(Formula(b, b.plain_input(3, 50)))
    assert "fuse-prelu" not in optimized(b, run, tmp_path)[0].changes


def layer_norm(x, *axes):
    centered = x - x.mean(*axes)
    return centered / ((centered**2).mean(*axes) + 1e-5).sqrt


@pytest.mark.parametrize(
    ("rms", "formula"),
    [
        (False, layer_norm),
        (False, lambda x: layer_norm(x) * np.arange(16) + np.ones(16)),
        (False, lambda x: layer_norm(x, 1, 2)),
        (False, lambda x: (x - x.mean()) * (x.binary("SquaredDifference", x.mean()).mean() + 1e-5).rsqrt),
        (True, lambda x: x * (x.square.mean() + 1e-6).rsqrt * np.arange(16)),
        (True, lambda x: (1 / ((x * x).mean(2) + 1e-6).sqrt) * x),
    ],
)
def test_spelled_out_norms(rms, formula, b, left, tmp_path):
    formula(Formula(b, b.plain_input(2, 5, 16, value=b.normal(2, 5, 16) + 1)))
    assert left(samples=[{"x": b.normal(1, 3, 16)}]).keys() - {
        "Flatten",
        "Unsqueeze",
        "Shape",
        "Reshape",
        "ConvertTensor",
    } == {"LayerNorm"}
    (norm,) = (op.main for op in stored_net(tmp_path / "optimized.mnn").oplists if op.type == OpType.LayerNorm)
    assert norm.useRMSNorm == rms


@pytest.mark.parametrize(
    "formula",
    [lambda x: layer_norm(x, 1), lambda x: x / (x.square.mean().sqrt + 1e-2), lambda x: x / (x.abs.mean() + 1).sqrt],
)
def test_norm_lookalikes_stay(formula, b, left):
    formula(Formula(b, b.plain_input(2, 5, 16)))
    assert "LayerNorm" not in left()


def test_a_factor_along_another_axis_stays_out_of_a_norm(b, left):
    b.binary("MUL", b.layer_norm(b.plain_input(2, 5, 16), 16), b.const(b.normal(5, 1)))
    assert "BinaryOp" in left()


def test_runs_of_constant_arithmetic(b, left):
    x = Formula(b, image(b))
    scalars, vectors = x * 2 / 3 * 5, (x.tanh * b.normal(8, 1, 1) + b.normal(8, 1, 1)) * 2
    assert left(scalars.tensor, vectors.tensor) == {"BinaryOp": 1, "UnaryOp": 1, "Scale": 1}


def test_a_product_and_a_sum_stay_two_ops(b, left):
    _ = Formula(b, b.plain_input(4, 4)) * 2 + 1
    assert left() == {"BinaryOp": 2}


def test_on_a_packed_tensor_they_become_one_scale(b, left):
    _ = Formula(b, b.conv(image(b), 8, 8)).tanh * 2 + 1
    assert left() == {"Convolution": 1, "UnaryOp": 1, "Scale": 1}


@pytest.mark.parametrize("shape", [(2, 8, 1, 1), (2, 8, 5, 6)])
def test_a_residual_gate(shape, b, run, tmp_path):
    x = Formula(b, image(b))
    _ = x + Formula(b, b.input(*shape, name="gate")) * x
    assert ("fuse-residual-into-gate" in optimized(b, run, tmp_path, static=True)[0].changes) == (shape[2] == 1)


def test_a_clip_of_minus_infinity_stays_a_clip(b, run, tmp_path):
    mask = b.const(np.float32([0, -np.inf] * 4))
    masked = b.binary("ADD", b.plain_input(8), mask)
    b.op(OpType.ReLU6, [masked], t.Relu6(minValue=0, maxValue=np.inf))
    assert optimized(b, run, tmp_path, static=True)[1] == {"BinaryOp": 1, "ReLU6": 1}
