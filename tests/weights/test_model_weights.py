import json
from functools import partial

import numpy as np
import pytest

import graphopt
from graphopt import FormatError, OptionError, Payload, UnsupportedError
from graphopt.mnn import tables as t
from graphopt.mnn.tables import DataType, OpType
from graphopt.wire.flatbuf.table import HAS_UNKNOWN
from tests.support.llm import embedding_bytes, make_llm_folder
from tests.support.mnn import relative_error
from tests.support.nets import (
    Builder,
    floats,
    half_weights,
    make_sparse,
    packed_weights,
    raw_int8_weights,
    two_convolutions,
)
from tests.support.places import FIXTURES
from tests.weights.helpers import as_row, assert_same_bits, convolve

# Each encoder, what the encoding is called, and how far it may move a weight, relative to the largest.
ENCODINGS = {
    "float32": (None, "float32", 0),
    "float16": (half_weights, "float16", 2**-11),
    "int8": (packed_weights, "int8", 1 / 127),
    "int4 blocks": (partial(packed_weights, bits=4, groups=16, half_scales=True), "int4", 1 / 7),
    "int3 symmetric": (partial(packed_weights, bits=3, asymmetric=False), "int3", 1 / 3),
    "raw int8": (raw_int8_weights, "int8", 1 / 127),
}


def one_convolution(path, encode=None):
    b = Builder()
    b.conv(b.input(1, 32, 5, 5), 32, 8, encode=encode, name="c")
    return b, b.write(path)


def assert_the_runtime_computes_with(weights, run, path, sample):
    expected = convolve(sample["x"][0], weights["c.weight"], weights["c.bias"])
    assert relative_error(expected, run(path, sample)["c"][0]) < 1e-5


@pytest.mark.parametrize("kind", ENCODINGS)
@pytest.mark.parametrize("external", [False, True])
def test_reading_and_assigning_agree_with_the_runtime(kind, external, run, tmp_path):
    encode, encoding, step = ENCODINGS[kind]
    b, path = one_convolution(tmp_path / "m.mnn", encode)
    if external:
        graphopt.externalize(path)
    model = graphopt.load(path)
    assert_the_runtime_computes_with(model.weights, run, path, b.sample)

    new = b.normal(8, 32, 3, 3)
    model.weights["c.weight"] = new.astype("float64")
    model.weights["c.bias"] = range(8)
    out = tmp_path / "out.mnn"
    assert model.save(out).external_records == external
    after = graphopt.load(out).weights
    assert np.abs(after["c.weight"] - new).max() <= step * np.abs(new).max()
    assert after["c.bias"].tolist() == list(range(8))
    assert graphopt.list_weights(out).tensors[0].encoding == encoding
    assert_the_runtime_computes_with(after, run, out, b.sample)


def test_sparse_weights_keep_their_pattern(run, tmp_path):
    b, path = one_convolution(tmp_path / "m.mnn")
    make_sparse(b.last.main)
    model = graphopt.load(b.write(path))
    model.weights["c.weight"] *= 2
    with pytest.raises(UnsupportedError, match=r"m\.mnn: 'c\.weight': it is sparse"):
        model.weights["c.weight"] = np.ones((8, 32, 3, 3))
    model.save(path)
    assert_the_runtime_computes_with(graphopt.load(path).weights, run, path, b.sample)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int8", "uint8"])
def test_a_constant_keeps_its_type(dtype, run, tmp_path):
    b = Builder()
    constant = b.const(np.ones((2, 3)), dtype, name="k")
    b.binary("ADD", b.plain_input(2, 3), constant if "float" in dtype else b.cast(constant), name="y")
    model, new = graphopt.load(path := b.write(tmp_path / "m.mnn")), np.arange(6).reshape(2, 3) * 20
    model.weights["k"] = new
    model.save(path)
    assert graphopt.list_weights(path).tensors[0].encoding == dtype
    assert np.array_equal(run(path, b.sample)["y"], b.sample["x"] + new.astype("float32"))


def test_bfloat16_rounds_to_the_nearest_even(tmp_path):
    b = Builder()
    b.op(
        OpType.Const,
        main=t.Blob(dims=[4], dataType=DataType.DT_BFLOAT16, uint8s=Payload.of([0] * 8, "uint8")),
        name="k",
    )
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    model.weights["k"] = [1 + 2**-8, 1 + 3 * 2**-8, -2.5, -np.inf]
    assert model.weights["k"].tolist() == [1, 1 + 2**-6, -2.5, -np.inf]


