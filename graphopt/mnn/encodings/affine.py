"""The scale and offset of each group of weights."""

from typing import NamedTuple

import numpy as np

from graphopt.mnn.values import Array


class AffineParams(NamedTuple):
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


def as_stored(values: Array, in_float16: bool, upward: bool = False) -> Array:
    if not in_float16:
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
