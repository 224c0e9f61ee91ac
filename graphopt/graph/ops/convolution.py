"""Convolutions and transposed convolutions. Those of one dimension and of three run as 2-D ones."""

from typing import NamedTuple

import numpy as np

from graphopt.compat.padding import gpus_miss
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    along,
    concat,
    cut,
    gather,
    length,
    move_axis,
    reshape,
    shape_of,
    split,
    squeeze,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import packed
from graphopt.graph.ops.padding import zero_padded
from graphopt.graph.ops.windows import Window, overlap_add, padded_first, pads_of, same_padding
from graphopt.mnn import tables as t
from graphopt.mnn.padding import set_pads
from graphopt.mnn.tables import OpType
from graphopt.storage.payload import Zeros


def convolve(op_type: OpType, x: Tensor, weights: Tensor, bias: Tensor | None, common: t.Convolution2DCommon) -> Tensor:
    """The one MNN op. Constant weights go into its table, where they can be quantized."""
    if op_type == OpType.DeconvolutionDepthwise and x.dims[0] != 1:
        # Vulkan gets a batch wrong, but hands the op back to the CPU if its weights are inputs.
        added = bias or constant(np.zeros(common.outputCount, np.float32))
        return packed(op_type, [x, weights, added], t.Convolution2D(common=common))
    if weights.is_constant:
        is_fixed = bias is not None and bias.is_constant
        offsets = bias.payload if bias and is_fixed else Zeros(4 * common.outputCount)
        y = packed(op_type, [x], t.Convolution2D(common=common, weight=weights.payload, bias=offsets))
        bias = None if is_fixed else bias
    else:
        y = packed(op_type, [x, weights], t.Convolution2D(common=common))
    return y if bias is None else y + along(bias, 1, 4)


def _geometry(rows: Window, columns: Window, inputs: int, outputs: int, groups: int) -> t.Convolution2DCommon:
    common = t.Convolution2DCommon(
        kernelY=rows.kernel,
        kernelX=columns.kernel,
        strideY=rows.stride,
        strideX=columns.stride,
        dilateY=rows.dilation,
        dilateX=columns.dilation,
        group=groups,
        inputCount=inputs,
        outputCount=outputs,
    )
    set_pads(common, pads_of(rows, columns))
    return common


class ConvLayer(NamedTuple):
    is_transposed: bool
    inputs: int
    outputs: int
    groups: int


def convolution_layer(
    layer: ConvLayer, x: Tensor, weights: Tensor, bias: Tensor | None, windows: list[Window], extra: list[int]
) -> Tensor:
    """Of one to three dimensions. `extra` is what a transposed one adds at the end of each axis of its output."""
    if not layer.is_transposed:
        windows = [window.settled(size) for window, size in zip(windows, x.dims[2:], strict=True)]
        if any(window.same for window in windows):
            amounts = {axis: same_padding(x, axis, w) for axis, w in enumerate(windows, 2) if w.same}
            x = zero_padded(x, amounts)
    if len(windows) == 1:
        x, weights = unsqueeze(x, [2]), unsqueeze(weights, [2])
        return squeeze(_on_images(layer, x, weights, bias, [Window(), *windows], [0, *extra]), [2])
    if len(windows) == 2:
        return _on_images(layer, x, weights, bias, windows, extra)
    return (_spread_over_volumes if layer.is_transposed else _on_volumes)(layer, x, weights, bias, windows, extra)


def _on_volumes(
    layer: ConvLayer, x: Tensor, weights: Tensor, bias: Tensor | None, windows: list[Window], extra: list[int]
) -> Tensor:
    """The slices under the kernel become channels, and the depth of the output a batch. So the layer stays one op."""
    (depth, *plane), (outputs, _, _, *kernel) = windows, weights.fixed_dims()
    x, _ = padded_first(x, [depth])
    count = (length(x, 2) - depth.extent) / depth.stride + 1
    slices = move_axis(gather(x, depth._replace(before=0).taps(count), 2), 2, 1)
    layer = layer._replace(inputs=layer.inputs * depth.kernel)
    images = reshape(slices, vector(-1, layer.inputs, shape_of(x, 3)))
    y = _on_images(layer, images, reshape(weights, [outputs, -1, *kernel]), bias, plane, extra[1:])
    return move_axis(reshape(y, vector(length(x, 0), count, shape_of(y, 1))), 1, 2)


