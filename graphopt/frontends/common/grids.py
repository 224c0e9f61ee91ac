"""The values that a quantized activation can take, and the clip that marks it while a model is lowered in float."""

from typing import NamedTuple

import numpy as np

from graphopt.compat.clip_bounds import LARGEST_FLOAT
from graphopt.mnn.int8 import Int8Params

Bounds = tuple[float, float]


def as_stored(bounds: Bounds) -> Bounds:
    return float(np.float32(bounds[0])), float(np.float32(bounds[1]))


class Grid(NamedTuple):
    """value = (q - zero) * scale, where the quantized value q is within `limits`."""

    scale: float
    zero: int
    limits: tuple[int, int]

    @property
    def ends(self) -> Bounds:
        return (self.limits[0] - self.zero) * self.scale, (self.limits[1] - self.zero) * self.scale

    @property
    def overflows(self) -> bool:
        return max(map(abs, self.ends)) + self.scale > LARGEST_FLOAT

    @property
    def marker(self) -> Bounds:
        """Wider than the ends, so that the clip is never taken for an activation."""
        return self.bounds(0.4 * self.scale)

    def bounds(self, slack: float = 0) -> Bounds:
        """The ends, in few enough digits for OpenCL."""
        (low, high), digits = self.ends, 6 if self.scale > 1e-5 else 30
        return round(low - slack, digits), round(high + slack, digits)

    @property
    def int8_params(self) -> Int8Params | None:
        """None unless it has 8 bits."""
        low, high = self.limits
        return Int8Params(self.scale, self.zero - low - 128) if high - low == 255 else None

    @property
    def is_round(self) -> bool:
        """Whether a clip must have set its ends. No range that was measured is so round."""
        low, high = self.ends
        span = high - low
        return span > 0.1 and abs(2 * span - round(2 * span)) < 1e-5
