"""Slices with any bounds and any step, of which MNN's own op gets only some right."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, cut, gather, length
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import clamp, maximum, minimum, select
from graphopt.inference.sizes import is_positive


def is_natural(x: Tensor) -> bool:
    """Whether no element can be negative."""
    if x.is_constant:
        return bool((x.array >= 0).all())
    return x.elements is not None and all(size == 0 or is_positive(size) for size in x.elements)


def slice_axis(x: Tensor, axis: int, start: Tensor, stop: Tensor, stride: Tensor) -> Tensor:
    """As in NumPy."""
    size = length(x, axis)

    def from_start(bound: Tensor) -> Tensor:
        if is_natural(bound):
            return bound
        return bound + size if bound.is_constant else select(bound < 0, bound + size, bound)

    if stride.number is not None and stride.number > 0:
        start, stop = (bound if is_natural(bound) else maximum(from_start(bound), 0) for bound in (start, stop))
        if stride.number > 1:
            stride = clamp(minimum(stop, size) - minimum(start, size), 1, stride)
        return cut(x, axis, start, stop, stride)
    backwards = stride < 0
    start = clamp(from_start(start), 0, size - backwards)
    stop = clamp(from_start(stop), 0 - backwards, size - backwards)
    return gather(x, arange(start, stop, stride), axis)


def split_at_run_time(x: Tensor, axis: int, lengths: list[Tensor]) -> list[Tensor]:
    start, parts = constant(0), []
    for part_length in lengths:
        stop = start + part_length
        parts.append(cut(x, axis, start, stop))
        start = stop
    return parts
