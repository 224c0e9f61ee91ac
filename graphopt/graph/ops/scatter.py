"""Writing at offsets into a tensor of any size."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import concat, reshape, shape_of, vector
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import LIMB
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def scatter_runs(x: Tensor, offsets: Tensor, runs: Tensor, main: t.BinaryOp | None = None) -> Tensor:
    """`x`, with each row of `runs` written over the elements that start at its offset.

    MNN multiplies each coordinate by its stride in float32, which misses elements beyond 2^24. It does not hold a
    coordinate to its axis, though. So the offset goes in as two short parts, on two axes that both have a stride of 1.
    """
    column, offsets = reshape(x, [-1, 1]), reshape(offsets, [-1, 1, 1])
    low = offsets % LIMB
    updates = reshape(runs, vector(-1, 1, shape_of(runs, 1)))
    written = emit(OpType.ScatterNd, [concat([offsets - low, low], 2), updates, shape_of(column), column], main)
    return reshape(written, shape_of(x))