def _spread_over_volumes(
    layer: ConvLayer, x: Tensor, weights: Tensor, bias: Tensor | None, windows: list[Window], extra: list[int]
) -> Tensor:
    """Each slice gives one for each plane of the kernel, and those that land on the same place are added."""
    (depth, *plane), (inputs, _, _, *kernel) = windows, weights.fixed_dims()
    images = reshape(move_axis(x, 2, 1), vector(-1, inputs, shape_of(x, 3)))
    wide = layer._replace(outputs=layer.outputs * depth.kernel)
    y = _on_images(wide, images, reshape(weights, [inputs, -1, *kernel]), None, plane, extra[1:])
    planes = reshape(y, vector(length(x, 0), length(x, 2), layer.outputs, depth.kernel, shape_of(y, 2)))
    size = (length(x, 2) - 1) * depth.stride + (depth.extent + extra[0] - depth.before - depth.after)
    y = overlap_add(move_axis(planes, 1, 2), 2, depth, size)
    return y if bias is None else y + along(bias, 1, 5)


def _on_images(
    layer: ConvLayer, x: Tensor, weights: Tensor, bias: Tensor | None, windows: list[Window], extra: list[int]
) -> Tensor:
    is_transposed, inputs, outputs, groups = layer
    is_depthwise, uncropped = 1 < groups == inputs == outputs, windows
    if is_transposed and weights.is_constant and any(window.extent > window.kernel for window in windows):
        weights, windows = _undilated(weights, windows)
    if is_transposed and is_depthwise:  # MNN crashes where such a one crops more than its kernel reaches
        windows = [w._replace(before=min(w.before, w.extent - 1), after=min(w.after, w.extent - 1)) for w in windows]
    if not is_transposed:
        geometry = _geometry(windows[0], windows[1], inputs, outputs, groups)
        if gpus_miss(geometry, pads_of(windows[0], windows[1]), is_depthwise=is_depthwise):
            x, windows = padded_first(x, windows)

    def one_op(x: Tensor, weights: Tensor, bias: Tensor | None, share: int) -> Tensor:
        common = _geometry(windows[0], windows[1], inputs // share, outputs // share, groups // share)
        if any(extra):
            common.outPads = extra
        name = "Deconvolution" if is_transposed else "Convolution"
        return convolve(OpType[name + "Depthwise" if is_depthwise and share == 1 else name], x, weights, bias, common)

    # MNN has groups for a convolution if it is depthwise or its weights are constant, and for a deconvolution if both.
    if groups == 1 or (all if is_transposed else any)((is_depthwise, weights.is_constant)):
        y = one_op(x, weights, bias, 1)
    else:
        xs, kernels = (
            split(x, 1, [inputs // groups] * groups),
            split(weights, 0, [weights.fixed_dims()[0] // groups] * groups),
        )
        biases = split(bias, 0, [outputs // groups] * groups) if bias else [None] * groups
        y = concat([one_op(*group, groups) for group in zip(xs, kernels, biases, strict=True)], 1)
    for axis, (wanted, done) in enumerate(zip(uncropped, windows, strict=True) if is_transposed else (), 2):
        if (wanted.before, wanted.after) != (done.before, done.after):
            y = cut(y, axis, wanted.before - done.before, length(y, axis) - (wanted.after - done.after))
    return y


def _undilated(weights: Tensor, windows: list[Window]) -> tuple[Tensor, list[Window]]:
    """The same kernel with zeros in its gaps. OpenCL ignores the dilation of a deconvolution."""
    rows, columns = windows
    spread = np.zeros((*weights.fixed_dims()[:2], rows.extent, columns.extent), np.float32)
    spread[:, :, :: rows.dilation, :: columns.dilation] = weights.array
    return constant(spread), [window._replace(kernel=window.extent, dilation=1) for window in windows]
