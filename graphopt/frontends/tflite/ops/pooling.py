"""Pools."""

from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, activated, lowers
from graphopt.frontends.tflite.ops.convolution import window
from graphopt.frontends.tflite.value import channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.compute import floats_only, unary
from graphopt.graph.ops.pooling import global_pool, pool


@lowers("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pooled(node: Node) -> Tensor:
    x, options, is_max = node.in_order(0, channels_first(4)), node.options(t.Pool2DOptions), node.op == "MAX_POOL_2D"
    floats_only(x)
    windows = [
        window(options.padding, options.filter_height, options.stride_h).settled(x.dims[2]),
        window(options.padding, options.filter_width, options.stride_w).settled(x.dims[3]),
    ]
    if node.op == "L2_POOL_2D":
        x = unary("SQUARE", x)
    if all(
        (each.kernel, each.before, each.after) == (size, 0, 0) for each, size in zip(windows, x.dims[2:], strict=True)
    ):
        y = global_pool(x, is_max=is_max)
    else:
        y = pool(x, windows, is_max=is_max, rounds_up=False, counts_padding=False)
    return activated(unary("SQRT", y) if node.op == "L2_POOL_2D" else y, options.fused_activation_function)
