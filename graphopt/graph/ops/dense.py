"""Matrix products. One by constant weights becomes a 1x1 convolution, which is what MNN can quantize."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import literal, permute, reshape, shape_of, squeeze, unsqueeze, vector
from graphopt.graph.ops.compute import floats_only, matmul
from graphopt.graph.ops.convolution import convolve
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def dense(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weights` is a constant with a row for each output."""
    floats_only(x)
    outputs, inputs = weights.fixed_dims()
    common = t.Convolution2DCommon(inputCount=inputs, outputCount=outputs)
    y = convolve(OpType.Convolution, reshape(x, [-1, inputs, 1, 1]), weights, bias, common)
    leading = x.dims[:-1]
    dynamic = [axis for axis, dim in enumerate(leading) if not isinstance(dim, int)] or [0]
    if len(dynamic) > 1:
        return reshape(y, literal(vector(shape_of(x, 0, -1), outputs)))
    lengths = [dim if isinstance(dim, int) and axis not in dynamic else -1 for axis, dim in enumerate(leading)]
    return reshape(y, [*lengths, outputs]).assume(dims=(*leading, outputs))


def linear(x: Tensor, weights: Tensor) -> Tensor:
    """`weights` has a row for each output."""
    return dense(x, weights) if weights.is_constant else matmul(x, weights, transpose_b=True)


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    floats_only(a, b)
    if b.is_constant and b.rank == 2 and a.shape is not None:
        return dense(a, permute(b, [1, 0]))
    if a.shape is None and len(b.shape or ()) >= 2:
        return matmul(a, b)
    y = matmul(unsqueeze(a, [0]) if a.rank == 1 else a, unsqueeze(b, [1]) if b.rank == 1 else b)
    return squeeze(y, [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1])