def test_the_other_layers_take_new_values(run, tmp_path):
    b = Builder()
    x = b.scale(b.plain_input(1, 4, 1, 1), 4)
    x = b.op(
        OpType.PReLU,
        [b.convert(x, t.MNN_DATA_FORMAT.NCHW, t.MNN_DATA_FORMAT.NC4HW4)],
        t.PRelu(slopeCount=4, slope=floats([1] * 4)),
        name="p",
    )
    dense = t.InnerProduct(outputCount=3, biasTerm=1, weightSize=12, weight=floats([0] * 12), bias=floats([0] * 3))
    b.layer_norm(b.op(OpType.InnerProduct, [as_row(b, x)], dense, name="fc"), 3)
    model = graphopt.load(path := b.write(tmp_path / "m.mnn"))
    new = {name: b.normal(*array.shape) for name, array in model.weights.items()}
    assert list(new) == [
        "scale1.weight",
        "scale1.bias",
        "p.weight",
        "fc.weight",
        "fc.bias",
        "layernorm7.weight",
        "layernorm7.bias",
    ]
    for name, array in new.items():
        model.weights[name] = array
    model.save(path)

    scale, shift, slope, matrix, bias, gamma, beta = new.values()
    y = b.sample["x"].ravel() * scale + shift
    assert (y < 0).any()
    y = matrix @ np.where(y < 0, y * slope, y) + bias
    expected = (y - y.mean()) / np.sqrt(y.var() + 1e-5) * gamma + beta
    assert relative_error(expected, run(path, b.sample)["layernorm7"].ravel()) < 1e-5


def test_natural_shapes_and_nested_names(tmp_path):
    b = Builder()
    x = b.input(1, 4, 5, 5)
    b.conv(x, 4, 6, kind=OpType.Deconvolution, name="up", inputCount=0)
    b.conv(x, 4, 4, kind=OpType.ConvolutionDepthwise, name="dw")
    b.conv(x, 4, 6, group=2, name="grouped")
    common = t.Convolution3DCommon(inputCount=4, outputCount=2, kernels=[1, 2, 3])
    b.op(OpType.Convolution3D, [x], t.Convolution3D(common=common, weight=floats(b.normal(48))), name="volume")
    b.op(OpType.BatchNorm, [x], t.BatchNorm(slopeData=floats([1, 2]), meanData=floats([3, 4])), name="bn")
    b.op(OpType.LSTM, [x], t.LSTM(weightI=t.Blob(dims=[8, 3], float32s=floats(b.normal(24)))), name="lstm")
    b.const(np.float32(2), name="scalar")
    shapes = {name: array.shape for name, array in graphopt.load(b.write(tmp_path / "m.mnn")).weights.items()}
    assert {name: shape for name, shape in shapes.items() if not name.endswith(".bias")} == {
        "up.weight": (4, 6, 3, 3),
        "dw.weight": (4, 1, 3, 3),
        "grouped.weight": (6, 2, 3, 3),
        "volume.weight": (2, 4, 1, 2, 3),
        "bn.weight": (2,),
        "bn.running_mean": (2,),
        "lstm.weightI": (8, 3),
        "scalar": (),
    }


@pytest.mark.parametrize(("kind", "axes"), [(OpType.Convolution3D, "oi"), (OpType.ConvTranspose3D, "io")])
def test_the_channel_axes_of_3d_kernels_are_the_runtimes(kind, axes, run, tmp_path):
    b, ones = Builder(), [1, 1, 1]
    common = t.Convolution3DCommon(inputCount=2, outputCount=3, kernels=ones, strides=ones, dilates=ones, pads=[0] * 6)
    main = t.Convolution3D(common=common, weight=floats(b.normal(6)), bias=floats([0] * 3))
    b.op(kind, [b.input(1, 2, 2, 2, 2)], main, name="c")
    weight = graphopt.load(path := b.write(tmp_path / "m.mnn")).weights["c.weight"]
    expected = np.einsum(f"{axes},nidhw->nodhw", weight[:, :, 0, 0, 0], b.sample["x"])
    assert relative_error(expected, run(path, b.sample)["c"]) < 1e-5


