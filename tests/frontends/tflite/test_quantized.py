"""Quantized TFLite models. LiteRT's integer kernels are the reference."""

import numpy as np
import pytest

import graphopt
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.scope import Scope
from graphopt.storage.payload import Payload
from tests.frontends.tflite.models import Graph, options, run_litert
from tests.frontends.tflite.quantized_models import SHAPE, grid, layer, mobile_block, sample_and_result, signed
from tests.support.mnn import relative_error

float_twin = pytest.importorskip("graphopt.frontends.tflite.twin").float_twin


def converted(model, folder, tolerance=0.03, **how):
    """Returns the result's tables."""
    path, (sample, expected) = folder / "model.mnn", sample_and_result(model)
    graphopt.convert(model, path, **how)
    found = graphopt.run(path, sample)
    for name, values in expected.items():
        assert found[name].dtype == np.float32 and found[name].shape == values.shape
        assert relative_error(values, found[name]) < tolerance, name
    return graphopt.load(path).net


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_each_layer_computes_in_int8(dtype, tmp_path):
    net = converted(mobile_block(dtype), tmp_path)
    assert len(int8_convolutions(Scope(net))) == 4
    (fed,) = (op.main for op in net.oplists if op.type.name == "Input")
    assert fed.dtype.name == {"int8": "DT_FLOAT", "uint8": "DT_UINT8"}[dtype]


def test_int16_computes_in_float(tmp_path):
    assert not converted(mobile_block("int16"), tmp_path, 1e-3).extraTensorDescribe


def test_a_runtime_without_int8_computes_in_float(tmp_path):
    assert not converted(mobile_block("int8"), tmp_path, min_runtime="3.0.0").extraTensorDescribe


def narrow_chain(dtype, *ends):
    """Layers on grids that their values reach far beyond, with a pool before the last."""
    g = Graph()
    x = g.input(SHAPE, **signed(dtype, 8))
    for seed, (low, high) in enumerate(ends):
        x = layer(g, "CONV_2D", x, (8, 3, 3, 8), grid(dtype, low, high), seed=seed)
    pool = options("Pool2D", padding=1, strideW=1, strideH=1, filterWidth=2, filterHeight=2)
    x = g.op("MAX_POOL_2D", [x], pool, **grid(dtype, *ends[-1]))
    return g.returns(layer(g, "CONV_2D", x, (8, 1, 1, 8), signed(dtype, 20.1) | {"name": "y"}, seed=9))


def narrow_sum(dtype):
    g = Graph()
    x = g.input(SHAPE, **signed(dtype, 4))
    y = g.op("ADD", [x, layer(g, "CONV_2D", x, (8, 1, 1, 8), signed(dtype, 1.1))], options("Add"), **signed(dtype, 2.1))
    return g.returns(layer(g, "CONV_2D", y, (8, 1, 1, 8), signed(dtype, 2.3) | {"name": "y"}, seed=1))


@pytest.mark.parametrize(
    ("model", "inner_clips"),
    [
        (narrow_chain("uint8", (0, 5.9997)), 0),
        (narrow_chain("int8", (0, 1.3), (0, 0.7)), 0),
        (narrow_chain("uint8", (0, 7.3), (0, 3.1)), 0),
        (narrow_chain("int8", (-1.1, 1.3), (0, 0.7)), 1),
        (narrow_sum("int8"), 2),
        (narrow_chain("int8", (-1, 1)), 1),
    ],
    ids=["relu6", "relu", "wide", "linear", "sum", "round"],
)
def test_a_gpu_clips_where_the_grids_end(model, inner_clips, tmp_path):
    """It computes in float, as the CPU does without `quantInfo`."""
    net = converted(model, tmp_path, 0.05)
    clips = [op for op in net.oplists if op.type.name == "ReLU6"]
    is_fed_floats = graphopt.inspect(tmp_path / "model.mnn").inputs[0].dtype == "float32"
    assert len(clips) == is_fed_floats + inner_clips + 1
    bare, (sample, _) = graphopt.load(tmp_path / "model.mnn"), sample_and_result(model)
    bare.net.extraTensorDescribe = None
    bare.save(tmp_path / "bare.mnn")
    expected = run_litert(float_twin(model), sample)["y"]
    assert relative_error(expected, graphopt.run(tmp_path / "bare.mnn", sample)["y"]) < 0.003


