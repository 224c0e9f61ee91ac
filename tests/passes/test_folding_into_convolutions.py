"""Each fold into a convolution, on the real runtime: where it fires, and where it must not."""

from functools import partial

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.support.mnn import relative_error
from tests.support.nets import floats, half_weights, make_sparse, packed_weights, raw_int8_weights
from tests.support.optimizing import image, optimized

KINDS = [OpType.Convolution, OpType.ConvolutionDepthwise, OpType.Deconvolution, OpType.DeconvolutionDepthwise]
C4, NCHW, NHWC = Layout.NC4HW4, Layout.NCHW, Layout.NHWC


def per_channel(b, channels=8):
    return b.const(b.normal(1, channels, 1, 1) + 3)


AFFINES = {
    "scale": lambda b, x: b.scale(x, 8),
    "scale without bias": lambda b, x: b.scale(x, 8, bias=False),
    "times": lambda b, x: b.binary("MUL", b.const(-1.5), x),
    "plus": lambda b, x: b.binary("ADD", x, b.const([0.7])),
    "minus": lambda b, x: b.binary("SUB", x, per_channel(b)),
    "subtracted from": lambda b, x: b.binary("SUB", b.const(b.normal(8, 1, 1)), x),
    "divided": lambda b, x: b.binary("REALDIV", x, per_channel(b)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("affine", AFFINES)
def test_affine_into_the_previous_convolution(affine, kind, b, left):
    AFFINES[affine](b, b.conv(image(b), 8, 8, kind=kind, padX=1))
    assert left() == {kind.name: 1}


@pytest.mark.parametrize(
    "options", [{}, {"group": 2}, {"kind": OpType.ConvolutionDepthwise}, {"kernel": 1, "padMode": t.PadMode.SAME}]
)
@pytest.mark.parametrize("affine", AFFINES)
def test_affine_into_the_next_convolution(affine, options, b, left):
    b.conv(AFFINES[affine](b, image(b)), 8, 8, **options)
    assert sum(left().values()) == 1


@pytest.mark.parametrize("options", [{"padX": 1}, {"padMode": t.PadMode.SAME}, {"kind": OpType.Deconvolution}])
def test_only_the_factor_goes_into_a_padded_convolution(options, b, left):
    b.conv(b.binary("ADD", b.binary("MUL", image(b), b.const(0.5)), b.const(2.0)), 8, 8, **options)
    assert left() == {"BinaryOp": 1, options.get("kind", OpType.Convolution).name: 1}


def test_batch_norm(b, left, run, tmp_path):
    y = b.conv(image(b), 8, 8, name="y")
    plain = run(b.write(tmp_path / "plain.mnn"), b.sample)["y"]
    slope, mean, bias, variance = *(b.normal(8, 1, 1) for _ in range(3)), b.normal(8, 1, 1) ** 2
    vectors = {"slopeData": slope, "meanData": mean, "varData": variance, "biasData": bias}
    b.op(OpType.BatchNorm, [y], t.BatchNorm(channels=8, **{name: floats(v) for name, v in vectors.items()}), "z")
    # The runtime has no BatchNorm, so NumPy is the reference.
    assert left(expected={"z": (plain - mean) / np.sqrt(variance + np.float32(1e-3)) * slope + bias}) == {
        "Convolution": 1
    }


def test_through_conversions_and_reshapes(b, left):
    y = b.convert(b.conv(image(b), 8, 16), C4, NHWC)
    b.binary("MUL", b.op(OpType.Reshape, [y], t.Reshape(dims=[-1, 16])), b.const(b.normal(16), layout=NHWC))
    assert left() == {"Convolution": 1, "ConvertTensor": 1, "Reshape": 1}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b, y: b.binary("MUL", y, b.const(b.normal(4))),  # along the width
        lambda b, y: b.binary("MUL", y, b.const(b.normal(1, 1, 1, 1, 1))),  # adds an axis
        lambda b, y: b.binary("REALDIV", b.const(1.0), y),
        lambda b, y: b.binary("MUL", y, b.const(b.normal(1, 8, 1, 1), kind=OpType.TrainableParam)),
        lambda b, y: b.binary("MUL", b.op(OpType.Reshape, [y], t.Reshape(dims=[-1, 8])), b.const(b.normal(8))),
        lambda b, y: b.binary("ADD", y, b.binary("MUL", y, b.const(2.0))),  # another reader
    ],
)
def test_what_must_not_be_folded_into_a_convolution(spoil, b, run, tmp_path):
    spoil(b, b.convert(b.conv(image(b), 8, 8), C4, NCHW))
    assert "fuse-affine-into-previous-conv" not in optimized(b, run, tmp_path)[0].changes


def projected(b, x):
    y = b.convert(b.conv(x, 8, 8, kernel=1), C4, NCHW)
    return b.op(OpType.Reshape, [y], t.Reshape(dims=[-1, 8, 30]))


