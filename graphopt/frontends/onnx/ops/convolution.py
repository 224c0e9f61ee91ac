"""Conv and ConvTranspose."""

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.ops.windows import windows_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.convolution import ConvLayer, convolution_layer
from graphopt.graph.ops.windows import Window


@lowers("Conv", "ConvTranspose", limits="Up to 3-D, with weights of a fixed shape")
def convolution(node: Node) -> Tensor:
    x, weights, bias, groups = node[0], node[1], node.optional(2), node.attribute("group", 1)
    dims, is_transposed = weights.fixed_dims("weights"), node.op.startswith("ConvTranspose")
    if len(dims) not in (3, 4, 5):
        raise Refusal(f"it is {len(dims) - 2}-D, and only 1-D to 3-D are supported")
    inputs, outputs = (dims[0], dims[1] * groups) if is_transposed else (dims[1] * groups, dims[0])
    windows = windows_of(node, dims[2:])
    is_consistent = groups > 0 and dims[0] % groups == 0 and node.attribute("kernel_shape", dims[2:]) == dims[2:]
    channels = x.dims[1] if isinstance(x.dims[1], int) else inputs
    if not is_consistent or channels != inputs or (bias and bias.size not in (None, outputs)):
        raise Refusal("its weights do not fit its input, bias or attributes")
    extra = [0] * len(windows)
    if is_transposed:
        windows, extra = _transposed_padding(node, windows)
    return convolution_layer(ConvLayer(is_transposed, inputs, outputs, groups), x, weights, bias, windows, extra)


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