@pytest.mark.parametrize(
    ("kind", "given", "shape"),
    [
        ("CONV_2D", SHAPE, (64, 3, 3, 8)),
        ("DEPTHWISE_CONV_2D", (1, 5, 5, 128), (1, 5, 5, 128)),
        ("FULLY_CONNECTED", (2, 96), (64, 96)),
    ],
)
def test_dynamic_range_weights_keep_their_values_and_size(kind, given, shape, tmp_path):
    g, path = Graph(), tmp_path / "model.mnn"
    model = g.returns(layer(g, kind, g.input(given, name="x"), shape, {"name": "y"}))
    graphopt.convert(model, path)
    sample, expected = sample_and_result(model)
    found = graphopt.run(path, sample)["y"]
    assert relative_error(run_litert(float_twin(model), sample)["y"], found) < 1e-5
    assert relative_error(expected["y"], found) < 0.02
    assert path.stat().st_size < 1.1 * len(model)


def test_float_and_int8_layers_mix(tmp_path):
    g = Graph()
    x = g.op("QUANTIZE", [layer(g, "CONV_2D", g.input(SHAPE), (8, 1, 1, 8), {})], **signed("int8", 5.1))
    x = g.op("DEQUANTIZE", [layer(g, "CONV_2D", x, (8, 3, 3, 8), signed("int8", 6.1), seed=1)])
    net = converted(g.returns(layer(g, "CONV_2D", x, (8, 1, 1, 8), {}, seed=2)), tmp_path, 0.04)
    assert len(int8_convolutions(Scope(net))) == 1


@pytest.mark.parametrize(("first", "second"), [(1.1, 4.1), (4.1, 1.1)])
def test_both_grids_of_a_quantize_clamp(first, second, tmp_path):
    g = Graph()
    x = g.op("QUANTIZE", [g.input(SHAPE, **signed("uint8", 4))], **signed("int8", 4))
    x = g.op("QUANTIZE", [layer(g, "CONV_2D", x, (8, 1, 1, 8), signed("int8", first))], **signed("int8", second))
    net = converted(g.returns(layer(g, "CONV_2D", x, (8, 1, 1, 8), signed("int8", 4.3), seed=1)), tmp_path)
    assert len(int8_convolutions(Scope(net))) == 2


def test_the_parts_of_a_concatenation_keep_their_ends(tmp_path):
    g = Graph()
    x = g.input(SHAPE, **signed("uint8", 4))
    parts = [layer(g, "CONV_2D", x, (8, 1, 1, 8), grid("uint8", -0.7, 0.9 + 3 * n), seed=n) for n in range(2)]
    x = g.op("CONCATENATION", parts, options("Concatenation", axis=3), **grid("uint8", -0.7, 3.9))
    converted(g.returns(layer(g, "CONV_2D", x, (8, 1, 1, 16), signed("uint8", 4.3), seed=2)), tmp_path)


@pytest.mark.parametrize(("kind", "result", "reason"), [("SQUEEZE", signed("int8", 9), "differently")])
def test_an_op_that_ignores_a_scale_is_refused(kind, result, reason, tmp_path):
    g = Graph()
    model = g.returns(g.op(kind, [g.input(SHAPE, **signed("int8", 4))], **result))
    with pytest.raises(graphopt.UnsupportedError, match=f"{kind}.*{reason}"):
        graphopt.convert(model, tmp_path / "model.mnn")


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        ({"scale": float("nan")}, "not finite"),
        ({"scale": -1}, "negative"),
        ({"scale": 3e38}, "overflow"),
        ({"scale": 1, "zero": 300}, "zero point"),
        ({"scale": [1, 2, 3]}, "3 scales for axis 0"),
        ({"scale": [1, 2], "axis": 5}, "2 scales for axis 5"),
    ],
)
def test_damaged_scales(details, cause, tmp_path):
    g = Graph()
    weights = g.constant(np.full((2, 4), 100), "int8", **details)
    model = g.returns(g.op("FULLY_CONNECTED", [g.input((1, 4)), weights, None], options("FullyConnected")))
    with pytest.raises(graphopt.FormatError, match=cause):
        graphopt.convert(model, tmp_path / "model.mnn")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_verify_passes_the_conversion_and_fails_another_model(dtype, tmp_path):
    source, path = tmp_path / "model.tflite", tmp_path / "model.mnn"
    source.write_bytes(mobile_block(dtype))
    report = graphopt.convert(source, path, verify=True).verification
    assert 0.005 < report.tolerance < 0.05 and "LiteRT errs by" in report.notes[-1]
    other = graphopt.load(path)
    last = [op.main for op in other.net.oplists if op.type.name == "Convolution"][-1]
    last.bias = Payload.of(last.bias.array("float32") + 0.4, "float32")
    other.save(tmp_path / "other.mnn")
    assert not graphopt.verify(source, tmp_path / "other.mnn").ok


def test_verify_holds_dynamic_range_to_the_tolerance_of_floats(tmp_path):
    g = Graph()
    model = g.returns(layer(g, "FULLY_CONNECTED", g.input((2, 96)), (64, 96), {}))
    assert graphopt.convert(model, tmp_path / "model.mnn", verify=True).verification.tolerance == 1e-3


