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
