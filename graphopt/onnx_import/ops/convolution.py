"""Conv and ConvTranspose. A 1-D one runs as a 2-D one of height 1."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.graph.build.arrange import along, concat, split, squeeze, unsqueeze
from graphopt.graph.build.builder import constant
from graphopt.graph.build.compute import packed
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.padding import gpus_miss, set_pads
from graphopt.mnn.tables import OpType
from graphopt.onnx_import.node import Node, lowers
from graphopt.onnx_import.ops.padding import zero_padded
from graphopt.onnx_import.ops.windows import Window, padded_first, pads_of, same_padding, windows_of
from graphopt.storage.payload import Zeros


def convolve(op_type: OpType, x: Tensor, weights: Tensor, bias: Tensor | None, common: t.Convolution2DCommon) -> Tensor:
    """The one MNN op. Constant weights go into its table, where they can be quantised."""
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


@lowers("Conv", "ConvTranspose", limits="1-D and 2-D, with weights of a fixed shape")
def convolution(node: Node) -> Tensor:
    x, weights, bias, groups = node[0], node[1], node.optional(2), node.attribute("group", 1)
    dims, is_transposed = weights.fixed_dims("weights"), node.op == "ConvTranspose"
    if len(dims) not in (3, 4):
        raise Refusal(f"it is {len(dims) - 2}-D")
    inputs, outputs = (dims[0], dims[1] * groups) if is_transposed else (dims[1] * groups, dims[0])
    windows = windows_of(node, dims[2:])
    is_consistent = groups > 0 and dims[0] % groups == 0 and node.attribute("kernel_shape", dims[2:]) == dims[2:]
    channels = x.dims[1] if isinstance(x.dims[1], int) else inputs
    if not is_consistent or channels != inputs or (bias and bias.size not in (None, outputs)):
        raise Refusal("its weights do not fit its input, bias or attributes")
    extra = [0] * len(windows)
    if is_transposed:
        windows, extra = _transposed_padding(node, windows)
    else:
        windows = [window.settled(size) for window, size in zip(windows, x.dims[2:], strict=True)]
        if any(window.same for window in windows):
            amounts = {axis: same_padding(x, axis, w) for axis, w in enumerate(windows, 2) if w.same}
            x = zero_padded(x, amounts)
    if is_flat := len(windows) == 1:
        x, weights, windows, extra = unsqueeze(x, [2]), unsqueeze(weights, [2]), [Window(), *windows], [0, *extra]

    if is_transposed and weights.is_constant and any(window.extent > window.kernel for window in windows):
        weights, windows = _undilated(weights, windows)
    if not is_transposed and not 1 < groups == inputs == outputs:
        geometry = _geometry(windows[0], windows[1], inputs, outputs, groups)
        if gpus_miss(geometry, pads_of(windows[0], windows[1])):
            x, windows = padded_first(x, windows)

    def one_op(x: Tensor, weights: Tensor, bias: Tensor | None, share: int) -> Tensor:
        common = _geometry(windows[0], windows[1], inputs // share, outputs // share, groups // share)
        if any(extra):
            common.outPads = extra
        name = "Deconvolution" if is_transposed else "Convolution"
        is_depthwise = 1 < common.group == inputs == outputs
        return convolve(OpType[name + "Depthwise" if is_depthwise else name], x, weights, bias, common)

    # MNN has groups only for constant weights, and for a deconvolution only if it is depthwise.
    if groups == 1 or (weights.is_constant and (not is_transposed or groups == inputs == outputs)):
        y = one_op(x, weights, bias, 1)
    else:
        xs, kernels = split(x, 1, [inputs // groups] * groups), split(weights, 0, [dims[0] // groups] * groups)
        biases = split(bias, 0, [outputs // groups] * groups) if bias else [None] * groups
        y = concat([one_op(*group, groups) for group in zip(xs, kernels, biases, strict=True)], 1)
    return squeeze(y, [2]) if is_flat else y


def _undilated(weights: Tensor, windows: list[Window]) -> tuple[Tensor, list[Window]]:
    """The same kernel with zeros in its gaps. OpenCL ignores the dilation of a deconvolution."""
    rows, columns = windows
    spread = np.zeros((*weights.fixed_dims()[:2], rows.extent, columns.extent), np.float32)
    spread[:, :, :: rows.dilation, :: columns.dilation] = weights.array
    return constant(spread), [window._replace(kernel=window.extent, dilation=1) for window in windows]


def _transposed_padding(node: Node, windows: list[Window]) -> tuple[list[Window], list[int]]:
    """What is cut from both ends of each axis of the output, and what is added at its end."""
    extra, wanted = node.attribute("output_padding") or [0] * len(windows), node.attribute("output_shape")
    settled = []
    for axis, (window, size) in enumerate(zip(windows, node[0].dims[2:], strict=True)):
        total = window.extent + extra[axis] - window.stride
        if wanted:
            if not isinstance(size, int):
                raise Refusal("it has an output_shape, but the size of its input is open")
            total += size * window.stride - wanted[axis - len(windows)]
            extra[axis] -= min(total, 0)
            window = window.padded(max(total, 0), window.same or "")
        elif window.same:
            if total < 0:
                raise Refusal("it has auto_pad with a kernel smaller than its stride")
            window = window.padded(total, window.same)
        settled.append(window)
    return settled, extra
