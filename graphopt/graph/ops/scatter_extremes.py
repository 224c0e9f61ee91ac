"""Scatters that keep the largest or the smallest value. MNN's own can only assign, add and multiply."""

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import concat, cut, gather, length, reshape, shape_of, unsqueeze, vector
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, minimum, select, unequal
from graphopt.graph.ops.indexing import scatter_nd
from graphopt.graph.ops.shapes import product_of
from graphopt.graph.ops.sort import MAX_SORTED, descending_order, top


def scatter_extremes(x: Tensor, offsets: Tensor, updates: Tensor, largest: bool) -> Tensor:
    """Each update has the offset of an element of `x`.

    A GPU writes in no particular order. So the updates are sorted, and only the best for each offset is written there.
    The others go to a spare element, as does one more update that keeps the sort from being empty.
    """
    if (updates.size or 0) >= MAX_SORTED:
        raise Refusal(f"it has {MAX_SORTED:,} updates or more")
    spare, zero = product_of(x, 0, None), constant([0], x.is_float)
    flat, values = (concat([reshape(each, [-1]), zero], 0) for each in (x, updates))
    offsets = vector(reshape(offsets, [-1]), spare).assume(dims=values.shape)
    count = length(values, 0)

    best_first = top(values, count, largest)[1].assume(dims=values.shape)
    order = gather(best_first, descending_order(gather(offsets, best_first, 0), values.size or MAX_SORTED), 0)
    offsets, values = gather(offsets, order, 0), gather(values, order, 0)
    previous = cut(vector(-1, offsets), 0, 0, count).assume(dims=offsets.shape)
    targets = select(unequal(offsets, previous), offsets, spare)

    kept = (maximum if largest else minimum)(gather(flat, offsets, 0), values)
    written = scatter_nd(flat, unsqueeze(targets, [1]), 1, kept, None)
    return reshape(cut(written, 0, 0, spare), shape_of(x))
