"""Matrix products. One by constant weights becomes a 1x1 convolution, which is what MNN can quantize."""

import functools

from graphopt.errors import Refusal
from graphopt.frontends.onnx.empties import lengthened, open_axes, shortened
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.ops.convolution import convolve
from graphopt.frontends.onnx.ops.shapes import product_of
from graphopt.graph.ops.arrange import (
    expand,
    length,
    literal,
    move_axis,
    permute,
    reshape,
    shape_of,
    squeeze,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import exact_product, floats_only, matmul, reduce
from graphopt.graph.sizes import fresh
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


def _dense(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weights` is a constant with a row for each output."""
    floats_only(x)
    outputs, inputs = weights.fixed_dims()
    common = t.Convolution2DCommon(inputCount=inputs, outputCount=outputs)
    y = convolve(OpType.Convolution, reshape(x, [-1, inputs, 1, 1]), weights, bias, common)
    leading = x.dims[:-1]
    open_axes = [axis for axis, dim in enumerate(leading) if not isinstance(dim, int)] or [0]
    if len(open_axes) > 1:
        return reshape(y, literal(vector(shape_of(x, 0, -1), outputs)))
    lengths = [dim if isinstance(dim, int) and axis not in open_axes else -1 for axis, dim in enumerate(leading)]
    return reshape(y, [*lengths, outputs]).assume(dims=(*leading, outputs))


def linear(x: Tensor, weights: Tensor) -> Tensor:
    """`weights` has a row for each output."""
    return _dense(x, weights) if weights.is_constant else matmul(x, weights, transpose_b=True)


@lowers("MatMul", limits="Floats")
def product(node: Node) -> Tensor:
    a, b = node[0], node[1]
    empty = open_axes(node, range(len(a.shape or ()) - 1)) if b.is_constant and b.rank == 2 else []
    if len(empty) < 2:  # the result's shape then needs no length that may be 0
        return matrix_product(a, b)
    return shortened(matrix_product(lengthened(a, empty, 0), b), empty, like=a)


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    floats_only(a, b)
    if b.is_constant and b.rank == 2 and a.shape is not None:
        return _dense(a, permute(b, [1, 0]))
    if a.shape is None and len(b.shape or ()) >= 2:
        return matmul(a, b)
    y = matmul(unsqueeze(a, [0]) if a.rank == 1 else a, unsqueeze(b, [1]) if b.rank == 1 else b)
    return squeeze(y, [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1])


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
            return _dense(a, weights, c)
        y = _dense(a, weights)
    return y * alpha + c if c else y * alpha


@lowers("Einsum", limits="No letter twice in one operand")
def einsum(node: Node) -> Tensor:
    given, arrow, result = node.attribute("equation").replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(given.split(","), node.operands, strict=True)]
    everything = [label for term in terms for label in term]
    spread = sorted({label for label in everything if not label.isalpha()})
    if arrow:
        wanted = _labels(result, len(result.replace("...", "")) + len(spread))
    else:
        wanted = spread + sorted(label for label in everything if label.isalpha() and everything.count(label) == 1)
    if any(len(set(term)) < len(term) for term in terms):
        raise Refusal("it takes a diagonal")
    x, labels = node[0], terms[0]
    for position, (other, term) in enumerate(zip(node.operands[1:], terms[1:], strict=True), 2):
        x, labels = _contract(
            x, labels, other, term, {*wanted, *(label for rest in terms[position:] for label in rest)}
        )
    x = reduce("SUM", x, [axis for axis, label in enumerate(labels) if label not in wanted], keep=False)
    return _aligned(x, [label for label in labels if label in wanted], wanted)


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are digits, the same from the right in every operand."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *(str(9 - count) for count in reversed(range(hidden))), *after]


def _aligned(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    x = permute(x, [labels.index(label) for label in order if label in labels])
    return unsqueeze(x, [axis for axis, label in enumerate(order) if label not in labels])


def _contract(a: Tensor, left: list[str], b: Tensor, right: list[str], kept: set[str]) -> tuple[Tensor, list[str]]:
    shared = [label for label in left if label in right]
    batch, summed = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = [label for label in left if label not in shared], [label for label in right if label not in shared]
    if not summed or not a.is_float:
        order = batch + rows + columns + summed
        a, b = _aligned(a, left, order), _aligned(b, right, order)
        return a * b if a.is_float else exact_product(a, b), order
    a, b = _aligned(a, left, batch + rows + summed), _aligned(b, right, batch + summed + columns)
    first = len(batch)
    for own, other in zip(range(first + len(rows), a.rank), range(first, b.rank), strict=False):
        a, b = _as_long_as(a, own, b, other), _as_long_as(b, other, a, own)

    def as_matrices(x: Tensor, middle: int) -> Tensor:
        sizes = functools.partial(product_of, x)
        return reshape(x, vector(*[0] * first, sizes(first, middle), sizes(middle, None)))

    y = matmul(as_matrices(a, first + len(rows)), as_matrices(b, first + len(summed)))
    shape = vector(*[0] * first, shape_of(a, first, first + len(rows)), shape_of(b, first + len(summed)))
    return reshape(y, shape), batch + rows + columns


def _as_long_as(x: Tensor, axis: int, other: Tensor, other_axis: int) -> Tensor:
    """Einsum broadcasts a length of 1 along the axes that it sums over too, and a matrix product does not."""
    size, wanted = x.dims[axis], other.dims[other_axis]
    if wanted in (1, size) or (isinstance(size, int) and size != 1):
        return x
    return expand(x, vector(length(other, other_axis), *[1] * (x.rank - axis - 1)))
