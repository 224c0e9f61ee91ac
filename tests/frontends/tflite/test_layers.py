"""Convolutions, dense layers, pools and resizes, against LiteRT."""

import numpy as np
import pytest

from tests.frontends.tflite.models import Graph, assert_converts, options

SAME, VALID = 0, 1


def weights(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape) / 3


@pytest.mark.parametrize(
    ("shape", "kernel", "fields"),
    [
        ((1, 8, 7, 3), (5, 3, 3, 3), {"strideH": 2, "strideW": 2, "fusedActivationFunction": 1}),
        ((2, 9, 8, 4), (6, 2, 3, 2), {"padding": VALID, "dilationHFactor": 2, "fusedActivationFunction": 2}),
        ((-1, -1, -1, 3), (4, 4, 3, 3), {"strideW": 2, "fusedActivationFunction": 3}),
    ],
)
def test_convolutions(shape, kernel, fields, tmp_path):
    g, table = Graph(), options("Conv2D", **{"strideH": 1, "strideW": 1} | fields)
    y = g.op("CONV_2D", [g.input(shape), weights(*kernel), weights(kernel[0])], table)
    assert_converts(g.returns(y), tmp_path)


@pytest.mark.parametrize(("multiplier", "stride", "dilation"), [(1, 2, 1), (2, 1, 2), (3, 2, 1)])
def test_depthwise_convolutions(multiplier, stride, dilation, tmp_path):
    g, outputs = Graph(), 4 * multiplier
    table = options("DepthwiseConv2D", strideH=stride, strideW=1, dilationWFactor=dilation, depthMultiplier=multiplier)
    y = g.op("DEPTHWISE_CONV_2D", [g.input((2, 8, 7, 4)), weights(1, 3, 2, outputs), weights(outputs)], table)
    assert_converts(g.returns(y), tmp_path)


def test_a_convolution_whose_weights_are_an_input(tmp_path):
    g, table = Graph(), options("Conv2D", strideH=1, strideW=2)
    y = g.op("CONV_2D", [g.input((1, 5, 6, 3)), g.input((4, 3, 2, 3)), g.input((4,))], table)
    assert_converts(g.returns(y), tmp_path)


def test_a_convolution_of_volumes(tmp_path):
    g, table = Graph(), options("Conv3D", strideD=2, strideH=1, strideW=2, dilationHFactor=2)
    y = g.op("CONV_3D", [g.input((1, 4, 5, 6, 3)), weights(3, 2, 3, 3, 4), weights(4)], table)
    assert_converts(g.returns(y), tmp_path)


@pytest.mark.parametrize(
    ("padding", "kernel", "stride", "size"),
    [(SAME, 3, 2, (8, 9)), (SAME, 4, 2, (7, 10)), (SAME, 2, 3, (12, 13)), (VALID, 3, 2, (9, 12)), (SAME, 3, 1, (4, 5))],
)
def test_transposed_convolutions(padding, kernel, stride, size, tmp_path):
    g, table = Graph(), options("TransposeConv", padding=padding, strideH=stride, strideW=stride)
    operands = [[1, *size, 5], weights(5, kernel, kernel, 3), g.input((1, 4, 5, 3)), weights(5)]
    assert_converts(g.returns(g.op("TRANSPOSE_CONV", operands, table, version=3)), tmp_path)


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, (8, 10)), (1, 4, (8, 10)), (2, 3, (9, 11))])
def test_mediapipes_transposed_convolution(padding, kernel, size, tmp_path):
    g, custom = Graph(), np.int32([padding, 2, 2]).tobytes()
    operands = [g.input((1, 4, 5, 3)), weights(2, kernel, kernel, 3), weights(2)]
    y = g.op("Convolution2DTransposeBias", operands, custom=custom, shape=(1, *size, 2))
    assert_converts(g.returns(y), tmp_path, kernels="AUTO")


@pytest.mark.parametrize(
    ("shape", "keeps", "is_fed"), [((-1, 2, 3, 2), False, False), ((2, -1, 6), True, False), ((2, 3, 6), True, True)]
)
def test_dense_layers(shape, keeps, is_fed, tmp_path):
    g, table = Graph(), options("FullyConnected", keepNumDims=keeps, fusedActivationFunction=1)
    operands = [g.input(shape), g.input((5, 6)) if is_fed else weights(5, 6), weights(5) if keeps else None]
    assert_converts(g.returns(g.op("FULLY_CONNECTED", operands, table)), tmp_path)


@pytest.mark.parametrize("shape", [(2, 7, 6, 5), (1, 3, 2, 5), (1, -1, -1, 5)])
def test_pools(shape, tmp_path):
    g = Graph()
    x, window = g.input(shape), {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 2}
    results = [
        g.op(f"{kind}_POOL_2D", [x], options("Pool2D", padding=padding, **window))
        for kind in ("AVERAGE", "MAX", "L2")
        for padding in (SAME, VALID)
    ]
    assert_converts(g.returns(*results), tmp_path)


@pytest.mark.parametrize("shape", [(1, 6, 14, 2), (1, 15, 1, 2), (1, -1, -1, 2)])
@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_resizes(shape, mode, tmp_path):
    g = Graph()
    x = g.input(shape)
    results = [
        g.op(kind, [x, size], options(name, **mode), version=3)
        for kind, name in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for size in ([12, 28], [4, 9], [1, 46], [11, 21], [82, 23], [45, 3])
    ]
    assert_converts(g.returns(*results), tmp_path)
