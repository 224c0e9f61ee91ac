"""Convolutions: plain, depthwise and transposed."""

import struct

from graphopt.errors import Refusal, option
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, activated, lowers
from graphopt.frontends.tflite.value import channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, reshape
from graphopt.graph.ops.compute import floats_only
from graphopt.graph.ops.convolution import ConvLayer, convolution_layer
from graphopt.graph.ops.windows import Window

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_SAME = 1


def window(padding: t.Padding, kernel: int, stride: int, dilation: int = 1) -> Window:
    if min(kernel, stride, dilation) < 1 or max(kernel * dilation, stride) >= 1 << 24 or not padding.is_known:
        raise Refusal("its kernel, stride, dilation or padding is not valid")
    return Window(kernel, stride, dilation, same="SAME_UPPER" if padding == t.Padding.SAME else None)


def bias_of(node: Node, position: int, outputs: int) -> Tensor | None:
    if (bias := node.optional(position)) is None:
        return None
    if bias.size != outputs or not bias.is_float:
        raise Refusal("its bias does not fit its weights")
    return reshape(bias, [outputs]) if bias.rank != 1 else bias


def _kernel(node: Node, order: tuple[int, ...]) -> tuple[Tensor, list[int]]:
    if node.value(1).held.rank != len(order):
        raise Refusal(f"its weights do not have {len(order)} dimensions")
    weights = node.value(1).in_order(order)
    floats_only(weights)
    return weights, weights.fixed_dims("weights")


def _convolved(node: Node, x: Tensor, weights: Tensor, groups: int, windows: list[Window]) -> Tensor:
    floats_only(x)
    outputs, per_group, *_ = weights.fixed_dims()
    if groups < 1 or outputs % groups or (isinstance(x.dims[1], int) and x.dims[1] != per_group * groups):
        raise Refusal("its weights do not fit its input")
    layer = ConvLayer(False, per_group * groups, outputs, groups)
    return convolution_layer(layer, x, weights, bias_of(node, 2, outputs), windows, [0] * len(windows))


def _plane(options: t.Conv2DOptions | t.DepthwiseConv2DOptions | t.Conv3DOptions, kernel: list[int]) -> list[Window]:
    return [
        window(options.padding, kernel[-2], options.stride_h, options.dilation_h_factor),
        window(options.padding, kernel[-1], options.stride_w, options.dilation_w_factor),
    ]


@lowers("CONV_2D")
def convolution(node: Node) -> Tensor:
    x, options = node.in_order(0, channels_first(4)), node.options(t.Conv2DOptions)
    weights, dims = _kernel(node, (0, 3, 1, 2))
    channels = x.dims[1] if isinstance(x.dims[1], int) else (node.info(0).shape or dims[1:2])[-1]
    y = _convolved(node, x, weights, max(channels // dims[1], 1), _plane(options, dims))
    return activated(y, options.fused_activation_function)


@lowers("DEPTHWISE_CONV_2D")
def depthwise_convolution(node: Node) -> Tensor:
    x, options = node.in_order(0, channels_first(4)), node.options(t.DepthwiseConv2DOptions)
    weights, dims = _kernel(node, (3, 0, 1, 2))
    # LiteRT goes by the shapes, since some files have a wrong depth_multiplier.
    groups = x.dims[1] if isinstance(x.dims[1], int) else dims[0] // max(options.depth_multiplier, 1)
    return activated(_convolved(node, x, weights, groups, _plane(options, dims)), options.fused_activation_function)


@lowers("CONV_3D")
def convolution_3d(node: Node) -> Tensor:
    x, options = node.in_order(0, channels_first(5)), node.options(t.Conv3DOptions)
    weights, dims = _kernel(node, (4, 3, 0, 1, 2))
    depth = window(options.padding, dims[2], options.stride_d, options.dilation_d_factor)
    y = _convolved(node, x, weights, 1, [depth, *_plane(options, dims)])
    return activated(y, options.fused_activation_function)


def _spread(node: Node, x: Tensor, bias_position: int, windows: list[Window], extra: list[int]) -> Tensor:
    weights, (inputs, outputs, *_) = _kernel(node, (3, 0, 1, 2))
    floats_only(x)
    if isinstance(x.dims[1], int) and x.dims[1] != inputs:
        raise Refusal("its weights do not fit its input")
    bias = bias_of(node, bias_position, outputs)
    layer = ConvLayer(True, inputs, outputs, 1)
    # MNN cannot store a deconvolution with a scale for each output, so those are applied after it.
    if parts := node.conversion.quantized.with_one_scale(node.info(1), weights, 1):
        y = convolution_layer(layer, x, parts[0], None, windows, extra) * along(parts[1], 1, 4)
        return y if bias is None else y + along(bias, 1, 4)
    return convolution_layer(layer, x, weights, bias, windows, extra)


@lowers("TRANSPOSE_CONV", limits="With a fixed height and width")
def transposed_convolution(node: Node) -> Tensor:
    x, options = node.in_order(2, channels_first(4)), node.options(t.TransposeConvOptions)
    kernel, wanted = node.value(1).held.fixed_dims("weights")[1:3], node[0].elements
    if wanted is None or len(wanted) != 4:
        raise Refusal(f"the size of its output is not known; pass {option('input_shapes')}")
    windows, extra = [], []
    for size, result, taps, stride in zip(
        x.dims[2:], wanted[1:3], kernel, (options.stride_h, options.stride_w), strict=True
    ):
        if not isinstance(size, int) or not isinstance(result, int):
            raise Refusal(f"the size of its output is not known; pass {option('input_shapes')}")
        # It is padded as the convolution is that takes its output to its input.
        forward = window(options.padding, taps, stride).settled(result)
        if size != (result + forward.before + forward.after - taps) // stride + 1:
            raise Refusal("the shape of its output does not fit its input")
        after = (size - 1) * stride + taps - forward.before - result
        windows.append(forward._replace(after=max(after, 0)))
        extra.append(max(-after, 0))
    return activated(_spread(node, x, 3, windows, extra), options.fused_activation_function)


@lowers("Convolution2DTransposeBias", limits="MediaPipe's. With SAME padding, a kernel no smaller than the stride")
def mediapipe_transposed_convolution(node: Node) -> Tensor:
    if len(node.custom_options) < _MEDIAPIPE_OPTIONS.size:
        raise Refusal("it lacks its options")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(node.custom_options)
    x, kernel = node.in_order(0, channels_first(4)), node.value(1).held.fixed_dims("weights")[1:3]
    windows = [window(t.Padding.VALID, *each) for each in zip(kernel, (stride_h, stride_w), strict=True)]
    if padding == _MEDIAPIPE_SAME:
        if any(each.kernel < each.stride for each in windows):
            raise Refusal("it has SAME padding with a kernel smaller than its stride")
        windows = [each.padded(each.kernel - each.stride, "SAME_UPPER") for each in windows]
    return _spread(node, x, 2, windows, [0, 0])
