"""Flattening, and moving blocks of pixels to and from the channels."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import length, permute, reshape, shape_of, vector
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import reduce
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def product_of(x: Tensor, start: int, stop: int | None) -> Tensor:
    """The number of elements in a run of axes."""
    return reduce("PROD", shape_of(x, start, stop), [0], keep=False)


def flatten(x: Tensor, axis: int) -> Tensor:
    if axis and x.size is None:  # a Reshape's 0 and -1 would lose the other length of an empty tensor
        return emit(OpType.Flatten, [x], t.Flatten(axis=axis))
    if axis <= 1:
        return reshape(x, [0 if axis else 1, -1])
    return reshape(x, vector(-1, product_of(x, axis, None)))


def move_blocks(x: Tensor, block: int, *, to_depth: bool, blocks_first: bool) -> Tensor:
    if x.rank != 4:
        raise Refusal("its input does not have four dimensions")
    channels, height, width = (length(x, axis) for axis in (1, 2, 3))
    # Axes go from (batch, channel, row, row in block, column, column in block) to where the channels have them.
    order = [0, 3, 5, 1, 2, 4] if blocks_first else [0, 1, 3, 5, 2, 4]
    if to_depth:
        rows, columns = height / block, width / block
        blocks = permute(reshape(x, vector(0, channels, rows, block, columns, block)), order)
        return reshape(blocks, vector(0, channels * block**2, rows, columns))
    depth = channels / block**2
    groups = vector(block, block, depth) if blocks_first else vector(depth, block, block)
    blocks = permute(reshape(x, vector(0, groups, height, width)), np.argsort(order).tolist())
    return reshape(blocks, vector(0, depth, height * block, width * block))