def scores(b, *operands):
    return b.op(OpType.MatMul, operands, t.MatMul(transposeB=True))


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("factor", [0.125, -0.3])
def test_a_factor_passes_back_through_a_matrix_product(factor, side, b, left):
    operands = projected(b, image(b)), b.plain_input(2, 8, 30, name="keys")
    b.binary("MUL", scores(b, *operands[::side]), b.const(factor))
    assert "BinaryOp" not in left()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b, q, k: b.binary("MUL", scores(b, q, k), b.const(4.0)),
        lambda b, q, k: b.binary("ADD", scores(b, q, k), b.const(0.5)),
        lambda b, q, k: b.binary("MUL", scores(b, q, k), b.const(np.linspace(0.1, 0.8, 8, dtype="float32"))),
        lambda b, q, k: b.binary("MUL", scores(b, q, k), b.const(0.5), activationType=1),
        lambda b, q, k: b.binary("MUL", scores(b, q, k, b.const(b.normal(8))), b.const(0.5)),
        lambda b, q, k: (b.binary("MUL", scores(b, q, q), b.const(0.5)), b.unary("NEG", k)),
        lambda b, q, k: b.binary("MUL", scores(b, q, b.binary("ADD", q, k)), b.const(0.5)),
    ],
)
def test_what_stays_after_a_matrix_product(spoil, b, run, tmp_path):
    spoil(b, projected(b, image(b)), b.plain_input(2, 8, 30, name="keys"))
    assert "fuse-affine-into-previous-conv" not in optimized(b, run, tmp_path)[0].changes


def test_an_output_is_never_fused_away(b, left):
    y = b.conv(image(b), 8, 8)
    assert left(y, b.op(OpType.ReLU, [y], t.Relu())) == {"Convolution": 1, "ReLU": 1}


def test_a_constant_that_widens_the_channels_stays(b, left):
    b.conv(b.binary("MUL", b.input(1, 1, 5, 5), per_channel(b)), 8, 8)
    assert left() == {"BinaryOp": 1, "Convolution": 1}


@pytest.mark.parametrize(
    ("flag", "factor", "fused"), [("relu", 2.0, True), ("relu", -2.0, False), ("relu6", 2.0, False)]
)
def test_an_existing_activation_is_respected(flag, factor, fused, b, left):
    b.binary("MUL", b.conv(b.binary("MUL", image(b), b.const(9.0)), 8, 8, **{flag: True}), b.const(factor))
    assert ("BinaryOp" not in left()) == fused


@pytest.mark.parametrize(
    ("encode", "tolerance"),
    [
        (half_weights, 1e-3),
        (partial(packed_weights, bits=4, groups=16), 1e-5),
        (partial(packed_weights, asymmetric=False), 1e-5),
        (raw_int8_weights, 1e-5),
    ],
)
def test_folding_keeps_the_encoding(encode, tolerance, b, left, run, tmp_path):
    b.scale(b.conv(b.binary("ADD", image(b), b.const(1.0)), 8, 8, encode=encode), 8)
    assert left(tolerance=tolerance, approximate=True) == {"Convolution": 1}
    before, after = (graphopt.inspect(tmp_path / name).largest[0] for name in ("original.mnn", "optimized.mnn"))
    assert (before.encoding, before.bytes) == (after.encoding, after.bytes)
    (normal,), (low,) = (run(tmp_path / "optimized.mnn", b.sample, low_memory=mode).values() for mode in (False, True))
    assert relative_error(normal, low) < 0.04


@pytest.mark.parametrize("factor", [1e6, 1e-5])
def test_float16_is_not_pushed_out_of_its_range(factor, b, left):
    b.binary("MUL", b.conv(image(b), 8, 8, encode=half_weights), b.const(factor))
    assert "BinaryOp" in left()


def test_float16_scales_are_never_rounded_again(b, left):
    b.binary("MUL", b.conv(image(b), 8, 8, encode=partial(packed_weights, half_scales=True)), b.const(0.3))
    assert "BinaryOp" in left(tolerance=0)


def test_encodings_that_cannot_take_the_factors(b, left):
    y = b.conv(b.binary("MUL", image(b), per_channel(b)), 8, 8, encode=packed_weights, kernel=1)
    y = b.conv(y, 8, 8, kernel=1)
    make_sparse(b.last.main)
    b.binary("MUL", y, b.const(3.0))
    assert left() == {"Scale": 1, "Convolution": 2, "BinaryOp": 1}


