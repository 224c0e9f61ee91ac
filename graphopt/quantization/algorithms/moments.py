"""The mean and covariance of what a convolution's weights get multiplied by."""

import math
from concurrent.futures import Future
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np

from graphopt.mnn.padding import explicit_pads
from graphopt.mnn.tables import PadMode
from graphopt.mnn.values import Array
from graphopt.mnn.weights import DEPTHWISE, Weights
from graphopt.quantization.algorithms.threads import compute_each, start_each, tiles

# More windows than this from one image tell little that is new.
_MAX_WINDOWS = 4096
# Products over few rows are bound by memory, so rows are saved up.
_ROWS_PER_PRODUCT = 1024
# All samples together need give no more rows than this, and this many more for each value of a row.
_ENOUGH_ROWS, _ROWS_PER_VALUE = 4096, 16
_ENOUGH_DEPTHWISE_ROWS = 1536
# A covariance of this length takes 100 MB, and its factor as much.
_LONGEST_SEGMENT = 5120
_TILE = 768


class ReceptiveField(NamedTuple):
    """How a convolution sees its input. Each pair is (height, width)."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    pads: tuple[int, ...] | None  # top, left, bottom, right; None for SAME
    depthwise: bool

    @classmethod
    def of(cls, weights: Weights) -> Self | None:
        """None if the runtime's padding is not one that we can follow."""
        common, pads = weights.common, explicit_pads(weights.common)
        if pads is None and common.padMode != PadMode.SAME:
            return None
        geometry = (common.kernelY, common.kernelX), (common.strideY, common.strideX), (common.dilateY, common.dilateX)
        return cls(*geometry, tuple(pads) if pads else None, weights.op.type in DEPTHWISE)

    def rows(self, x: Array, random: np.random.Generator, most: int = _MAX_WINDOWS) -> Array:
        """From an NCHW input: [groups, windows, values], with the values in the order of a row of weights.

        Of more than `most` windows, that many are picked at random.
        """
        x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
        reach = [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]
        pads = self.pads
        if pads is None:
            total = [max(0, (n - 1) // s * s + r - n) for n, s, r in zip(x.shape[2:], self.stride, reach, strict=True)]
            pads = total[0] // 2, total[1] // 2, total[0] - total[0] // 2, total[1] - total[1] // 2
        if any(pads):
            x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
        batch, channels, height, width = x.shape
        values = x.swapaxes(0, 1).reshape(channels, -1)
        places = np.arange(values.shape[1]).reshape(batch, height, width)
        corners = places[:, : height - reach[0] + 1 : self.stride[0], : width - reach[1] + 1 : self.stride[1]].ravel()
        if len(corners) > most:
            corners = np.sort(random.choice(corners, most, replace=False))
        if len(corners) < places.size:
            kernel = places[0, : reach[0] : self.dilation[0], : reach[1] : self.dilation[1]]
            values = values.take(kernel.reshape(-1, 1) + corners, 1)
        return values.reshape(channels if self.depthwise else 1, -1, len(corners)).swapaxes(1, 2)


class InputStatistics(NamedTuple):
    mean: Array  # [groups, values]
    covariance: Array  # [segments, length, length]; each group is one segment, unless its row is very long
    rows: float  # how many they rest on


def segment_length(values: int) -> int:
    """A very long row is cut into equal segments, and the correlations between those are left out."""
    return next(length for length in range(min(values, _LONGEST_SEGMENT), 0, -1) if values % length == 0)


class Moments:
    def __init__(self, window: ReceptiveField, *, is_centered: bool = True, samples: int | None = None) -> None:
        """Unless `is_centered`, the mean is taken for zero, as it must be for a layer that gets no bias.

        The more `samples` will be added, the fewer windows are needed of each.
        """
        self._window, self.is_centered, self._samples = window, is_centered, samples
        self._random = np.random.default_rng(0)
        self._waiting: list[Array] = []
        # Sums are taken about the first rows' mean. About zero, float32 would lose the variance of offset inputs.
        self._pivot: Array | None = None
        self._sum: Array | float = 0.0
        self._products: Array | None = None  # only its tiles on and above the diagonal
        self._running: list[Future[None]] = []  # other threads add to the products while the model runs on
        self.count = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self.count or self._waiting)

    def add(self, x: Array, weight: float = 1) -> None:
        """Each row of `x` counts as `weight` of one."""
        if weight != 1:
            self._flush()
        self._waiting.append(self._window.rows(x, self._random, self._most_windows(x.shape[1])))
        if weight != 1 or sum(rows.shape[1] for rows in self._waiting) >= _ROWS_PER_PRODUCT:
            self._flush(weight)

    def _most_windows(self, channels: int) -> int:
        if self._samples is None:
            return _MAX_WINDOWS
        area = math.prod(self._window.kernel)
        enough = _ENOUGH_DEPTHWISE_ROWS if self._window.depthwise else _ENOUGH_ROWS + _ROWS_PER_VALUE * area * channels
        return min(_MAX_WINDOWS, math.ceil(enough / self._samples))

    def _flush(self, weight: float = 1) -> None:
        self._wait()
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1, dtype=np.float32), []
        _, count, values = rows.shape
        self.count += count * weight
        if self._pivot is None:
            self._pivot = rows.mean(1, keepdims=True) * np.float32(weight * self.is_centered)
        if self.is_centered:
            rows -= self._pivot
            self._sum += rows.sum(1).astype(np.float64) * weight
        if weight != 1:
            rows *= np.float32(weight**0.5)
        length = segment_length(values)
        segments = rows.swapaxes(1, 2).reshape(-1, length, count)
        if self._products is None:
            self._products = np.zeros((len(segments), length, length), np.float32)
        self._running = start_each(partial(_add_products, self._products, segments), _upper_tiles(length))

    def _wait(self) -> None:
        while self._running:
            self._running.pop().result()

    def finish(self) -> InputStatistics:
        """Can be called once."""
        self._flush()
        self._wait()
        products, self._products = self._products, None
        assert products is not None and self._pivot is not None
        offset = np.zeros_like(self._pivot[:, 0]) + np.asarray(self._sum / self.count, np.float32)
        finish_tile = partial(_to_covariance, products, self.count, offset.reshape(products.shape[:2]))
        compute_each(finish_tile, _upper_tiles(products.shape[1]))
        return InputStatistics(self._pivot[:, 0] + offset, products, self.count)


def _upper_tiles(length: int) -> list[tuple[slice, slice]]:
    return list(combinations_with_replacement(tiles(length, _TILE), 2))


def _add_products(products: Array, segments: Array, tile: tuple[slice, slice]) -> None:
    down, across = tile
    products[:, down, across] += segments[:, down] @ segments[:, across].swapaxes(1, 2)


def _to_covariance(products: Array, count: float, offset: Array, tile: tuple[slice, slice]) -> None:
    down, across = tile
    own = products[:, down, across]
    own /= count
    own -= offset[:, down, None] * offset[:, None, across]
    if down != across:
        products[:, across, down] = own.swapaxes(1, 2)
