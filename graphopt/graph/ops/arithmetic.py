"""Arithmetic that MNN's own op gets right only for some operands."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange
from graphopt.graph.ops.builder import binary
from graphopt.graph.ops.compute import exact_product, select, to_float, to_int, unary


def power(base: Tensor, exponent: Tensor) -> Tensor:
    # Products are cheaper, and Vulkan's POW is undefined for a negative base.
    if exponent.number in (2, 3, 4) and (exponent.rank == 0 or exponent.rank <= len(base.shape or ())):
        square = unary("SQUARE", base)
        if exponent.number == 3:
            return square * base if base.is_float else exact_product(square, base)
        return square if exponent.number == 2 else unary("SQUARE", square)
    if base.is_float and not base.is_constant and exponent.number is not None and float(exponent.number).is_integer():
        is_negative = base < 0  # ABS would lose NaN
        size = binary("POW", select(is_negative, unary("NEG", base), base), to_float(exponent))
        return select(is_negative, unary("NEG", size), size) if exponent.number % 2 else size
    if base.is_float == exponent.is_float:
        return binary("POW", base, exponent)
    result = binary("POW", to_float(base), to_float(exponent))
    return result if base.is_float else to_int(result)


def remainder(a: Tensor, b: Tensor, *, truncates: bool) -> Tensor:
    """With the sign of `a` if the division truncates, and otherwise with that of `b`."""
    if not a.is_float:
        return a - exact_product(a / b, b) if truncates else a % b
    rest = a % b  # with the sign of `a` on a CPU, and of `b` on a GPU
    is_astray = unary("SIGN", rest) * unary("SIGN", a if truncates else b) < 0
    return select(is_astray, rest - b if truncates else rest + b, rest)


def progression(start: Tensor, stop: Tensor, stride: Tensor) -> Tensor:
    """A range of integers or of floats."""
    if not start.is_float:
        return arange(start, stop, stride)
    # MNN's op adds the step again and again, and drifts.
    return to_float(arange(0, to_int(unary("CEIL", (stop - start) / stride)))) * stride + start
