"""Pools. What MNN's own op gets right goes to it, and the rest is gathered and reduced one axis at a time."""

import math

from graphopt.compat.shapes import MOST_POOLED, pool_loses_terms
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import between
from graphopt.graph.ops.arrange import (
    along,
    arange,
    convert,
    gather,
    length,
    reshape,
    shape_of,
    squeeze,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant, emit, stretched
from graphopt.graph.ops.compute import (
    clamp,
    exact_product,
    floats_only,
    minimum,
    packed,
    reduce,
    select,
    to_float,
    unary,
)
from graphopt.graph.ops.extremes import may_be_very_low
from graphopt.graph.ops.reductions import first_maximum
from graphopt.graph.ops.shapes import product_of
from graphopt.graph.ops.windows import Window, padded_first, pads_of, same_padding
from graphopt.inference.sizes import Size
from graphopt.mnn import tables as t
from graphopt.mnn.padding import set_pads, stated_pads
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from graphopt.wire.flatbuf.table import changed

_FEW_CHANNELS = 16  # with fewer, starting each vector addition takes longer than adding one element at a time
_LOW = -(2.0**14)  # which float16 holds too
_BEYOND = 2.0**120  # times `_LOW` it is minus infinity, of which MNN 3.0.0 cannot take the reciprocal


def global_pool(x: Tensor, *, is_max: bool) -> Tensor:
    if x.dims[2:] == (1, 1):  # which OpenCL crashes on
        return x
    if x.rank != 4 or (is_max and may_be_very_low(x)):
        return reduce("MAXIMUM" if is_max else "MEAN", x, range(2, x.rank))
    if is_max:
        return packed(OpType.Pooling, [x], t.Pool(isGlobal=True, type=t.PoolType.MAXPOOL))
    floats_only(x)
    return convert(global_mean(x, is_pooled=not pool_loses_terms(x.dims)), Layout.NCHW)


def global_mean(image: Tensor, *, is_pooled: bool) -> Tensor:
    """Over the height and width, in whatever layout suits the op. A reduction sums in float32, unlike a pool."""
    if is_pooled:
        main = t.Pool(isGlobal=True, type=t.PoolType.AVEPOOL)
        return emit(OpType.Pooling, [_in_layout(image, Layout.NC4HW4)], main)
    if is_quicker_with_channels_last(image):
        return reduce("MEAN", _in_layout(image, Layout.NHWC), [1, 2])
    return reduce("MEAN", _in_layout(image, Layout.NCHW), [2, 3])


def is_quicker_with_channels_last(image: Tensor) -> bool:
    """The CPU then adds whole pixels as vectors, but only if 4 divides their length."""
    return isinstance(channels := image.fact.channels, int) and channels % 4 == 0 and channels >= _FEW_CHANNELS


def _in_layout(x: Tensor, layout: Layout) -> Tensor:
    return x if x.layout == layout else convert(x, layout)


def for_each_axis(main: t.Pool) -> list[t.Pool]:
    """A pool over the columns, and then one over the rows, which give the same together."""
    across, down = changed(main, kernelY=1, strideY=1), changed(main, kernelX=1, strideX=1)
    top, left, bottom, right = stated_pads(main)
    for part, pads in ((across, [0, left, 0, right]), (down, [top, 0, bottom, 0])):
        part.padY, part.padX, part.pads = pads[0], pads[1], None if main.pads is None else pads
    return [across, down]


def pool(x: Tensor, windows: list[Window], *, is_max: bool, rounds_up: bool, counts_padding: bool) -> Tensor:
    floats_only(x)
    suits_mnn = (_suits_mnn(w, size, rounds_up, counts_padding) for w, size in zip(windows, x.dims[2:], strict=True))
    if len(windows) <= 2 and all(suits_mnn) and (is_max or all(w.kernel <= MOST_POOLED for w in windows)):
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
    is_too_large = not is_max and rows.kernel * columns.kernel > MOST_POOLED
    for part in for_each_axis(main) if is_too_large else [main]:
        x = packed(OpType.Pooling, [x], part)
    return x


def _places(x: Tensor, axis: int, window: Window, rounds_up: bool) -> tuple[Tensor, Tensor]:
    """The positions that each window reads, as a row, and the padding after the data."""
    size, stride = length(x, axis), window.stride
    before, after = same_padding(x, axis, window) if window.same else (constant(window.before), constant(window.after))
    count = (size + before + after + (stride - 1 if rounds_up else 0) - window.extent) / stride + 1
    if rounds_up:
        count = minimum(count, (size + before - 1) / stride + 1)
    return window._replace(before=0).taps(count) - before, after


def offsets_of_maxima(x: Tensor, windows: list[Window], rounds_up: bool, by_columns: bool) -> Tensor:
    """Where in `x` each window has its first maximum. `by_columns` counts the pixels of a plane in that order."""
    count, sizes = len(windows), [length(x, axis) for axis in range(2, x.rank)]
    coordinates, inside = [], constant(1)  # with an axis for each axis of the result, and then for each of the kernel
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True)):
        at, _ = _places(x, axis + 2, window, rounds_up)
        at = unsqueeze(at, [each for each in range(2 * count) if each not in (axis, count + axis)])
        if window.before or window.after or window.same or rounds_up:
            inside = inside * (at >= 0) * (at < size)
            if window.dilation > 1:  # a tap before the data stands for the first inside it, which wins if all are -inf
                at = select(at < 0, at % window.dilation, at)
            at = clamp(at, 0, size - 1)
        coordinates.append(at)

    def pixels(order: slice) -> Tensor:
        found = coordinates[order][0]
        for coordinate, size in zip(coordinates[order][1:], sizes[order][1:], strict=True):
            found = exact_product(found, size) + coordinate
        return found

    read, terms = pixels(slice(None)), math.prod(window.kernel for window in windows)
    named = reshape(pixels(slice(None, None, -1)) if by_columns else read, [-1])
    if terms > 1:
        taps = gather(reshape(x, [0, 0, -1]), reshape(read, [-1, terms]), 2)
        if inside.number != 1:
            taps = select(reshape(stretched(inside, read), [-1, terms]), taps, -math.inf)
        named = gather(named, first_maximum(taps, terms) + arange(0, length(named, 0), terms), 0)
    planes = reshape(arange(0, product_of(x, 0, 2)), vector(shape_of(x, 0, 2), 1))
    offsets = exact_product(planes, product_of(x, 2, None)) + named
    return reshape(offsets, vector(shape_of(x, 0, 2), shape_of(read, 0, count)))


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
