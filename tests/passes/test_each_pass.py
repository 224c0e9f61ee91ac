"""Each built-in pass, run alone on a model that it must change. The runtime judges the result."""

import math

import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.support.optimizing import image, optimized

C4, NCHW = Layout.NC4HW4, Layout.NCHW
MEAN_OF_AN_IMAGE = t.ReductionParam(operation=t.ReductionType.MEAN, dim=[-1, -2], keepDims=True)


def plain(b):
    return b.plain_input(2, 4, 6)


def shape(b, x):
    return b.op(OpType.Shape, [x], defaultDimentionFormat=NCHW)


def reshape(b, x, *dims):
    return b.op(OpType.Reshape, [x], t.Reshape(dims=list(dims)))


def permute(b, x, *order):
    return b.op(OpType.Permute, [x], t.Permute(dims=list(order)))


def relu(b, x):
    return b.op(OpType.ReLU, [x], t.Relu())


def attention_at_rank_5(b, x):
    scores = b.op(OpType.MatMul, [x, x], t.MatMul(transposeB=True))
    return b.op(OpType.MatMul, [softmax_at_rank_5(b, scores), x], t.MatMul())


def softmax_at_rank_5(b, x):
    added = t.SqueezeParam(squeezeDims=[0, 1])
    return b.op(OpType.Squeeze, [b.op(OpType.Softmax, [b.op(OpType.Unsqueeze, [x], added)], t.Axis(axis=4))], added)


def rms_norm(b, x):
    mean = t.ReductionParam(operation=t.ReductionType.MEAN, dim=[-1], keepDims=True)
    squares = b.op(OpType.Reduction, [b.unary("SQUARE", x)], mean)
    return b.binary("MUL", x, b.unary("RSQRT", b.binary("ADD", squares, b.const(1e-5))))


def gated(b, x):
    gate = b.op(OpType.Pooling, [x], t.Pool(isGlobal=True, type=t.PoolType.AVEPOOL))
    return b.binary("ADD", x, b.binary("MUL", x, gate))


def with_input(make):
    return lambda b: make(b, plain(b))


# For each pass: a model, and the types of the ops that the pass leaves, inputs and constants aside.
CASES = {
    "remove-dead-ops": (with_input(lambda b, x: (b.unary("ABS", x), b.unary("NEG", x))), "UnaryOp"),
    "fold-constants": (lambda b: b.binary("MUL", plain(b), b.unary("SQRT", b.const(2.0))), "BinaryOp"),
    "share-shapes": (
        with_input(lambda b, x: b.cast(b.binary("ADD", shape(b, x), shape(b, b.unary("ABS", x))))),
        "Shape BinaryOp Cast",
    ),
    "remove-identities": (lambda b: b.unary("ABS", b.op(OpType.Identity, [plain(b)])), "UnaryOp"),
    "merge-reshapes": (lambda b: reshape(b, reshape(b, plain(b), -1, 6), -1, 3), "Reshape"),
    "merge-reshapes-around-ops": (
        lambda b: reshape(b, b.unary("ABS", reshape(b, plain(b), -1, 6)), -1, 3),
        "UnaryOp Reshape",
    ),
    "merge-permutes": (lambda b: permute(b, permute(b, plain(b), 1, 0, 2), 0, 2, 1), "Permute"),
    "merge-conversions": (lambda b: b.unary("ABS", b.convert(b.convert(plain(b), NCHW, C4), C4, NCHW)), "UnaryOp"),
    "fix-reshape-targets": (
        with_input(lambda b, x: b.op(OpType.Reshape, [b.unary("ABS", x), shape(b, x)], t.Reshape())),
        "UnaryOp Reshape",
    ),
    "fix-slice-bounds": (
        with_input(
            lambda b, x: b.op(
                OpType.StridedSlice, [x, b.const([1, 0, 2]), shape(b, x), b.const([1, 1, 1])], t.StridedSliceParam()
            )
        ),
        "StridedSlice",
    ),
    "merge-equal-constants": (
        lambda b: b.binary("ADD", b.binary("MUL", plain(b), b.const(2.0)), b.const(2.0)),
        "BinaryOp BinaryOp",
    ),
    "merge-common-subexpressions": (
        with_input(lambda b, x: b.binary("ADD", b.unary("ABS", x), b.unary("ABS", x))),
        "UnaryOp BinaryOp",
    ),
    "fuse-gated-activations": (with_input(lambda b, x: b.binary("MUL", x, b.unary("SIGMOID", x))), "UnaryOp"),
    "fuse-prelu": (with_input(lambda b, x: b.binary("MAXIMUM", x, b.binary("MUL", x, b.const(0.1)))), "ReLU"),
    "fuse-norms": (with_input(rms_norm), "LayerNorm"),
    "fuse-affine-into-norm": (lambda b: b.binary("MUL", b.layer_norm(plain(b), 6), b.const(b.normal(6))), "LayerNorm"),
    "fuse-affine-into-previous-conv": (lambda b: b.scale(b.conv(image(b), 8, 8), 8), "Convolution"),
    "fuse-relu-into-conv": (lambda b: relu(b, b.conv(image(b), 8, 8)), "Convolution"),
    "fuse-padding-into-conv": (
        lambda b: b.conv(b.op(OpType.Padding, [image(b), b.const([0, 0, 0, 0, 1, 1, 1, 1])]), 8, 8),
        "Convolution",
    ),
    "fuse-affine-into-next-conv": (lambda b: b.conv(b.scale(image(b), 8), 8, 8), "Convolution"),
    "merge-convolutions": (
        lambda b: b.conv(b.conv(b.conv(image(b), 8, 8, relu=True), 8, 32, 1), 32, 8, 1),
        "Convolution Convolution",
    ),
    "merge-affine-ops": (lambda b: b.binary("MUL", b.binary("MUL", plain(b), b.const(2.0)), b.const(3.0)), "BinaryOp"),
    "fuse-residual-into-gate": (lambda b: gated(b, image(b)), "Pooling BinaryOp BinaryOp"),
    "move-conversions": (
        lambda b: b.conv(b.convert(b.unary("TANH", b.convert(b.conv(image(b), 8, 8), C4, NCHW)), NCHW, C4), 8, 8),
        "Convolution UnaryOp Convolution",
    ),
    "fuse-relu-into-binary": (with_input(lambda b, x: relu(b, b.binary("ADD", x, x))), "BinaryOp"),
    "speed-up-gelu": (
        lambda b: b.unary("GELU_STANDARD", b.plain_input(3, 50, value=b.normal(3, 50) * 3)),
        "ReLU6 UnaryOp" + " BinaryOp" * 7,  # one of them because an input may be very low
    ),
    "speed-up-means": (
        lambda b: b.op(OpType.Reduction, [b.convert(b.conv(image(b), 8, 8), C4, NCHW)], MEAN_OF_AN_IMAGE),
        "Convolution Pooling ConvertTensor",
    ),
    "raise-attention-rank": (with_input(attention_at_rank_5), "Unsqueeze MatMul Softmax MatMul Squeeze"),
    "make-portable": (lambda b: b.op(OpType.ReLU6, [plain(b)], t.Relu6(minValue=-math.inf, maxValue=1)), "ReLU6"),
}


@pytest.mark.parametrize("name", graphopt.list_passes())
def test_it_fires_alone(name, b, run, tmp_path):
    make, kinds = CASES[name]
    make(b)
    report, left = optimized(b, run, tmp_path, only=[name])
    assert list(report.changes) == [name]
    assert left == {kind: kinds.split().count(kind) for kind in kinds.split()}
