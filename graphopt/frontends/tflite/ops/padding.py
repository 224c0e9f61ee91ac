"""Pads."""

from collections.abc import Sequence

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.ops.indexing import axes_that_may_be_empty
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    arange,
    as_scalar,
    fill,
    gather,
    item,
    length,
    reshape,
    shape_of,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import (
    maximum,
    minimum,
    select,
)
from graphopt.graph.ops.padding import Amounts, padded, zero_padded


def amounts_of(table: Tensor, axes: Sequence[int]) -> Amounts:
    """`table` has a row for each of the axes. Those with nothing to add are left out."""
    if table.fixed_dims("amounts") != [len(axes), 2] or (table.is_constant and (table.array < 0).any()):
        raise Refusal("its amounts are negative, or do not fit its input")
    flat = reshape(table, [-1])
    pairs = {axis: (item(flat, 2 * row), item(flat, 2 * row + 1)) for row, axis in enumerate(axes)}
    return {axis: pair for axis, pair in pairs.items() if any(amount.number != 0 for amount in pair)}


@lowers("PAD", "PADV2", "MIRROR_PAD")
def pad(node: Node) -> Tensor:
    (x,) = node.as_held(0)
    amounts = amounts_of(node[1], [node.axis(axis) for axis in range(x.rank)])
    if node.op != "MIRROR_PAD":
        filler = node.optional(2)
        if filler is None or filler.number == 0 or not axes_that_may_be_empty(node, x, range(x.rank)):
            return padded(x, amounts, "constant", filler)
        # Around nothing, MNN's op writes zeros whatever it is given.
        return select(zero_padded(fill(shape_of(x), constant(1)), amounts), zero_padded(x, amounts), as_scalar(filler))
    mode = node.options(t.MirrorPadOptions).mode
    if mode == t.MirrorPadMode.REFLECT:
        return padded(x, amounts, "reflect", None)
    if mode != t.MirrorPadMode.SYMMETRIC:
        raise Refusal(f"its mode is {mode.name}")
    for axis, (before, after) in amounts.items():
        size = length(x, axis)
        at = arange(0 - before, size + after)
        x = gather(x, minimum(maximum(at, -1 - at), size * 2 - 1 - at), axis)
    return x
