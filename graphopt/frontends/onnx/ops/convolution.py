"""Conv, ConvTranspose and DeformConv."""

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.ops.windows import windows_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.convolution import ConvLayer, convolution_layer
from graphopt.graph.ops.deformable import deformed_taps, mix_taps
from graphopt.graph.ops.windows import Window


@lowers("Conv", "ConvTranspose", limits="Up to 3-D, with weights of a fixed shape")
def convolution(node: Node) -> Tensor:
    bias = node.optional(2)
    layer, windows = _layer_of(node, bias)
    extra = [0] * len(windows)
    if layer.is_transposed:
        windows, extra = _transposed_padding(node, windows)
    return convolution_layer(layer, node[0], node[1], bias, windows, extra)


@lowers("DeformConv", limits="2-D, with weights of a fixed shape")
def deformable_convolution(node: Node) -> Tensor:
    bias, offset_groups = node.optional(3), node.attribute("offset_group", 1)
    layer, windows = _layer_of(node, bias)
    if len(windows) != 2:
        raise Refusal(f"it is {len(windows)}-D, and only 2-D is supported")
    if offset_groups < 1 or layer.inputs % offset_groups:
        raise Refusal("its offset_group does not divide its channels")
    taps = deformed_taps(node[0], layer.inputs, node[2], node.optional(4), windows, offset_groups)
    return mix_taps(layer, taps, node[1], bias)


def _layer_of(node: Node, bias: Tensor | None) -> tuple[ConvLayer, list[Window]]:
    x, dims, groups = node[0], node[1].fixed_dims("weights"), node.attribute("group", 1)
    is_transposed = node.op.startswith("ConvTranspose")
    if len(dims) not in (3, 4, 5):
        raise Refusal(f"it is {len(dims) - 2}-D, and only 1-D to 3-D are supported")
    inputs, outputs = (dims[0], dims[1] * groups) if is_transposed else (dims[1] * groups, dims[0])
    windows = windows_of(node, dims[2:])
    is_consistent = groups > 0 and dims[0] % groups == 0 and node.attribute("kernel_shape", dims[2:]) == dims[2:]
    channels = x.dims[1] if isinstance(x.dims[1], int) else inputs
    if not is_consistent or channels != inputs or (bias and bias.size not in (None, outputs)):
        raise Refusal("its weights do not fit its input, bias or attributes")
    return ConvLayer(is_transposed, inputs, outputs, groups), windows


def _transposed_padding(node: Node, windows: list[Window]) -> tuple[list[Window], list[int]]:
    """What is cut from both ends of each axis of the output, and what is added at its end."""
    extra, wanted = node.attribute("output_padding") or [0] * len(windows), node.attribute("output_shape")
    settled = []
    for axis, (window, size) in enumerate(zip(windows, node[0].dims[2:], strict=True)):
        total = window.extent + extra[axis] - window.stride
        if wanted:
            if not isinstance(size, int):
                raise Refusal("it has an output_shape, but the size of its input is dynamic")
            total += size * window.stride - wanted[axis - len(windows)]
            extra[axis] -= min(total, 0)
            window = window.padded(max(total, 0), window.same or "")
        elif window.same:
            if total < 0:
                raise Refusal("it has auto_pad with a kernel smaller than its stride")
            window = window.padded(total, window.same)
        settled.append(window)
    return settled, extra