def test_int8_tensors_are_left_alone(b, left):
    x = image(b)
    y = b.conv(x, 8, 8, encode=partial(packed_weights, asymmetric=False))
    b.last.main.quanParameter.scaleIn = b.last.main.quanParameter.scaleOut = 0.05
    b.last.main.symmetricQuan = t.QuantizedFloatParam()
    b.quantized(x, y)
    b.const(1.0)  # unused, so that tensors are numbered anew
    b.binary("MUL", b.op(OpType.ReLU, [y], t.Relu()), b.const(2.0))
    assert left(tolerance=0.05) == {"Convolution": 1, "ReLU": 1, "BinaryOp": 1}


def test_a_tied_table_is_not_untied(b, left):
    table = b.normal(200, 8, 1, 1)
    y = b.binary("MUL", b.conv(image(b), 8, 200, kernel=1, weights=table), b.const(0.5))
    rows = b.op(OpType.GatherV2, [b.const(table[..., 0, 0]), b.plain_input(1, name="id", value=np.array([3], "int32"))])
    assert "BinaryOp" in left(y, rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", [{}, {"relu": True}, {"relu6": True}])
@pytest.mark.parametrize("clip", [(OpType.ReLU, t.Relu()), (OpType.ReLU6, t.Relu6())])
def test_relu_into_a_convolution(clip, flags, kind, b, left):
    x = b.input(1, 8, 5, 5, value=b.normal(1, 8, 5, 5) * 9)
    b.op(clip[0], [b.convert(b.conv(x, 8, 8, kind=kind, **flags), C4, NCHW)], clip[1])
    assert left() == {kind.name: 1, "ConvertTensor": 1}


@pytest.mark.parametrize(
    "clip",
    [(OpType.ReLU, t.Relu(slope=0.1)), (OpType.ReLU6, t.Relu6(maxValue=1)), (OpType.ReLU6, t.Relu6(minValue=-1))],
)
def test_other_clips_stay(clip, b, left):
    b.op(clip[0], [b.conv(image(b), 8, 8)], clip[1])
    assert clip[0].name in left()


def test_relu_into_binary_ops(b, left):
    x, other = image(b), b.input(2, 8, 5, 6, name="other")
    y = b.op(OpType.ReLU, [b.binary("SUB", x, other)], t.Relu())
    b.op(OpType.ReLU, [b.op(OpType.Eltwise, [y, other], t.Eltwise(type=t.EltwiseType.SUM))], t.Relu())
    assert left() == {"BinaryOp": 2}


def test_relu_stays_out_of_a_broadcast_that_it_would_slow(b, left):
    b.op(OpType.ReLU, [b.binary("ADD", b.plain_input(4, 9), b.const(b.normal(9)))], t.Relu())
    assert "ReLU" in left()


def padding(b, x, pads, mode="CONSTANT", *fill):
    return b.op(OpType.Padding, [x, b.const(pads), *map(b.const, fill)], t.PadParam(mode=t.PadValueMode[mode]))


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "options", [{}, {"padX": 1, "strideX": 2, "strideY": 2}, {"kernel": 1}, {"padMode": t.PadMode.VALID}]
)
def test_padding_into_a_convolution(options, kind, b, left):
    x = padding(b, b.input(1, 7, 6, 8, layout=NHWC), [0, 0, 0, 1, 2, 4, 0, 0])
    b.conv(b.convert(x, NHWC, C4), 8, 8, kind=kind, **options)
    assert left() == {"ConvertTensor": 1, kind.name: 1}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (([0, 0, 0, 0, 1, 1, 1, 1], "REFLECT"), {}),
        (([0, 0, 0, 0, 1, 1, 1, 1], "CONSTANT", 1.0), {}),
        (([0, 1, 0, 0, 1, 1, 1, 1],), {}),
        (([0, 0, 0, 0, 1, 3, 1, 1],), {"kind": OpType.ConvolutionDepthwise}),
        (([0, 0, 0, 0, 1, 1, 1, 1],), {"padMode": t.PadMode.SAME}),
    ],
)
def test_padding_that_stays(arguments, options, b, left):
    b.conv(b.convert(padding(b, b.plain_input(1, 8, 5, 5), *arguments), NCHW, C4), 8, 8, **options)
    assert "Padding" in left()


@pytest.mark.parametrize(
    ("middle", "first", "second", "merged"),
    [
        (16, {"padX": 1, "strideY": 2}, {"relu": True}, True),
        (2, {}, {}, False),
        (16, {"relu": True}, {}, False),
        (16, {"group": 2}, {}, False),
        (16, {}, {"padX": 1}, False),
        (16, {}, {"strideX": 2}, False),
        (16, {"encode": half_weights}, {}, False),
    ],
)
def test_two_convolutions_in_a_row(middle, first, second, merged, b, left):
    x = b.unary("TANH", b.conv(image(b), 8, 8, kernel=1))
    b.conv(b.conv(x, 8, middle, **first), middle, 8, kernel=1, **second)
    assert left()["Convolution"] == (2 if merged else 3)
