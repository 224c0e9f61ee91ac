"""Reductions, running sums and the search for extremes."""

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, Result, lowers
from graphopt.frontends.tflite.ops.elementwise import refuse_other_widths
from graphopt.frontends.tflite.ops.indexing import axes_that_may_be_empty
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    as_scalar,
)
from graphopt.graph.ops.compute import (
    equal,
    reduce,
    running_sum,
)
from graphopt.graph.ops.pooling import global_pool
from graphopt.graph.ops.reductions import MAX_K, position_of_extreme, reduce_maybe_empty, stable_top_indices
from graphopt.graph.ops.sort import top
from graphopt.inference.base import INT_MAX

_PLAIN = {"SUM": "SUM", "MEAN": "MEAN", "REDUCE_MAX": "MAXIMUM", "REDUCE_MIN": "MINIMUM", "REDUCE_PROD": "PROD"}


@lowers(*_PLAIN, "REDUCE_ANY", "REDUCE_ALL", limits="Constant axes")
def reduction(node: Node) -> Result:
    (x,) = node.as_held(0)
    axes = sorted({x.axis(node.axis(axis)) for axis in node[1].ints("axes")}) if x.rank else []
    if node.op in ("SUM", "MEAN", "REDUCE_PROD"):
        refuse_other_widths(node, x, multiplies=node.op == "REDUCE_PROD")
    keeps = node.options(t.ReducerOptions).keep_dims
    empty = axes_that_may_be_empty(node, x, axes)
    if node.op == "MEAN" and x.is_float and node.order and (x.rank, axes, empty) == (4, [2, 3], []):
        y = global_pool(x, is_max=False)  # which stays in the layout of the convolutions around it
    elif node.op == "REDUCE_ANY":
        y = reduce("SUM", x, axes) > 0
    elif node.op == "REDUCE_ALL":
        y = equal(reduce("SUM", 1 - x, axes), 0)
    elif node.order is None:
        return reduce_maybe_empty(_PLAIN[node.op], x, axes, keeps, empty)
    else:
        y = reduce_maybe_empty(_PLAIN[node.op], x, axes, True, empty)
    return y if keeps else node.without_axes(y, axes)


@lowers("ARG_MAX", "ARG_MIN", limits="Constant axis")
def arg_extreme(node: Node) -> Value:
    (x,), (axis,) = node.as_held(0), node[1].ints("axis")
    found = position_of_extreme(x, node.axis(axis), largest=node.op == "ARG_MAX", keep=True)
    return node.without_axes(found, [node.axis(axis)])


@lowers("CUMSUM", limits="Constant axis")
def cumulative_sum(node: Node) -> Tensor:
    (x,), (axis,), options = node.as_held(0), node[1].ints("axis"), node.options(t.CumsumOptions)
    return running_sum(x, node.axis(axis), options.exclusive, options.reverse)


@lowers("TOPK_V2", limits=f"`k` up to {MAX_K:,}")
def top_k(node: Node) -> list[Tensor]:
    x, k = node[0], as_scalar(node[1])
    if k.number is not None and not 0 < k.number <= (x.dims[-1] if isinstance(x.dims[-1], int) else INT_MAX):
        raise Refusal(f"its k is {k.number}")
    values, _ = top(x, k, largest=True)
    return [values, stable_top_indices(x, values, k, largest=True)]
