"""Fourier transforms, as products with a matrix of sines. The runtime computes that when it loads the model."""

import math

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, concat, cut, length, reshape, shape_of, unsqueeze, vector
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import equal, exact_product, matmul, maximum, to_float, unary
from graphopt.graph.ops.padding import zero_padded

LONGEST_FRAME = 8192  # whose table takes 512 MiB


def _waves(times: Tensor, frequencies: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of 2 pi t f / size, with a row for each t below `times`."""
    if (size.number or 0) > LONGEST_FRAME:
        raise Refusal(f"its length is above {LONGEST_FRAME:,}")
    turns = exact_product(unsqueeze(arange(0, times), [1]), arange(0, frequencies)) % size
    angles = to_float(turns) / to_float(size) * (2 * math.pi)
    # Those that are zero are exactly so, or a constant signal would leak into the phase of every frequency.
    cosine_is_zero, sine_is_zero = equal(turns * 4 % (size * 2), size), equal(turns * 2 % size, 0)
    return unary("COS", angles) * to_float(1 - cosine_is_zero), unary("SIN", angles) * to_float(1 - sine_is_zero)


def fourier_terms(x: Tensor, size: Tensor, count: Tensor, inverse: bool = False) -> Tensor:
    """`x` ends with an axis of samples, and one of their real and perhaps imaginary parts. Gives `count` terms."""
    parts, (cosines, sines) = x.dims[-1], _waves(length(x, -2), count, size)
    if parts not in (1, 2):
        raise Refusal("it is not known whether its input is real or complex")
    sines = sines if inverse else 0 - sines
    from_each_part = [(cosines, sines), (0 - sines, cosines)][: 1 if parts == 1 else 2]
    rows = [concat([unsqueeze(wave, [1, 3]) for wave in pair], 3) for pair in from_each_part]
    table = reshape(concat(rows, 1), vector(-1, count * 2))
    product = matmul(reshape(x, vector(-1, length(table, 0))), table)
    return reshape(product, vector(shape_of(x, 0, -2), count, 2))


def with_length(x: Tensor, size: Tensor) -> Tensor:
    x = cut(x, -2, 0, size)
    missing = maximum(size - length(x, -2), 0)
    return x if missing.number == 0 else zero_padded(x, {x.rank - 2: (constant(0), missing)})
