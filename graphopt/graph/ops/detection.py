"""What non-maximum suppression needs to give the same boxes on every back end."""

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, concat, cut, fill, gather, length, nonzero, reshape, shape_of
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import EXACT_IN_FLOAT
from graphopt.graph.ops.scatter import scatter_runs
from graphopt.graph.ops.sort import MAX_SORTED, descending_order


def score_ranks(scores: Tensor, threshold: Tensor | None, inclusive: bool = False) -> Tensor:
    """Numbers in the order of the scores, of which none are equal: the lower index wins. 0 is below the threshold.

    They are integers, since float16 has too few values. MNN's op reads their bits as floats, which keeps their order.
    """
    if (scores.size or 0) >= MAX_SORTED:
        raise Refusal("it has 2^23 scores or more")
    flat = reshape(scores, [-1])
    exceeds = Tensor.__ge__ if inclusive else Tensor.__gt__
    passes = exceeds(flat, reshape(threshold, [])) if threshold else fill(shape_of(flat), constant(1))
    # One more candidate, which is dropped again, so that there is always something to sort.
    flat, passes = concat([flat, constant([0.0])], 0), concat([passes, constant([1])], 0)
    candidates = reshape(nonzero(passes), [-1])
    order = descending_order(gather(flat, candidates, 0), scores.size + 1 if scores.size else MAX_SORTED)
    merits = reshape(EXACT_IN_FLOAT - arange(0, length(candidates, 0)), [-1, 1])
    spread = scatter_runs(fill(shape_of(flat), constant(0)), gather(candidates, order, 0), merits)
    return reshape(reshape(cut(spread, 0, 0, length(flat, 0) - 1), [1, 1, -1]), shape_of(scores))
