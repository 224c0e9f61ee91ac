"""Resizing with a filter that widens as the picture shrinks, so that every pixel counts."""

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, arange, gather, unsqueeze
from graphopt.graph.ops.compute import (
    absolute,
    clamp,
    floats_only,
    maximum,
    minimum,
    reduce,
    select,
    to_float,
    to_int,
    unary,
)
from graphopt.graph.ops.resize import ResizedAxis, ResizeMethod, tap_weights


def resize_antialiased(x: Tensor, axes: dict[int, ResizedAxis], method: ResizeMethod) -> Tensor:
    floats_only(x)
    for number, axis in axes.items():
        at, weights = _taps(axis, method)
        taps = gather(x, at, number)
        x = reduce("SUM", taps * along(weights, number, taps.rank), [number + 1], keep=False)
    return x


def _taps(axis: ResizedAxis, method: ResizeMethod) -> tuple[Tensor, Tensor]:
    """The pixels that each output reads, as a row, and their weights."""
    scale, sources = minimum(axis.scale, 1), unsqueeze(method.sources(axis, axis.new_size), [1])
    reach = to_int(unary("CEIL", (2 if method.mode == "cubic" else 1) / scale))
    floor, steps = unary("FLOOR", sources), arange(1 - reach, reach + 1)
    at, distances = to_int(floor) + steps, absolute(to_float(steps) - (sources - floor)) * scale
    if method.mode == "cubic":
        near = tap_weights(minimum(distances, 1), method.cubic)[0]
        weights = near + tap_weights(clamp(distances - 1, 0, 1), method.cubic)[-1]  # each is 0 where the other is not
    else:
        weights = maximum(1 - distances, 0)
    if method.excludes_outside:
        weights = select((at >= 0) * (at < axis.size), weights, 0)
    return clamp(at, 0, axis.size - 1), weights / reduce("SUM", weights, [1])