def test_the_twin_casts_quantized_values():
    g = Graph()
    model = g.returns(g.op("CAST", [g.input(SHAPE, **signed("int8", 4))], name="y"))
    sample, expected = sample_and_result(model)
    np.testing.assert_array_equal(run_litert(float_twin(model), sample)["y"], expected["y"])


def test_verify_looks_before_a_sigmoid_whose_output_rounds_to_zero(tmp_path):
    g = Graph()
    x = layer(g, "CONV_2D", g.input(SHAPE, **signed("int8", 1)), (8, 1, 1, 8), signed("int8", 3.1))
    x = g.op("ADD", [x, g.constant([-100], "int8", scale=0.11)], options("Add"), **grid("int8", -15.1, 0.2))
    model = g.returns(g.op("LOGISTIC", [x], dtype="int8", scale=1 / 256, zero=-128))
    report = graphopt.convert(model, tmp_path / "model.mnn", verify=True).verification
    assert report.outputs[0].measured_at and report.tolerance < 0.02


def _between_layers(g, x, name):
    same, wide, axes = signed("int8", 4.1), signed("int8", 7.3), np.array([1, 2], "int32")
    unit = {"dtype": "int8", "scale": 1 / 256, "zero": -128}
    pool = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    row = g.constant(np.arange(-100, 100, 25), "int8", scale=0.01)
    if name == "gate":
        gate = g.op("LOGISTIC", [g.op("MEAN", [x, axes], options("Reducer", keepDims=True), **same)], **unit)
        return g.op("MUL", [x, gate], options("Mul"), **same)
    if name == "two channels from one":
        weights = g.constant(np.arange(-72, 72).reshape(1, 3, 3, 16), "int8", scale=np.linspace(2e-3, 4e-3, 16), axis=3)
        table = options("DepthwiseConv2D", strideW=1, strideH=1, depthMultiplier=2)
        bias = g.constant(np.zeros(16), "int32", scale=np.linspace(2e-3, 4e-3, 16) * same["scale"])
        y = g.op("DEPTHWISE_CONV_2D", [x, weights, bias], table, **wide)
        return layer(g, "CONV_2D", y, (8, 1, 1, 16), wide)
    inputs, table, result = {
        "ADD": ([x, row], options("Add", fusedActivationFunction=1), grid("int8", 0, 4.3)),
        "SUB": ([row, x], options("Sub"), wide),
        "MUL": ([x, x], options("Mul"), wide),
        "PRELU": ([x, row], None, same),
        "HARD_SWISH": ([x], None, same),
        "LEAKY_RELU": ([x], options("LeakyRelu", alpha=0.2), same),
        "LOGISTIC": ([x], None, unit),
        "TANH": ([x], None, {"dtype": "int8", "scale": 1 / 128}),
        "SOFTMAX": ([x], options("Softmax", beta=1), unit),
        "MAX_POOL_2D": ([x], pool, same),
        "AVERAGE_POOL_2D": ([x], pool, same),
        "RESIZE_BILINEAR": ([x, axes * 6], options("ResizeBilinear"), same),
        "RESIZE_NEAREST_NEIGHBOR": ([x, axes * 6], options("ResizeNearestNeighbor"), same),
    }[name]
    return g.op(name, inputs, table, **result)


