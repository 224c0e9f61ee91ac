"""The scale and offset of each group of weights."""

from typing import NamedTuple

import numpy as np

from graphopt.mnn.encodings.integers import Packed
from graphopt.mnn.values import Array


class Grid(NamedTuple):
    """weight = index * scale + lowest, with an entry for each group. `stored` is what the file holds."""

    scale: Array
    lowest: Array
    stored: Array

    def indexes(self, weights: Array, top: int) -> Array:
        """The nearest index for each of `weights`, which has a last axis more than the scales. Still as floats."""
        steps = weights - self.lowest[..., None]
        steps *= reciprocal(self.scale)[..., None]
        return np.asarray(np.clip(np.rint(steps, out=steps), 0, top, out=steps))

    def weights(self, indexes: Array) -> Array:
        weights: Array = indexes * self.scale[..., None]
        weights += self.lowest[..., None]
        return weights


def reciprocal(scale: Array) -> Array:
    """A group of equal weights has a scale of 0, and every index in it is 0."""
    return np.asarray(np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-38))


def spanning(low: Array, high: Array, encoding: Packed) -> Grid:
    """The smallest scale, and the offset, that reach from `low` to `high`, exactly as the runtime will read it back."""
    if encoding.symmetric:
        scale = _stored(np.maximum(high / max(1, encoding.middle - 1), low / -encoding.depth), encoding, upward=True)
        return Grid(scale, scale * -encoding.depth, scale[..., None])
    scale = _stored(high / encoding.top - low / encoding.top, encoding, upward=True)
    offset = _stored(low / 2 + high / 2 + scale / 2 if encoding.centered else low, encoding)
    return Grid(scale, offset - scale * encoding.middle if encoding.centered else offset, np.stack([offset, scale], -1))


def _stored(values: Array, encoding: Packed, upward: bool = False) -> Array:
    if not encoding.half_scales:
        return values
    halves = values.astype(np.float16)
    if upward:  # a scale that is rounded down would cut the range short, and a tiny one by much
        halves = np.where(halves < values, np.nextafter(halves, np.float16(np.inf)), halves)
    return halves.astype(np.float32)


def extremes(groups: Array) -> tuple[Array, Array]:
    """The least and greatest along the last axis."""
    if groups.shape[-1] > 128:
        return groups.min(-1), groups.max(-1)
    # NumPy is slow along a short axis, so turn it into the outer one.
    turned = np.ascontiguousarray(np.moveaxis(groups, -1, 0))
    return turned.min(0), turned.max(0)
