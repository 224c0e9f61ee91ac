"""Reductions of tensors that may be empty, and the positions of extremes."""

import math
from collections.abc import Sequence

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, flipped, gather, length, positions, unsqueeze, vector
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.compute import (
    EXACT_IN_HALF,
    exact_product,
    maximum,
    reduce,
    running_sum,
    select,
    to_float,
    to_int,
    unequal,
)
from graphopt.graph.ops.empties import lengthened
from graphopt.graph.ops.indexing import elements_at
from graphopt.graph.ops.sort import top
from graphopt.inference.base import INT_MAX
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

# Ties are broken by keys of up to k squared.
MAX_K = math.isqrt(INT_MAX)


def reduce_maybe_empty(operation: str, x: Tensor, axes: Sequence[int], keep: bool, empty: list[int]) -> Tensor:
    """`empty` are the axes that may have no elements, which only MNN's sum and product allow."""
    if empty and operation == "MEAN":
        count = reduce("PROD", vector(*(length(x, axis) for axis in axes)), [0], keep=False)
        return reduce("SUM", x, axes, keep) / (to_float(maximum(count, 1)) if x.is_float else maximum(count, 1))
    if operation in ("MAXIMUM", "MINIMUM"):
        farthest = math.inf if x.is_float else INT_MAX
        x = lengthened(x, empty, -farthest if operation == "MAXIMUM" else farthest)
    return reduce(operation, x, axes, keep)


def _exceeds(a: Tensor, b: Tensor) -> Tensor:
    """a > b, where one was picked from the other.

    In float16 on ARM a comparison runs in float32, and would see one rounded and the other not. A difference sees both.
    """
    return a - b > 0 if a.is_float else a > b


def position_of_extreme(x: Tensor, axis: int, *, largest: bool, keep: bool, last: bool = False) -> Tensor:
    axis = x.axis(axis)
    if x.is_float and not last:  # all that MNN's own op can do
        found = emit(OpType.ArgMax if largest else OpType.ArgMin, [x], t.ArgMax(axis=axis, topK=1))
        return unsqueeze(found, [axis]) if keep else found
    extreme = reduce("MAXIMUM" if largest else "MINIMUM", x, [axis])
    is_extreme = 1 - (_exceeds(extreme, x) if largest else _exceeds(x, extreme))
    candidates = select(is_extreme, positions(x, axis), 0 if last else length(x, axis))
    return reduce("MAXIMUM" if last else "MINIMUM", candidates, [axis], keep)


def first_maximum(x: Tensor, count: int) -> Tensor:
    """Its position in each row of `count` floats. OpenCL's ArgMax may take a later one among equals."""
    if count > EXACT_IN_HALF:
        return count - 1 - position_of_extreme(flipped(x, -1), -1, largest=True, keep=False, last=True)
    is_below = to_float(_exceeds(reduce("MAXIMUM", x, [-1]), x))
    return to_int(reduce("MINIMUM", is_below * count + constant(range(count), is_float=True), [-1], keep=False))


def stable_top_indices(x: Tensor, values: Tensor, k: Tensor, largest: bool) -> Tensor:
    """The positions of `values`, with the lower one first among equals. It ranks twice more, by keys without ties."""
    if (k.number or 0) > MAX_K:
        raise Refusal(f"its k is above {MAX_K:,}")
    size, threshold = length(x, -1), gather(values, unsqueeze(k - 1, [0]), -1)
    above, below = _exceeds(x, threshold), _exceeds(threshold, x)
    merit = above - below if largest else below - above
    _, chosen = top(exact_product(size, merit) - positions(x, -1), k, largest=True)
    _, order = top(elements_at(x, chosen, x.rank - 1), k, largest)
    previous = gather(values, maximum(arange(0, k) - 1, 0), -1)
    keys, _ = top(exact_product(running_sum(unequal(values, previous), -1), k) + order, k, largest=False)
    return elements_at(chosen, keys % k, x.rank - 1)
