"""Pools. What MNN's own op gets right goes to it, and the rest is gathered and reduced one axis at a time."""

import math

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import between
from graphopt.graph.ops.arrange import along, gather, length, positions, squeeze, unsqueeze
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import clamp, floats_only, minimum, packed, reduce, select, to_float, unary
from graphopt.graph.ops.extremes import may_be_very_low
from graphopt.graph.ops.indexing import by_offsets, elements_at
from graphopt.graph.ops.reductions import position_of_extreme
from graphopt.graph.ops.windows import Window, padded_first, pads_of, same_padding
from graphopt.inference.sizes import Size
from graphopt.mnn import tables as t
from graphopt.mnn.padding import set_pads
from graphopt.mnn.tables import OpType

_LOW = -(2.0**14)  # which float16 holds too
_BEYOND = 2.0**120  # times `_LOW` it is minus infinity, of which MNN 3.0.0 cannot take the reciprocal


def global_pool(x: Tensor, *, is_max: bool) -> Tensor:
    if x.dims[2:] == (1, 1):  # which OpenCL crashes on
        return x
    if x.rank != 4 or (is_max and may_be_very_low(x)):
        return reduce("MAXIMUM" if is_max else "MEAN", x, range(2, x.rank))
    main = t.Pool(isGlobal=True, type=t.PoolType.MAXPOOL if is_max else t.PoolType.AVEPOOL)
    return packed(OpType.Pooling, [x], main)


def pool(x: Tensor, windows: list[Window], *, is_max: bool, rounds_up: bool, counts_padding: bool) -> Tensor:
    floats_only(x)
    suits_mnn = (_suits_mnn(w, size, rounds_up, counts_padding) for w, size in zip(windows, x.dims[2:], strict=True))
    if len(windows) <= 2 and all(suits_mnn):
        if counts_padding:  # Metal and Vulkan never count it
            x, windows = padded_first(x, windows)
        y = _by_mnn(x, windows, rounds_up, is_max)
        if is_max and may_be_very_low(x):
            # MNN's pool gives nothing below -2^24. Inverted, such numbers are in its range and keep their order.
            inverted = unary("RECIPROCAL", between(x / _LOW, constant(1.0), constant(_BEYOND)))
            y = select(y < _LOW, unary("RECIPROCAL", _by_mnn(inverted, windows, rounds_up, is_max)) * _LOW, y)
        return y
    for axis, window in enumerate(windows, 2):
        x = pool_axis(x, axis, window, rounds_up, "MAXIMUM" if is_max else "MEAN", counts_padding)
    return x


def _suits_mnn(window: Window, size: Size, rounds_up: bool, counts_padding: bool) -> bool:
    return (
        window.dilation == 1
        and window.same is None
        and max(window.before, window.after) < window.kernel
        # It keeps a last window that starts beyond the data, which frameworks drop.
        and not (rounds_up and window.after + window.stride > window.kernel)
        # Metal and Vulkan cut a kernel down to the size of the input without its padding.
        and not (window.before and not counts_padding and isinstance(size, int) and size < window.kernel)
    )


def _by_mnn(x: Tensor, windows: list[Window], rounds_up: bool, is_max: bool) -> Tensor:
    if len(windows) == 1:
        return squeeze(_by_mnn(unsqueeze(x, [2]), [Window(), *windows], rounds_up, is_max), [2])
    rows, columns = windows
    main = t.Pool(
        type=t.PoolType.MAXPOOL if is_max else t.PoolType.AVEPOOL,
        kernelY=rows.kernel,
        kernelX=columns.kernel,
        strideY=rows.stride,
        strideX=columns.stride,
        ceilModel=rounds_up,
        countType=t.AvgPoolCountType.EXCLUDE_PADDING,
    )
    set_pads(main, pads_of(rows, columns))
    return packed(OpType.Pooling, [x], main)


def _places(x: Tensor, axis: int, window: Window, rounds_up: bool) -> tuple[Tensor, Tensor]:
    """The positions that each window reads, as a row, and the padding after the data."""
    size, stride = length(x, axis), window.stride
    before, after = same_padding(x, axis, window) if window.same else (constant(window.before), constant(window.after))
    count = (size + before + after + (stride - 1 if rounds_up else 0) - window.extent) / stride + 1
    if rounds_up:
        count = minimum(count, (size + before - 1) / stride + 1)
    return window._replace(before=0).taps(count) - before, after


def offsets_of_maxima(x: Tensor, offsets: Tensor, windows: list[Window], rounds_up: bool) -> Tensor:
    """`offsets` has the shape of `x`. Gives its element where each window has its first maximum, in row-major order."""
    for axis, window in reversed(list(enumerate(windows, 2))):
        size, (at, _) = length(x, axis), _places(x, axis, window, rounds_up)
        inside, at = (at >= 0) * (at < size), clamp(at, 0, size - 1)
        taps = select(along(inside, axis, x.rank + 1), gather(x, at, axis), -math.inf)
        best = position_of_extreme(taps, axis + 1, largest=True, keep=False)
        places = by_offsets(at, [positions(best, axis), best])
        x, offsets = elements_at(x, places, axis), elements_at(offsets, places, axis)
    return offsets


def pool_axis(
    x: Tensor, axis: int, window: Window, rounds_up: bool, operation: str, counts_padding: bool = False
) -> Tensor:
    size, (at, after) = length(x, axis), _places(x, axis, window, rounds_up)
    inside = (at >= 0) * (at < size)
    taps = gather(x, clamp(at, 0, size - 1), axis)
    taps = select(along(inside, axis, taps.rank), taps, -math.inf if operation == "MAXIMUM" else 0)
    if operation != "MEAN":
        return reduce(operation, taps, [axis + 1], keep=False)
    counted = reduce("SUM", to_float(at < size + after if counts_padding else inside), [1], keep=False)
    return reduce("SUM", taps, [axis + 1], keep=False) / along(counted, axis, x.rank)
