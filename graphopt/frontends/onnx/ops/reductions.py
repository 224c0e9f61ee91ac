"""Reductions, running sums and the search for extremes."""

import math
from collections.abc import Callable, Sequence

from onnx import TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.empties import lengthened, open_axes
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.frontends.onnx.ops.indexing import elements_at
from graphopt.graph.inference.base import INT_MAX
from graphopt.graph.ops.arrange import (
    arange,
    gather,
    length,
    move_axis,
    positions,
    reshape,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import (
    absolute,
    equal,
    exact_product,
    floats_only,
    maximum,
    reduce,
    running_sum,
    select,
    to_float,
    unary,
    unequal,
)
from graphopt.graph.ops.sort import top
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

_PLAIN = {
    "ReduceSum": "SUM",
    "ReduceMean": "MEAN",
    "ReduceMax": "MAXIMUM",
    "ReduceMin": "MINIMUM",
    "ReduceProd": "PROD",
}
# Ties are broken by keys of up to k squared.
_MAX_K = math.isqrt(INT_MAX)


def _reduced(operation: str, x: Tensor, axes: Sequence[int], keep: bool, empty: list[int]) -> Tensor:
    """`empty` are the axes that may have no elements, which only MNN's sum and product allow."""
    if empty and operation == "MEAN":
        count = reduce("PROD", vector(*(length(x, axis) for axis in axes)), [0], keep=False)
        return reduce("SUM", x, axes, keep) / (to_float(maximum(count, 1)) if x.is_float else maximum(count, 1))
    if operation in ("MAXIMUM", "MINIMUM"):
        farthest = math.inf if x.is_float else INT_MAX
        x = lengthened(x, empty, -farthest if operation == "MAXIMUM" else farthest)
    return reduce(operation, x, axes, keep)


def _reducer(node: Node) -> Callable[[str, Tensor, bool], Tensor]:
    """A function that reduces over the node's axes."""
    given, skips = node.optional(1), node.attribute("noop_with_empty_axes", 0)
    if given is None or given.is_constant:
        axes = node.ints("axes", 1) or ([] if skips else range(node[0].rank))
        return lambda operation, x, keep: _reduced(operation, x, axes, keep, open_axes(node, axes))
    given.fixed_dims("axes")

    def at_run_time(operation: str, x: Tensor, keep: bool) -> Tensor:
        main = t.ReductionParam(operation=t.ReductionType[operation], keepDims=keep)
        return emit(OpType.Reduction, [x, given], main)

    return at_run_time


@lowers(*_PLAIN, "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(node: Node) -> Tensor:
    x, over, keep = node[0], _reducer(node), bool(node.attribute("keepdims", 1))
    if node.op in ("ReduceMax", "ReduceMin") and node.value(0).onnx_type == TensorProto.BOOL:
        # Counting is quicker than seeking an extreme integer, and is right for an empty tensor.
        return over("SUM", x, keep) > 0 if node.op == "ReduceMax" else equal(over("SUM", 1 - x, keep), 0)
    if node.op in _PLAIN:
        return over(_PLAIN[node.op], x, keep)
    if node.op == "ReduceL1":
        return over("SUM", absolute(x), keep)
    if node.op == "ReduceLogSum":
        return unary("LOG", over("SUM", x, keep))
    if node.op == "ReduceLogSumExp":
        peak = over("MAXIMUM", x, True)
        shifted = select(equal(x, peak), 0, x - peak)  # an infinite peak would leave NaN
        return unary("LOG", over("SUM", unary("EXP", shifted), keep)) + (peak if keep else over("MAXIMUM", x, False))
    squares = over("SUM", unary("SQUARE", x), keep)
    return unary("SQRT", squares) if node.op == "ReduceL2" else squares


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


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> Tensor:
    keep, last = bool(node.attribute("keepdims", 1)), bool(node.attribute("select_last_index", 0))
    return position_of_extreme(node[0], node.attribute("axis", 0), largest=node.op == "ArgMax", keep=keep, last=last)


@lowers("CumSum", limits="Constant `axis`, unless the input is a vector")
def cumulative_sum(node: Node) -> Tensor:
    axis = 0 if node[0].rank == 1 else node[1].ints("axis")[0]
    return running_sum(node[0], axis, bool(node.attribute("exclusive", 0)), bool(node.attribute("reverse", 0)))


@lowers("TopK", limits=f"The indices only for `k` up to {_MAX_K:,}")
def top_k(node: Node) -> Lowered:
    node.ignore("sorted")
    axis, largest = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    x, k = move_axis(node[0], axis, -1), reshape(node.given("k", 1) or node[1], [])
    values, _ = top(x, k, largest)
    indices = move_axis(_stable_indices(x, values, k, largest), -1, axis) if node.wants(1) else None
    return [move_axis(values, -1, axis), indices]


def _stable_indices(x: Tensor, values: Tensor, k: Tensor, largest: bool) -> Tensor:
    """ONNX puts the lower index first among equal values. So rank twice more, by keys that have no ties."""
    if (k.number or 0) > _MAX_K:
        raise Refusal(f"its k is above {_MAX_K:,}")
    size, threshold = length(x, -1), gather(values, unsqueeze(k - 1, [0]), -1)
    above, below = _exceeds(x, threshold), _exceeds(threshold, x)
    merit = above - below if largest else below - above
    _, chosen = top(exact_product(size, merit) - positions(x, -1), k, largest=True)
    _, order = top(elements_at(x, chosen, x.rank - 1), k, largest)
    previous = gather(values, maximum(arange(0, k) - 1, 0), -1)
    keys, _ = top(exact_product(running_sum(unequal(values, previous), -1), k) + order, k, largest=False)
    return elements_at(chosen, keys % k, x.rank - 1)


@lowers("LpNormalization")
def lp_normalization(node: Node) -> Tensor:
    x, axes = node[0], [node.attribute("axis", -1)]
    floats_only(x)
    if node.choice("p", 2, 1) == 1:
        norm = reduce("SUM", absolute(x), axes)
    else:
        norm = unary("SQRT", reduce("SUM", unary("SQUARE", x), axes))
    return x / select(equal(norm, 0), 1, norm)
