"""A deformable convolution: sample the input under each tap of the kernel, and mix those samples by a 1x1 kernel."""

import numpy as np

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, gather, length, reshape, shape_of, unsqueeze, vector
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import to_float
from graphopt.graph.ops.convolution import ConvLayer, convolution_layer
from graphopt.graph.ops.grid_sample import GridSampler, sample_at
from graphopt.graph.ops.windows import Window


def deformed_taps(
    x: Tensor, channels: int, offsets: Tensor, mask: Tensor | None, windows: list[Window], groups: int
) -> Tensor:
    """An image with a channel for each tap of each of the input's. Each of `groups` has its own offsets and mask."""
    taps, pixels = windows[0].kernel * windows[1].kernel, shape_of(offsets, 2)
    moves = reshape(offsets, vector(-1, taps, 2, pixels))
    in_kernel, places = np.indices([window.kernel for window in windows]).reshape(2, taps, 1, 1), []
    for axis, window in enumerate(windows):
        starts = unsqueeze(arange(0, length(offsets, 2 + axis)) * window.stride - window.before, [1 - axis])
        usual = to_float(starts) + constant(in_kernel[axis] * window.dilation, is_float=True)
        places.append(gather(moves, constant(axis), 2) + usual)
    images = reshape(x, vector(-1, channels // groups, shape_of(x, 2)))
    samples = sample_at(images, places, GridSampler("linear", "zeros", aligns_corners=False))
    if mask is not None:
        samples = samples * reshape(mask, vector(-1, 1, taps, pixels))
    return reshape(samples, vector(-1, channels * taps, pixels))


def mix_taps(layer: ConvLayer, taps: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """`layer` and `weights` are those of the convolution with its whole kernel."""
    outputs, _, height, width = weights.fixed_dims()
    pointwise = layer._replace(inputs=layer.inputs * height * width)
    return convolution_layer(pointwise, taps, reshape(weights, [outputs, -1, 1, 1]), bias, [Window()] * 2, [0, 0])