def test_names_are_unique_even_where_ops_have_none_or_share_one(tmp_path):
    b = Builder()
    x = b.input(1, 2, 9, 9)
    for name in ("same", "same", "unnamed", "anonymous"):
        x = b.conv(x, 2, 2, name=name)
    b.ops[3].name = b.ops[4].name = None
    b.names[4] = ""
    b.const([1.0], name="same.bias")
    b.const([2.0], name="bad \udcff byte")
    b.branch(
        x, (1, 2, 1, 1), lambda inner, x: inner.const([3.0], name="k"), lambda inner, x: inner.const([4.0], name="k")
    )
    assert list(graphopt.load(b.write(tmp_path / "m.mnn")).weights) == [
        *(f"{op}.{word}" for op in ("same", "same#2", "unnamed", "#4") for word in ("weight", "bias")),
        *("same.bias#2", r"bad \udcff byte", "then:k", "else:k"),
    ]


def test_names_and_values_do_not_depend_on_storage(external_digits):
    assert_same_bits(dict(graphopt.load(external_digits).weights), dict(graphopt.load(FIXTURES / "digits.mnn").weights))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("first.bias", np.zeros(15), r"'first.bias' has the shape \[16\], but its new values have \[15\]"),
        ("first.weight", np.zeros((8, 16, 3, 3)), r"\[16, 8, 3, 3\], but its new values have \[8, 16, 3, 3\]"),
        ("first.bias", np.full(16, np.nan), "hold NaN"),
        ("first.bias", np.full(16, np.inf), "an infinity"),
        ("first.bias", np.full(16, 1e300), r"float32 cannot hold 1e\+300"),
        ("first.bias", ["a"] * 16, "not all real numbers"),
        ("first.bias", [[1], [1, 2]], "rows of different lengths"),
        ("half", [1e6], "float16 cannot hold"),
        ("whole", [0.5], "int32 cannot hold 0.5"),
        ("whole", [2**40], "int32 cannot hold"),
        ("frist.bias", np.zeros(16), "did you mean 'first.bias'"),
    ],
)
def test_values_that_do_not_fit_change_nothing(name, values, message, tmp_path):
    b = two_convolutions()
    b.const([1.0], "float16", name="half")
    b.const([1], name="whole")
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    before = dict(model.weights)
    with pytest.raises(OptionError, match=message):
        model.weights[name] = values
    assert_same_bits(dict(model.weights), before)


def test_it_is_a_mapping_of_copies(digits):
    weights = graphopt.load(digits).weights
    name = next(iter(weights))
    weights[name][...] = 0
    assert weights[name].any() and name in weights and "other" not in weights and weights.get("other") is None


def test_an_op_from_a_newer_mnn_is_not_decoded(tmp_path):
    model = graphopt.load(two_convolutions().write(tmp_path / "m.mnn"))
    vars(model.net.oplists[1])[HAS_UNKNOWN] = True
    assert list(model.weights) == ["second.weight", "second.bias"]


def test_damaged_weights_say_so_when_read(tmp_path):
    b, path = one_convolution(tmp_path / "m.mnn", packed_weights)
    b.last.main.quanParameter.buffer = b.last.main.quanParameter.buffer.slice(0, 400)
    b.const([1.0, 2.0], name="k")
    b.last.main.dims = [3]
    weights = graphopt.load(b.write(path)).weights
    with pytest.raises(FormatError, match=r"m\.mnn: Convolution op 'c': its bit-packed weights are cut short"):
        weights["c.weight"]
    with pytest.raises(FormatError, match=r"2 values, which do not fill its shape \[3\]"):
        weights["k"]


def test_tied_embeddings_follow_the_output_layer(tmp_path):
    model = graphopt.load(path := make_llm_folder(tmp_path / "llm"))
    new = np.random.default_rng(1).standard_normal((100, 32))
    model.weights["lm_head.weight"] = new
    model.save(path)
    data, split = embedding_bytes(path.parent)
    packed, (low, scale) = np.frombuffer(data[:split], "uint8"), np.frombuffer(data[split:], "<f4").reshape(-1, 2).T
    table = np.stack([packed >> 4, packed & 15], 1).reshape(100, 32) * scale[:, None] + low[:, None]
    assert relative_error(new, table) < 0.1
    assert np.allclose(table, graphopt.load(path).weights["lm_head.weight"].reshape(100, 32), atol=1e-5)
    assert json.loads((path.parent / "llm_config.json").read_bytes())["tie_embeddings"]["quant_bit"] == 4


def test_a_name_or_values_of_another_type_are_an_option_error():
    weights = graphopt.load(FIXTURES / "digits.mnn").weights
    name = next(iter(weights))
    assert [name] not in weights and weights.get(0) is None
    with pytest.raises(graphopt.OptionError, match="must be text, not list"):
        weights[[name]]
    for values in (None, "1", {}):
        with pytest.raises(graphopt.OptionError, match="not all real numbers"):
            weights[name] = values
