"""Narrow outputs, scatters by extremes, pooling indices and antialiasing. onnxruntime is the reference."""

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.models import ints, narrowed, normal, one_node, parsed, random
from tests.support.mnn import run_on


def test_narrow_outputs_keep_their_values_as_int32(agrees, tmp_path):
    graph = """(float[n] x, int64[n] i) => (pixels, signed, wrapped, flags, q) {
        pixels = Cast<to=2>(x) signed = Cast<to=3>(i) wrapped = Cast<to=2>(i) b = Cast<to=9>(i) flags = Cast<to=2>(b)
        q = QuantizeLinear(x, scale, zero) }"""
    model = parsed(graph, scale=np.array(0.7, "float32"), zero=np.array(-100, "int8"))
    sample = {"x": np.float32([0, 0.9, 127.5, 200, 255]), "i": ints(0, -129, 128, 255, 2**30 + 3)}
    agrees(model, sample, {"x": np.float32([3]), "i": ints(-1)})
    report = graphopt.convert(model, tmp_path / "out.mnn")
    assert "the output 'signed' is int8 in ONNX; MNN gives the same values as int32" in report.notes


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_model_that_is_quantized_from_end_to_end(agrees, dtype):
    graph = f"({dtype}[n] x) => (y) {{ a = DequantizeLinear(x, s, z) b = Neg(a) y = QuantizeLinear(b, s, z) }}"
    model = parsed(graph, s=np.array(0.5, "float32"), z=np.array(100, dtype))
    agrees(model, {"x": np.arange(256).astype(dtype)}, {"x": np.array([7], dtype)})


def test_coordinates_may_be_int32(runtime, reference, tmp_path):
    sample = {"x": normal(4, 3), "at": ints(-1, 1).reshape(2, 1), "new": normal(2, 3)}
    graphopt.convert(one_node("ScatterND", list(sample), [narrowed(sample)]), path := tmp_path / "out.mnn")
    expected = reference(one_node("ScatterND", list(sample), [sample]), sample)
    np.testing.assert_array_equal(run_on(runtime, path, narrowed(sample))["y0"], expected["y0"])


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_scatters_by_extremes(op, reduction, dtype):
    def values(*shape):
        return (normal(*shape) * 3).astype(dtype)

    sizes = (4, 300), (2, 1), (3, 0)
    samples = [{"x": values(3, n), "at": random.integers(-n, n, (2, k)), "new": values(2, k)} for n, k in sizes]
    op("ScatterElements", ["x", "at", "new"], *samples, axis=1, reduction=reduction)
    samples = [{"x": values(n, 2, 3), "at": random.integers(-2, 2, (k, 2)), "new": values(k, 3)} for n, k in sizes]
    op("ScatterND", ["x", "at", "new"], *samples, reduction=reduction)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0], "storage_order": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "dilations": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [1, 1]},
        {"kernel_shape": [3], "strides": [2], "auto_pad": "SAME_UPPER"},
        {"kernel_shape": [2, 2, 2], "storage_order": 1},
    ],
)
def test_pooling_indices_name_the_first_of_equal_maxima(op, options):
    rank = len(options["kernel_shape"]) + 2
    samples = (normal(*shape[:rank]).round() for shape in ((2, 3, 6, 7, 3), (1, 3, 5, 4, 2)))
    op("MaxPool", ["x"], *samples, outputs=2, **options)


@pytest.mark.parametrize("shape", ["1,3,6,4", "n,3,h,w"])
@pytest.mark.parametrize("window", ["kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[3,3], pads=[1,1,1,1]"])
def test_unpooling(agrees, shape, window):
    model = parsed(f"(float[{shape}] x) => (y) {{ p, at = MaxPool<{window}>(x) y = MaxUnpool<{window}>(p, at) }}")
    agrees(model, {"x": normal(1, 3, 6, 4)}, {"x": normal(2, 3, 4, 8) if "n" in shape else normal(1, 3, 6, 4)})


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ([None, ints(3, 5)], {}),
        ([None, ints(1, 20)], {"coordinate_transformation_mode": "pytorch_half_pixel", "exclude_outside": 1}),
        ([None, ints(4, 3)], {"coordinate_transformation_mode": "align_corners", "cubic_coeff_a": -0.5}),
        ([np.float32([0.6, 0.3])], {"coordinate_transformation_mode": "asymmetric"}),
    ],
)
def test_antialiasing(op, mode, target, options):
    samples = normal(1, 2, 9, 14), normal(2, 2, 16, 7)
    op("Resize", ["x", None, *target], *samples, mode=mode, antialias=1, axes=[2, 3], **options)


def test_group_norm_of_opset_18(op):
    samples = normal(2, 6, 3, 4), normal(1, 6, 5, 2)
    op("GroupNormalization", ["x", normal(2), normal(2)], *samples, opset=18, num_groups=2)
