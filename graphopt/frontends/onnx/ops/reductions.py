"""Reductions, running sums and the search for extremes."""

from collections.abc import Callable

from onnx import TensorProto

from graphopt.frontends.onnx.empties import axes_that_may_be_empty
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import move_axis, reshape
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import absolute, equal, floats_only, reduce, running_sum, select, unary
from graphopt.graph.ops.reductions import MAX_K, position_of_extreme, reduce_maybe_empty, stable_top_indices
from graphopt.graph.ops.sort import top
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

_PLAIN = {
    "ReduceSum": "SUM",
    "ReduceMean": "MEAN",
    "ReduceMax": "MAXIMUM",
    "ReduceMin": "MINIMUM",
    "ReduceProd": "PROD",
}


def _reducer(node: Node) -> Callable[[str, Tensor, bool], Tensor]:
    """A function that reduces over the node's axes."""
    given, skips = node.optional(1), node.attribute("noop_with_empty_axes", 0)
    if given is None or given.is_constant:
        axes = node.ints("axes", 1) or ([] if skips else range(node[0].rank))
        return lambda operation, x, keep: reduce_maybe_empty(
            operation, x, axes, keep, axes_that_may_be_empty(node, axes)
        )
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


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node) -> Tensor:
    keep, last = bool(node.attribute("keepdims", 1)), bool(node.attribute("select_last_index", 0))
    return position_of_extreme(node[0], node.attribute("axis", 0), largest=node.op == "ArgMax", keep=keep, last=last)


@lowers("CumSum", limits="Constant `axis`, unless the input is a vector")
def cumulative_sum(node: Node) -> Tensor:
    axis = 0 if node[0].rank == 1 else node[1].ints("axis")[0]
    return running_sum(node[0], axis, bool(node.attribute("exclusive", 0)), bool(node.attribute("reverse", 0)))


@lowers("TopK", limits=f"The indices only for `k` up to {MAX_K:,}")
def top_k(node: Node) -> Lowered:
    node.ignore("sorted")
    axis, largest = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    x, k = move_axis(node[0], axis, -1), reshape(node.given("k", 1) or node[1], [])
    values, _ = top(x, k, largest)
    indices = move_axis(stable_top_indices(x, values, k, largest), -1, axis) if node.wants(1) else None
    return [move_axis(values, -1, axis), indices]


@lowers("LpNormalization")
def lp_normalization(node: Node) -> Tensor:
    x, axes = node[0], [node.attribute("axis", -1)]
    floats_only(x)
    if node.choice("p", 2, 1) == 1:
        norm = reduce("SUM", absolute(x), axes)
    else:
        norm = unary("SQRT", reduce("SUM", unary("SQUARE", x), axes))
    return x / select(equal(norm, 0), 1, norm)
