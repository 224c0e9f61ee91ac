"""A stable sort. MNN's TopKV2 leaves equal values in no particular order."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, concat, convert, cut, gather, length, reshape
from graphopt.graph.ops.builder import emit_several
from graphopt.graph.ops.compute import exact_product, minimum, running_sum, unequal
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType

_BASE = 256
MAX_SORTED = 2**31 // _BASE


def descending_order(x: Tensor, most: int = MAX_SORTED) -> Tensor:
    """The positions in a vector of 1 to `most` elements, from its largest. Of equal ones, the first comes first."""
    count = length(x, 0)
    # With more elements the order would be wrong. The places then do not fit them, so the run fails.
    places, unstable = arange(0, minimum(count, most)), _order(x, largest=True)
    values = gather(x, unstable, 0)
    previous = concat([cut(values, 0, 0, 1), cut(values, 0, 0, count - 1)], 0)
    ranks = gather(running_sum(unequal(values, previous), 0), _order(unstable), 0)  # equal values share one
    # Sort by one digit of the rank at a time, the lowest first. The place so far is part of the key, so none are equal.
    order, unit = places, 1
    while unit < most:
        digits = gather(ranks, order, 0) / unit % _BASE
        order, unit = gather(order, _order(exact_product(digits, count) + places), 0), unit * _BASE
    return order


def _order(x: Tensor, largest: bool = False) -> Tensor:
    return top(x, length(x, 0), largest)[1].assume(dims=x.shape)


def top(x: Tensor, k: Tensor, largest: bool) -> list[Tensor]:
    """The extremes along the last axis, and their positions. Equal values come in no particular order."""
    main = t.TopKV2(largest=largest, sorted=True)
    if x.shape is None or any(size != 1 for size in x.shape[:-1]) or not x.is_data:
        return emit_several(OpType.TopKV2, [x, k], main, 2)
    # GPUs sort wrongly, but hand an NC4HW4 tensor back to the CPU. One row is laid out the same, in either layout.
    values, positions = emit_several(OpType.TopKV2, [convert(reshape(x, [1, -1]), Layout.NC4HW4), k], main, 2)
    dims = (*x.shape[:-1], values.dims[-1])
    return [reshape(y, [*[1] * (x.rank - 1), -1]).assume(dims=dims) for y in (convert(values, Layout.NCHW), positions)]
