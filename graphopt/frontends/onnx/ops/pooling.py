"""Pools and LRN."""

from graphopt.frontends.onnx.folding import Ambiguous
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.frontends.onnx.ops.windows import windows_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import fill, length, reshape, shape_of, vector
from graphopt.graph.ops.builder import binary, constant
from graphopt.graph.ops.compute import absolute, reduce, unary
from graphopt.graph.ops.indexing import scatter_nd
from graphopt.graph.ops.pooling import global_pool, offsets_of_maxima, pool, pool_axis
from graphopt.graph.ops.windows import Window


@lowers("GlobalAveragePool", "GlobalMaxPool")
def pooled_globally(node: Node) -> Tensor:
    return global_pool(node[0], is_max=node.op == "GlobalMaxPool")


@lowers("GlobalLpPool")
def global_lp_pool(node: Node) -> Tensor:
    x, p = node[0], node.attribute("p", 2)
    return binary("POW", reduce("SUM", binary("POW", absolute(x), p), range(2, x.rank)), 1 / p)


def _windows(node: Node) -> tuple[list[Window], bool]:
    windows = windows_of(node, node.attribute("kernel_shape"))
    if node.attribute("ceil_mode") and node.attribute("auto_pad") == "VALID" and any(w.stride > 1 for w in windows):
        raise Ambiguous("runtimes disagree on ceil_mode with auto_pad=VALID")
    rounds_up = bool(node.attribute("ceil_mode", 0)) and not windows[0].same
    return [window.settled(size) for window, size in zip(windows, node[0].dims[2:], strict=True)], rounds_up


@lowers("MaxPool", "AveragePool")
def pooled(node: Node) -> Tensor | Lowered:
    by_columns = node.attribute("storage_order", 0)
    x, (windows, rounds_up) = node[0], _windows(node)
    is_max, counts_padding = node.op == "MaxPool", bool(node.attribute("count_include_pad", 0))
    if counts_padding and rounds_up and any(window.dilation > 1 for window in windows):
        raise Ambiguous("runtimes disagree on count_include_pad with ceil_mode and dilations")
    y = pool(x, windows, is_max=is_max, rounds_up=rounds_up, counts_padding=counts_padding)
    if not node.wants(1):
        return y
    return [y, offsets_of_maxima(x, windows, rounds_up, by_columns)]


@lowers("MaxUnpool", limits="An `output_shape` only if it is the shape that the attributes give")
def unpooled(node: Node) -> Tensor:
    x, windows = node[0], windows_of(node, node.attribute("kernel_shape"))
    lengths = [
        (length(x, axis) - 1) * window.stride + (window.kernel - window.before - window.after)
        for axis, window in enumerate(windows, 2)
    ]
    shape = vector(shape_of(x, 0, 2), *lengths)
    if (given := node.optional(2)) and (given.elements is None or given.elements != shape.elements):
        raise Ambiguous("runtimes disagree on what the indices mean if output_shape may differ from the usual shape")
    zeros = fill(reduce("PROD", shape, [0]), constant(0.0))
    return reshape(scatter_nd(zeros, reshape(node[1], [-1, 1]), 1, reshape(x, [-1]), None), shape)


@lowers("LpPool")
def lp_pool(node: Node) -> Tensor:
    p, (windows, rounds_up) = node.attribute("p", 2), _windows(node)
    x = binary("POW", absolute(node[0]), p)
    for axis, window in enumerate(windows, 2):
        x = pool_axis(x, axis, window, rounds_up, "SUM")
    return binary("POW", x, 1 / p)


@lowers("LRN")
def local_response_normalization(node: Node) -> Tensor:
    x, size = node[0], node.attribute("size")
    sums = pool_axis(unary("SQUARE", x), 1, Window(size).padded(size - 1, "SAME_UPPER"), False, "SUM")
    base = sums * float(node.attribute("alpha", 1e-4) / size) + float(node.attribute("bias", 1.0))
    return x / binary("POW", base, node.attribute("beta", 0.75))
