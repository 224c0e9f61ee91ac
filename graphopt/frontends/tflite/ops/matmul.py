"""BATCH_MATMUL."""

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    move_axis,
    permute,
    squeeze,
)
from graphopt.graph.ops.compute import (
    floats_only,
    matmul,
)
from graphopt.graph.ops.dense import dense


@lowers("BATCH_MATMUL", limits="Floats and quantized tensors")
def batched_product(node: Node) -> Tensor:
    a, b, options = node[0], node.value(1), node.options(t.BatchMatMulOptions)
    floats_only(a, b.held)
    if min(a.rank, rank := b.held.rank) < 2:
        raise Refusal("an operand has fewer than two dimensions")
    if b.held.is_constant and rank <= a.rank and all(size == 1 for size in b.tensor.dims[:-2]):
        matrix = squeeze(b.tensor, range(rank - 2))
        return dense(move_axis(a, -1, -2) if options.adj_x else a, matrix if options.adj_y else permute(matrix, [1, 0]))
    return matmul(a, b.tensor, options.adj_x, options.adj_y)
