"""Grids: evenly spaced values that a group of weights is rounded to."""

from typing import NamedTuple

import numpy as np

from graphopt.mnn.values import Array


class Format(NamedTuple):
    """How packed weights are stored."""

    bits: int
    group: int  # consecutive weights that share a scale
    symmetric: bool = False
    half_scales: bool = False
    # Store the weight at the middle level, not the lowest. It is small, so float16 keeps it well, and the LLM
    # engine reads embeddings no other way. Runtimes before 3.0 know only the lowest.
    centred: bool = False

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1


class Grid(NamedTuple):
    """weight = index * scale + lowest, with an entry for each group. `alpha` is what the file holds."""

    scale: Array
    lowest: Array
    alpha: Array

    def indexes(self, weights: Array, top: int) -> Array:
        """The nearest index for each of `weights`, which has a last axis more than the grid. Still as floats."""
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


def spanning(low: Array, high: Array, form: Format) -> Grid:
    """The finest grid that reaches from `low` to `high`, exactly as the runtime will read it back."""
    if form.symmetric:
        scale = _stored(np.maximum(high / max(1, form.middle - 1), low / -form.middle), form, upward=True)
        return Grid(scale, scale * -form.middle, scale[..., None])
    scale = _stored(high / form.top - low / form.top, form, upward=True)
    offset = _stored(low / 2 + high / 2 + scale / 2 if form.centred else low, form)
    return Grid(scale, offset - scale * form.middle if form.centred else offset, np.stack([offset, scale], -1))


def _stored(values: Array, form: Format, upward: bool = False) -> Array:
    if not form.half_scales:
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


def best_grid(groups: Array, form: Format, importance: Array | None = None) -> Grid:
    """Search each group's range for the least squared error, weighted by `importance`.

    Clipping a few outliers buys a finer grid for the rest. Wide formats have little to gain, and try less.
    """
    low, high = extremes(groups)
    centre = 0 if form.symmetric else groups.mean(-1)
    reach = min(0.5, 3 / form.top)

    def error_of(new_low: Array, new_high: Array) -> Array:
        grid = spanning(new_low, new_high, form)
        error = grid.weights(grid.indexes(groups, form.top))
        error -= groups
        return np.asarray(np.einsum("...i,...i->...", error, error if importance is None else error * importance))

    best_low, best_high, least = low, high, error_of(low, high)
    for side in ("high", "low"):
        for shrink in np.linspace(0, reach, 6 if form.bits <= 5 else 3, dtype=np.float32)[1:]:
            new_low = low + (centre - low) * shrink if side == "low" or form.symmetric else best_low
            new_high = high + (centre - high) * shrink if side == "high" or form.symmetric else best_high
            error = error_of(new_low, new_high)
            better = error < least
            best_low, best_high = np.where(better, new_low, best_low), np.where(better, new_high, best_high)
            least = np.minimum(error, least)
        if form.symmetric:
            break
    return spanning(best_low, best_high, form)
