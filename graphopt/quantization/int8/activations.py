"""Choose the scale and zero point of a tensor from what it held on the samples."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.values import Array

Function = Callable[[Array], Array]

_BINS = 2048
_MOST_VALUES = 1 << 18  # of one tensor on one sample, that are counted
# A sample that reaches this much further than three quarters of them do is taken for an outlier, and clipped.
_FURTHEST = 4
_SHRINKS = np.geomspace(1, 1 / 64, 85)


class Extremes:
    """The least and the greatest value of each channel, on each sample."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis
        self._seen: dict[int, Array] = {}

    def add(self, x: Array, sample: int) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != self._axis)
        self._seen[sample] = np.stack([-x.min(others, initial=0), x.max(others, initial=0)]).reshape(2, -1)

    def reach(self, outliers: Collection[int]) -> Array:
        """How far each channel can be expected to go below zero, and above it: [2, channels]."""
        seen = np.array([own for sample, own in self._seen.items() if sample not in outliers] or [np.zeros((2, 1))])
        peaks = seen.max((1, 2))
        usual = np.quantile(peaks[peaks > 0], 0.75, method="lower") if peaks.any() else 0
        sound = seen[peaks <= _FURTHEST * usual]
        furthest = sound.max(0).astype(np.float64)
        # Where the samples differ, those to come will go further than any: allow as much again.
        return np.asarray(2 * furthest - np.median(sound, 0))


class Histogram:
    """Of the values that are not zero, which every scale keeps exactly. Those beyond its ends count as at them."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self.counts = np.zeros(_BINS)
        self._width = (high - low) / _BINS or 1.0
        self._random = np.random.default_rng(0)

    @property
    def centers(self) -> Array:
        """Stretched, so that the values which were seen reach as far as they are expected to."""
        centers = self.low + (np.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS
        seen = centers[self.counts > 0]
        below, above = self.low / seen.min(initial=-1e-30), self.high / seen.max(initial=1e-30)
        return np.asarray(centers * np.where(centers < 0, below, above))

    def add(self, x: Array, sample: int) -> None:
        values, weight = x.ravel(), max(1, x.size / _MOST_VALUES)
        if weight > 1:  # the tails are rare and decide the clipping, so all of them are counted
            is_far = (values > self.high / 4) | (values < self.low / 4)
            self._count(values[is_far], 1)
            picked = self._random.integers(0, x.size, _MOST_VALUES)
            values = values[picked[~is_far[picked]]]
        self._count(values, weight)

    def _count(self, values: Array, weight: float) -> None:
        bins = ((values[values != 0] - self.low) / self._width).clip(0, _BINS - 1)
        self.counts += np.bincount(bins.astype(np.intp), minlength=_BINS) * weight


def best_params(
    histograms: Sequence[Histogram], lowest_value: int = -128, reader: Function | None = None
) -> Int8Params:
    """The one with the least squared error over them all. If only `reader` sees the values, its error counts."""
    values, counts = (np.concatenate([getattr(each, name) for each in histograms]) for name in ("centers", "counts"))
    low, high = min(each.low for each in histograms), max(each.high for each in histograms)
    values, counts, steps = values[counts > 0], counts[counts > 0], 127 - lowest_value
    if not (values.size and high - low > 1e-30):
        return Int8Params(1 / 128, 0, lowest_value)
    read = reader or (lambda x: x)
    exact, nudge = read(values), (high - low) / _BINS
    rounding = (counts * np.square((read(values + nudge) - exact) / nudge)).sum() / 12

    def errors(lows: Array | float, highs: Array | float) -> Array:
        clipped = read(values.clip(np.reshape(lows, (-1, 1)), np.reshape(highs, (-1, 1))))
        clipping = np.square(clipped - exact) @ counts
        return np.asarray(clipping + rounding * np.square((highs - lows) / steps))

    lows, highs = low * _SHRINKS, high * _SHRINKS
    for _ in range(2):
        low = lows[errors(lows, high).argmin()]
        high = highs[errors(low, highs).argmin()]
    scale = float(np.float32((high - low) / steps))
    return Int8Params(scale, lowest_value - round(low / scale), lowest_value)