@pytest.mark.parametrize(
    "name",
    [
        *("ADD", "SUB", "MUL", "PRELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "TANH", "SOFTMAX", "MAX_POOL_2D"),
        *("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "gate", "two channels from one"),
    ],
)
def test_each_op_between_layers(name, tmp_path):
    g = Graph()
    x = layer(g, "CONV_2D", g.input(SHAPE, **signed("int8", 2)), (8, 1, 1, 8), signed("int8", 4.1))
    model = g.returns(layer(g, "CONV_2D", _between_layers(g, x, name), (8, 1, 1, 8), signed("int8", 3.3), seed=1))
    assert len(int8_convolutions(Scope(converted(model, tmp_path, 0.04)))) >= 2


@pytest.mark.parametrize("scales", [1, 32])
def test_a_deconvolution(scales, tmp_path):
    g, rng = Graph(), np.random.default_rng(0)
    weights = g.constant(rng.integers(-127, 128, (32, 3, 3, 32)), "int8", scale=rng.uniform(1e-3, 2e-3, scales))
    inputs = [np.array([1, 8, 8, 32], "int32"), weights, g.input((1, 4, 4, 32), **signed("int8", 2))]
    unit = np.array(g.table.tensors[weights].quantization.scale) * signed("int8", 2)["scale"]
    inputs.append(g.constant(np.rint(rng.normal(0, 0.5, 32) / unit), "int32", scale=unit))
    table = options("TransposeConv", strideW=2, strideH=2)
    model = g.returns(g.op("TRANSPOSE_CONV", inputs, table, version=3, **signed("int8", 4.1)))
    converted(model, tmp_path)
    assert (tmp_path / "model.mnn").stat().st_size < 1.1 * len(model)


@pytest.mark.parametrize("scales", [1, 200])
def test_an_embedding_table_keeps_its_size(scales, tmp_path):
    g, rng, path = Graph(), np.random.default_rng(0), tmp_path / "model.mnn"
    table = g.constant(rng.integers(-127, 128, (200, 128)), "int8", scale=rng.uniform(0.01, 0.02, scales))
    model = g.returns(g.op("EMBEDDING_LOOKUP", [g.input((5,), "int32", name="x"), table], name="y"))
    graphopt.convert(model, path)
    sample = {"x": np.array([0, 199, 7, 7, 31], "int32")}
    np.testing.assert_allclose(graphopt.run(path, sample)["y"], run_litert(model, sample)["y"], atol=1e-5)
    assert path.stat().st_size < 1.1 * len(model)


def test_verify_names_an_output_that_rounds_to_zero_and_judges_the_rest(tmp_path):
    def model(seed, with_scores=True):
        g = Graph()
        x = g.input(SHAPE, name="x", **signed("int8", 1))
        faint = layer(g, "CONV_2D", x, (8, 1, 1, 8), signed("int8", 5000) | {"name": "faint"})
        scores = layer(g, "CONV_2D", x, (8, 1, 1, 8), signed("int8", 3.1) | {"name": "scores"}, seed=seed)
        return g.returns(faint, *[scores] * with_scores)

    report = graphopt.convert(model(1), tmp_path / "a.mnn", verify=True).verification
    assert [output.name for output in report.outputs] == ["scores"] and report.tolerance < 0.05
    assert "all zeros: 'faint'" in report.notes[-1] and "weak" not in report.notes[-1]
    assert not graphopt.verify(model(2), tmp_path / "a.mnn").ok
    with pytest.raises(graphopt.RunError, match=r"moves 'faint' of .* cannot be judged"):
        graphopt.convert(model(1, with_scores=False), tmp_path / "b.mnn", verify=True)


def test_verify_says_when_it_is_weak(tmp_path):
    g = Graph()
    model = g.returns(layer(g, "CONV_2D", g.input(SHAPE, **signed("int8", 1)), (8, 1, 1, 8), signed("int8", 60)))
    report = graphopt.convert(model, tmp_path / "model.mnn", verify=True).verification
    assert report.tolerance > 0.2 and "this check is weak" in report.notes[-1]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_skip_connection_does_not_coarsen_its_source(dtype, tmp_path):
    g, coarse = Graph(), signed(dtype, 64.3)
    x = g.input(SHAPE, **signed(dtype, 4))
    fine = layer(g, "CONV_2D", x, (8, 1, 1, 8), signed(dtype, 4.1))
    other = layer(g, "CONV_2D", x, (8, 1, 1, 8), coarse, seed=1)
    skipped = fine if dtype == "uint8" else g.op("QUANTIZE", [fine], **coarse)
    joined = g.op("CONCATENATION", [skipped, other], options("Concatenation", axis=3), **coarse)
    near = layer(g, "CONV_2D", fine, (8, 1, 1, 8), signed(dtype, 4.2) | {"name": "y"}, seed=2)
    model = g.returns(near, layer(g, "CONV_2D", joined, (8, 1, 1, 16), signed(dtype, 4.3), seed=3))
    assert len(int8_convolutions(Scope(converted(model, tmp_path, 0.2)))) == 4
    sample, expected = sample_and_result(model)
    assert relative_error(expected["y"], graphopt.run(tmp_path / "model.mnn", sample)["y"]) < 0.01


@pytest.mark.parametrize(("ends", "in_int8"), [((-1, 1), 2), ((-0.6, 0.7), 2), ((-3.1, 3.2), 1)])
def test_a_layer_that_clips_to_one_computes_in_int8_if_its_grid_ends_there(ends, in_int8, tmp_path):
    g = Graph()
    x = g.input(SHAPE, **signed("int8", 4))
    clipped = layer(g, "CONV_2D", x, (8, 3, 3, 8), grid("int8", *ends), fusedActivationFunction=2)
    model = g.returns(layer(g, "CONV_2D", clipped, (8, 1, 1, 8), signed("int8", 3.3), seed=1))
    assert len(int8_convolutions(Scope(converted(model, tmp_path)))) == in_int8
