"""DFT and STFT, as products with a table of sines. The runtime computes that table when it loads the model."""

import math

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.ops.padding import zero_padded
from graphopt.graph.ops.arrange import (
    arange,
    concat,
    cut,
    gather,
    length,
    move_axis,
    reshape,
    shape_of,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import equal, exact_product, matmul, maximum, to_float, unary
from graphopt.graph.tensor import Tensor

_LONGEST = 8192  # whose table takes 512 MiB
_LIMITS = f"Frames of up to {_LONGEST:,} samples"


def _waves(times: Tensor, frequencies: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of 2 pi t f / size, with a row for each t below `times`."""
    if (size.number or 0) > _LONGEST:
        raise Refusal(f"its length is above {_LONGEST:,}")
    turns = exact_product(unsqueeze(arange(0, times), [1]), arange(0, frequencies)) % size
    angles = to_float(turns) / to_float(size) * (2 * math.pi)
    # Those that are zero are exactly so, or a constant signal would leak into the phase of every frequency.
    cosine_is_zero, sine_is_zero = equal(turns * 4 % (size * 2), size), equal(turns * 2 % size, 0)
    return unary("COS", angles) * to_float(1 - cosine_is_zero), unary("SIN", angles) * to_float(1 - sine_is_zero)


def _transform(x: Tensor, size: Tensor, count: Tensor, inverse: bool = False) -> Tensor:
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


def _with_length(x: Tensor, size: Tensor) -> Tensor:
    x = cut(x, -2, 0, size)
    missing = maximum(size - length(x, -2), 0)
    return x if missing.number == 0 else zero_padded(x, {x.rank - 2: (constant(0), missing)})


@lowers("DFT", limits=f"{_LIMITS}; constant `axis`")
def fourier_transform(node: Node) -> Tensor:
    given = node.given("axis", 2) or constant(1 if node.opset < 20 else -2)
    axis, wanted = node[0].axis(given.ints("axis")[0]), node.optional(1)
    inverse, one_sided = bool(node.attribute("inverse", 0)), bool(node.attribute("onesided", 0))
    x = move_axis(node[0], axis, -2)
    size = reshape(wanted, []) if wanted else (length(x, -2) - 1) * 2 if inverse and one_sided else length(x, -2)
    if inverse and one_sided:  # each term but the first and the middle one stands for its mirror image too
        x = _with_length(x, size / 2 + 1)
        at = arange(0, length(x, -2))
        x = x * unsqueeze(to_float(2 - equal(at * 2 % size, 0)), [1])
        y = cut(_transform(x, size, size, inverse), -1, 0, 1)
    else:
        y = _transform(_with_length(x, size) if wanted else x, size, size / 2 + 1 if one_sided else size, inverse)
    return move_axis(y / to_float(size) if inverse else y, -2, axis)


@lowers("STFT", limits=_LIMITS)
def short_time_transform(node: Node) -> Tensor:
    x, hop, window, given = node[0], reshape(node[1], []), node.optional(2), node.optional(3)
    x = unsqueeze(x, [2]) if x.rank == 2 else x  # as PyTorch exports it
    size = reshape(given, []) if given else length(window, 0) if window else length(x, 1)
    starts = exact_product(arange(0, (length(x, 1) - size) / hop + 1), hop)
    frames = gather(x, unsqueeze(starts, [1]) + arange(0, size), 1)
    frames = frames * unsqueeze(window, [1]) if window else frames
    return _transform(frames, size, size / 2 + 1 if node.attribute("onesided", 1) else size)
