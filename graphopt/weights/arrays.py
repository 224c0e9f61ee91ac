"""Tensors as numbers. NumPy has no bfloat16, so in an array those values are float32."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphopt.errors import OptionError
from graphopt.mnn.values import Array, array_values, to_bfloat16, widened
from graphopt.storage.elements import ITEMSIZES
from graphopt.storage.payload import Chunk, Computed, Payload
from graphopt.weights.reports import Statistics
from graphopt.weights.tensors import LazyTensor, Shape


def array_of(tensor: LazyTensor) -> Array:
    return widened(tensor.data.array(np.uint8), tensor.dtype).reshape(tensor.shape)


def blocks_of(tensor: LazyTensor) -> Iterator[Array]:
    """The flat values, a bounded number at a time."""
    return (widened(np.frombuffer(chunk, np.uint8), tensor.dtype) for chunk in tensor.data.chunks())


def bytes_of(block: Array) -> Chunk:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def stored_as(values: Array, dtype: str, what: str) -> Array:
    """`values` as the elements of `dtype`. Floats may be rounded, but no value may overflow or lose its fraction."""
    if dtype != "bfloat16" and values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        stored = to_bfloat16(values) if dtype == "bfloat16" else values.astype(dtype)
        back = widened(stored, dtype)
        lost = np.isfinite(values) & ~np.isfinite(back) if "float" in dtype else back != values
    if lost.any():
        raise OptionError(f"{dtype} cannot hold {values[lost].flat[0]}, a value of {what}")
    return stored


def overflows(tensor: LazyTensor, dtype: str) -> bool:
    try:
        for block in blocks_of(tensor):
            extremes = [extreme(block, where=np.isfinite(block), initial=0) for extreme in (np.min, np.max)]
            stored_as(np.array(extremes), dtype, "")
    except OptionError:
        return True
    return False


def converted(tensor: LazyTensor, dtype: str, what: str) -> LazyTensor:
    def chunks() -> Iterator[Chunk]:
        return (bytes_of(stored_as(block, dtype, what)) for block in blocks_of(tensor))

    return replace(tensor, dtype=dtype, data=Computed(tensor.size * ITEMSIZES[dtype], chunks))


def computed(shape: Shape, dtype: str, make: Callable[[], Array]) -> Payload:
    """The bytes of an array that is made only when they are read."""
    return Computed(math.prod(shape) * ITEMSIZES[dtype], lambda: map(bytes_of, array_values(make()).chunks()))


def rearranged(tensor: LazyTensor, shape: Shape, move: Callable[[Array], Array]) -> LazyTensor:
    """`move` shifts and pads elements without looking at them, so it works alike on every type."""

    def make() -> Array:
        return move(tensor.data.array(f"u{ITEMSIZES[tensor.dtype]}").reshape(tensor.shape))

    return replace(tensor, shape=shape, data=computed(shape, tensor.dtype, make))


def transposed(tensor: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return rearranged(tensor, tuple(tensor.shape[axis] for axis in axes), lambda array: array.transpose(axes))


def in_layout(tensor: LazyTensor, layout: str) -> LazyTensor:
    if len(tensor.shape) != 4 or tensor.layout in (layout, "fixed"):
        return tensor
    if layout == "nhwc":
        return replace(transposed(tensor, (0, 2, 3, 1)), layout="nhwc")
    return replace(transposed(tensor, (0, 3, 1, 2)), layout="nchw")


def statistics_of(tensor: LazyTensor) -> Statistics:
    count, zeros, mean, spread, low, high = 0, 0, 0.0, 0.0, math.inf, -math.inf
    for block in blocks_of(tensor):
        finite = block[np.isfinite(block)].astype(np.float64)
        if finite.size:
            # Each block's spread is taken about its own mean, which stays exact where a sum of squares would not.
            with np.errstate(all="ignore"):
                step, share = float(finite.mean()) - mean, finite.size / (count + finite.size)
                spread += float(finite.var()) * finite.size + step * share * count * step
            mean += step * share
            count += finite.size
            zeros += finite.size - int(np.count_nonzero(finite))
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    figures = (low, high, mean, math.sqrt(spread / count)) if count else (math.nan,) * 4
    least, most, average, deviation = (figure if math.isfinite(figure) else None for figure in figures)
    return Statistics(least, most, average, deviation, zeros, tensor.size - count)
