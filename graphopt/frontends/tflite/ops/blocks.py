"""Ops that move blocks of pixels to and from the channels or the batch."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.ops.padding import amounts_of
from graphopt.frontends.tflite.value import channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    length,
    permute,
    reshape,
    shape_of,
    vector,
)
from graphopt.graph.ops.padding import cropped, zero_padded
from graphopt.graph.ops.shapes import move_blocks


@lowers("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def through_depth(node: Node) -> Tensor:
    to_depth = node.op == "SPACE_TO_DEPTH"
    options = node.options(t.SpaceToDepthOptions) if to_depth else node.options(t.DepthToSpaceOptions)
    if options.block_size < 1:
        raise Refusal("its block size is not positive")
    return move_blocks(node.in_order(0, channels_first(4)), options.block_size, to_depth=to_depth, blocks_first=True)


@lowers("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", limits="Constant block shape")
def through_batch(node: Node) -> Tensor:
    blocks = node[1].ints("block shape")
    if len(blocks) not in (1, 2) or min(blocks) < 1:
        raise Refusal(f"its block shape is {blocks}")
    x, axes = node.in_order(0, channels_first(len(blocks) + 2)), range(2, len(blocks) + 2)
    amounts, channels = amounts_of(node[2], axes), length(x, 1)
    # From (item, channel, row, row in block, column, column in block) to where the batch has them.
    order = [3, 0, 1, 2] if len(blocks) == 1 else [3, 5, 0, 1, 2, 4]
    if node.op == "SPACE_TO_BATCH_ND":
        x = zero_padded(x, amounts)
        sizes = [length(x, axis) / block for axis, block in zip(axes, blocks, strict=True)]
        pairs = [vector(size, block) for size, block in zip(sizes, blocks, strict=True)]
        return reshape(permute(reshape(x, vector(-1, channels, *pairs)), order), vector(-1, channels, *sizes))
    spread = permute(reshape(x, vector(*blocks, -1, shape_of(x, 1))), np.argsort(order).tolist())
    sizes = [length(x, axis) * block for axis, block in zip(axes, blocks, strict=True)]
    return cropped(reshape(spread, vector(-1, channels, *sizes)), amounts)
