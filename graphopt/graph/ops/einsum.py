"""Einstein summation, as matrix products and reductions."""

import functools

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import expand, length, permute, reshape, shape_of, unsqueeze, vector
from graphopt.graph.ops.compute import exact_product, matmul, reduce
from graphopt.graph.ops.shapes import product_of


def einsum(equation: str, operands: list[Tensor]) -> Tensor:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(given.split(","), operands, strict=True)]
    everything = [label for term in terms for label in term]
    spread = sorted({label for label in everything if not label.isalpha()})
    if arrow:
        wanted = _labels(result, len(result.replace("...", "")) + len(spread))
    else:
        wanted = spread + sorted(label for label in everything if label.isalpha() and everything.count(label) == 1)
    if any(len(set(term)) < len(term) for term in terms):
        raise Refusal("a letter occurs twice in one operand, which takes a diagonal and is not supported")
    x, labels = operands[0], terms[0]
    for position, (other, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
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
