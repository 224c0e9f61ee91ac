"""Matrix products."""

from graphopt.frontends.onnx.empties import axes_that_may_be_empty
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import move_axis, permute, squeeze, unsqueeze
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import floats_only, matmul
from graphopt.graph.ops.dense import dense, matrix_product
from graphopt.graph.ops.einsum import einsum
from graphopt.graph.ops.empties import lengthened, shortened
from graphopt.inference.sizes import fresh
from graphopt.mnn.tables import OpType


@lowers("MatMul", limits="Floats")
def product(node: Node) -> Tensor:
    a, b = node[0], node[1]
    empty = axes_that_may_be_empty(node, range(len(a.shape or ()) - 1)) if b.is_constant and b.rank == 2 else []
    if len(empty) < 2:  # the result's shape then needs no length that may be 0
        return matrix_product(a, b)
    return shortened(matrix_product(lengthened(a, empty, 0), b), empty, like=a)


@lowers("Gemm", limits="Floats")
def general_product(node: Node) -> Tensor:
    a, b, c = node[0], node[1], node.optional(2)
    floats_only(a, b)
    transpose_a, transpose_b = (bool(node.attribute(name, 0)) for name in ("transA", "transB"))
    alpha, beta = float(node.attribute("alpha", 1)), float(node.attribute("beta", 1))
    c = c * beta if c and beta else None
    if a.shape is None and node.opset < 29:  # it was a matrix until then
        a = emit(OpType.Identity, [a]).assume(dims=(fresh(), fresh()))
    if not b.is_constant and a.rank == 1:
        y = squeeze(matmul(unsqueeze(a, [0]), b, False, transpose_b), [0])
    elif not b.is_constant:
        y = matmul(a, b, transpose_a, transpose_b)
    else:
        a = move_axis(a, -1, -2) if transpose_a and a.rank > 1 else a
        weights = b if transpose_b else permute(b, [1, 0])
        if c and alpha == 1 and c.is_constant and c.dims[-1:] == (c.size,) == weights.dims[:1]:
            return dense(a, weights, c)
        y = dense(a, weights)
    return y * alpha + c if c else y * alpha


@lowers("Einsum", limits="No letter twice in one operand")
def contraction(node: Node) -> Tensor:
    return einsum(node.attribute("equation"), node.operands)
