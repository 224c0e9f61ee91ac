"""Choose each group's scale and offset, where some of its weights may be clipped."""

import numpy as np

from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.encodings.affine import AffineParams, extremes
from graphopt.mnn.values import Array


def best_params(groups: Array, encoding: BitPacked, importance: Array | None = None) -> AffineParams:
    """Search each group's range for the least squared error, weighted by `importance`.

    Clipping a few outliers buys a smaller scale for the rest. Large bit widths have little to gain, and try less.
    """
    low, high = extremes(groups)
    center = 0 if encoding.symmetric else groups.mean(-1)
    reach = min(0.5, 3 / encoding.top)

    def error_of(new_low: Array, new_high: Array) -> Array:
        params = encoding.spanning(new_low, new_high)
        error = params.weights(params.indexes(groups, encoding.top))
        error -= groups
        return np.asarray(np.einsum("...i,...i->...", error, error if importance is None else error * importance))

    best_low, best_high, least = low, high, error_of(low, high)
    for side in ("high", "low"):
        for shrink in np.linspace(0, reach, 6 if encoding.bits <= 5 else 3, dtype=np.float32)[1:]:
            new_low = low + (center - low) * shrink if side == "low" or encoding.symmetric else best_low
            new_high = high + (center - high) * shrink if side == "high" or encoding.symmetric else best_high
            error = error_of(new_low, new_high)
            better = error < least
            best_low, best_high = np.where(better, new_low, best_low), np.where(better, new_high, best_high)
            least = np.minimum(error, least)
        if encoding.symmetric:
            break
    return encoding.spanning(best_low, best_high)
