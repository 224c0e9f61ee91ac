"""The mean and covariance of what a convolution's weights get multiplied by."""

from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphopt.mnn.padding import explicit_pads
from graphopt.mnn.tables import PadMode
from graphopt.mnn.values import Array
from graphopt.mnn.weights import DEPTHWISE, Weights

# More windows than this from one image tell little that is new.
_MAX_WINDOWS = 4096
# Products over few rows are bound by memory, so rows are saved up.
_ROWS_PER_PRODUCT = 1024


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

    def rows(self, x: Array, random: np.random.Generator) -> Array:
        """From an NCHW input: [groups, windows, values], with the values in the order of a row of weights."""
        x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
        reach = [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]
        pads = self.pads
        if pads is None:
            total = [max(0, (n - 1) // s * s + r - n) for n, s, r in zip(x.shape[2:], self.stride, reach, strict=True)]
            pads = total[0] // 2, total[1] // 2, total[0] - total[0] // 2, total[1] - total[1] // 2
        if any(pads):
            x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
        (down, across), (gap_down, gap_across) = self.stride, self.dilation
        windows = sliding_window_view(x, reach, (2, 3))[:, :, ::down, ::across, ::gap_down, ::gap_across]
        windows = windows.transpose(0, 2, 3, 1, 4, 5)
        count = int(np.prod(windows.shape[:3]))
        if count > _MAX_WINDOWS:
            picked = np.sort(random.choice(count, _MAX_WINDOWS, replace=False))
            windows = windows[np.unravel_index(picked, windows.shape[:3])]
        rows = windows.reshape(min(count, _MAX_WINDOWS), x.shape[1] if self.depthwise else 1, -1)
        return rows.transpose(1, 0, 2)


class InputStatistics(NamedTuple):
    mean: Array  # [groups, values]
    covariance: Array  # [groups, values, values]
    rows: float  # how many they rest on


class Moments:
    def __init__(self, window: ReceptiveField, *, is_centered: bool = True) -> None:
        """Unless `is_centered`, the mean is taken for zero, as it must be for a layer that gets no bias."""
        self._window, self.is_centered = window, is_centered
        self._random = np.random.default_rng(0)
        self._waiting: list[Array] = []
        # Sums are taken about the first rows' mean. About zero, float32 would lose the variance of offset inputs.
        self._pivot: Array | None = None
        self._sum: Array | float = 0.0
        self._products: Array | None = None
        self.count = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self.count or self._waiting)

    def add(self, x: Array, weight: float = 1) -> None:
        """Each row of `x` counts as `weight` of one."""
        if weight != 1:
            self._flush()
        self._waiting.append(self._window.rows(x, self._random))
        if weight != 1 or sum(rows.shape[1] for rows in self._waiting) >= _ROWS_PER_PRODUCT:
            self._flush(weight)

    def _flush(self, weight: float = 1) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1), []
        if self._pivot is None:
            self._pivot = rows.mean(1, keepdims=True) * np.float32(weight * self.is_centered)
        rows -= self._pivot
        self.count += rows.shape[1] * weight
        self._sum += rows.sum(1, dtype=np.float64) * weight
        if weight != 1:
            rows *= np.float32(weight**0.5)
        products = (rows[0].T @ rows[0])[None] if len(rows) == 1 else rows.transpose(0, 2, 1) @ rows
        self._products = products if self._products is None else np.add(self._products, products, out=self._products)

    def finish(self) -> InputStatistics:
        """Can be called once."""
        self._flush()
        covariance, self._products = self._products, None
        assert covariance is not None and self._pivot is not None
        offset = np.asarray(self._sum / self.count * self.is_centered, np.float32)
        covariance /= self.count
        covariance -= offset[:, :, None] * offset[:, None, :]
        return InputStatistics(self._pivot[:, 0] + offset, covariance, self.count)
