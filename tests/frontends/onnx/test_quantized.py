"""Quantized ONNX, as onnxruntime's own quantizer writes it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import graphopt
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.scope import Scope
from tests.frontends.onnx.models import normal, parsed
from tests.frontends.onnx.quantizing import STATIC, WEIGHTS_ONLY
from tests.quantization.int8_models import MODELS, samples
from tests.support.places import FIXTURES
from tests.support.samples import digit_images


def source_and_samples(name):
    path, random = FIXTURES / f"{name}.onnx", np.random.default_rng(0)
    if name == "digits":
        return path, [{"image": batch} for batch in np.split(digit_images(held_out=False)[0][:200], 10)]
    return path, [{onnx.load(path).graph.input[0].name: random.integers(0, 30, (2, 11))} for _ in range(10)]


def error(reference, other, inputs):
    report = graphopt.verify(reference, other, graphopt.Verify(inputs=inputs, tolerance=1))
    return max(output.relative_l2 for output in report.outputs)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        (name, how)
        for name in ("digits", "transformer")
        for how in STATIC | WEIGHTS_ONLY
        if name != "digits" or "four" not in how
    ],
)
def test_as_near_to_the_float_model_as_onnxruntime_is(name, how, tmp_path):
    (source, inputs), theirs, ours = source_and_samples(name), tmp_path / "q.onnx", tmp_path / "q.mnn"
    (STATIC | WEIGHTS_ONLY)[how](source, theirs, inputs[:8])
    report = graphopt.convert(theirs, ours, verify=graphopt.Verify(inputs=inputs[8:]))
    assert report.after.model_bytes < 1.2 * report.before.model_bytes and report.verification.tolerance < 0.06
    assert error(source, ours, inputs[8:]) < 1.2 * error(source, theirs, inputs[8:])
    net = graphopt.load(ours).net
    assert len(int8_convolutions(Scope(net))) >= 5 if how in STATIC else not net.extraTensorDescribe
    given = np.concatenate(
        [numpy_helper.to_array(each).ravel() for each in onnx.load(theirs).graph.initializer if "scale" in each.name]
    )
    given = np.append(given, 6 / 255)  # of a grid that was stretched for a ReLU6 to clip it
    assert all(
        np.isclose(given, each.quantInfo.scale, rtol=1e-6, atol=0).any() for each in net.extraTensorDescribe or ()
    )


@pytest.mark.parametrize("how", ["pairs per channel", "unsigned operators"])
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"a break in the middle"}))
def test_each_op_between_layers(name, how, tmp_path):
    onnx.save(onnx.shape_inference.infer_shapes(MODELS[name]), tmp_path / "float.onnx")
    STATIC[how](tmp_path / "float.onnx", tmp_path / "q.onnx", samples(4, 0))
    report = graphopt.convert(tmp_path / "q.onnx", tmp_path / "q.mnn", verify=graphopt.Verify(inputs=samples(1, 0)))
    assert report.verification.tolerance < 0.2


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("axis", [None, 1])
def test_weights_keep_their_levels(dtype, axis, tmp_path):
    levels, scale = np.random.default_rng(0).integers(0, 100, (48, 40)).astype(dtype), np.abs(normal(40)) + 0.1
    scale, zero = (scale, levels[0]) if axis else (scale[0], levels[0, 0])
    graph = "(float[2,48] x) => (y) { w = DequantizeLinear(levels, scale, zero) y = MatMul(x, w) }"
    graphopt.convert(parsed(graph, levels=levels, scale=scale, zero=zero), tmp_path / "m.mnn", verify=True)
    model = graphopt.load(tmp_path / "m.mnn")
    weights = next(iter(model.weights.values())).reshape(40, 48).T
    assert np.abs(weights / scale + zero - levels).max() < 1e-3 and model.inspect().inline_bytes < 2 * levels.size


def test_levels_that_are_read_as_numbers_are_exact(agrees):
    graph = f"""(float[3,4] x, uint8[3,4] u) => (y, z) {{ q = QuantizeLinear<axis=0>(x, scales, zeros)
        y = Cast<to={TensorProto.FLOAT}>(q) z = DequantizeLinear<axis=0>(u, scales, unsigned) }}"""
    model = parsed(graph, scales=np.float32([0.5, 0.01, 2]), zeros=np.int8([0, -5, 9]), unsigned=np.uint8([1, 2, 200]))
    agrees(
        model,
        {"x": np.arange(-6, 6, dtype="float32").reshape(3, 4) / 4, "u": np.uint8(np.arange(12).reshape(3, 4) * 20)},
    )


def test_a_dynamic_lstm(tmp_path):
    graph = "(float[5,1,32] x) => (float[5,1,1,32] y) { y = LSTM<hidden_size=32>(x, w, r) }"
    onnx.save(parsed(graph, w=normal(1, 128, 32) / 6, r=normal(1, 128, 32) / 6), tmp_path / "float.onnx")
    WEIGHTS_ONLY["dynamic per channel"](tmp_path / "float.onnx", tmp_path / "q.onnx", [])
    assert "DynamicQuantizeLSTM" in graphopt.inspect(tmp_path / "q.onnx").op_counts
    assert graphopt.convert(tmp_path / "q.onnx", tmp_path / "q.mnn", verify=True).after.model_bytes < 14_000


def test_verification_still_fails_a_wrong_model(tmp_path):
    source, inputs = source_and_samples("digits")
    STATIC["pairs"](source, tmp_path / "q.onnx", inputs)
    graphopt.quantize(FIXTURES / "digits.mnn", tmp_path / "coarse.mnn", 3, plain=True)
    assert not graphopt.verify(tmp_path / "q.onnx", tmp_path / "coarse.mnn", graphopt.Verify(inputs=inputs[:1])).ok


def test_for_an_old_release_it_computes_in_float(tmp_path):
    source, inputs = source_and_samples("digits")
    STATIC["pairs"](source, tmp_path / "q.onnx", inputs)
    report = graphopt.convert(tmp_path / "q.onnx", tmp_path / "m.mnn", min_runtime="3.1.0")
    assert "int8 needs MNN 3.5.0" in report.notes[0] and error(source, tmp_path / "m.mnn", inputs) < 0.02


def quantized(nodes, how, tmp_path, **constants):
    model = parsed(f"(float[1,8,8,8] x) => (float[1,8,h,v] y) {{ {nodes} }}", w=normal(8, 8, 1, 1) / 3, **constants)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "float.onnx")
    STATIC[how](tmp_path / "float.onnx", tmp_path / "q.onnx", [{"x": normal(1, 8, 8, 8) / 2}])
    return tmp_path / "q.onnx"


def test_an_output_from_before_its_quantizer_is_not_clipped(tmp_path):
    source = quantized("a = Conv(x, w) c = Conv(a, w) s = Sigmoid(a) y = Add(c, s)", "pairs", tmp_path)
    loud = [{"x": normal(1, 8, 8, 8) * 2}]
    report = graphopt.convert(source, tmp_path / "q.mnn", outputs=["a", "y"], verify=graphopt.Verify(inputs=loud))
    assert report.verification.outputs[0].relative_l2 < 0.01


def test_layers_after_a_pool_and_padding_compute_in_int8(tmp_path):
    nodes = "a = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(a) d = Pad(p, pads) y = Conv(d, w)"
    source = quantized(nodes, "unsigned operators", tmp_path, pads=np.int64([0, 0, 1, 1] * 2))
    graphopt.convert(source, tmp_path / "q.mnn", verify=True)
    assert len(int8_convolutions(Scope(graphopt.load(tmp_path / "q.mnn").net))) == 2
