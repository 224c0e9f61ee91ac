"""Choose each group's scale and offset, where some of its weights may be clipped."""

import math
from itertools import product

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.encodings.affine import AffineParams, reciprocal
from graphopt.mnn.values import Array


def spanning_params(groups: Array, encoding: BitPacked) -> AffineParams:
    """Those of plain rounding. `groups` is [groups, weights, rows], and the result has an entry for [groups, rows]."""
    return encoding.spanning(groups.min(1), groups.max(1))


def best_params(groups: Array, encoding: BitPacked, importance: Array) -> AffineParams:
    """Those with the least squared error, weighted by `importance`, which is [groups, weights].

    Clipping a few outliers buys a smaller scale for the rest. The best of a few ranges is refined by least squares.
    """
    whole, top = spanning_params(groups, encoding), encoding.top
    if encoding.bits == 8 and encoding.group >= 32:  # so fine a scale leaves next to nothing to gain
        return whole
    shares = (importance / importance.sum(1, np.float64, keepdims=True)).astype(np.float32)[:, None]
    # From here on the unit is the scale of the whole range, so all groups can try the same ranges at once.
    positions = groups - whole.lowest[:, None]
    positions *= reciprocal(whole.scale)[:, None]
    errors, indexes = np.empty_like(positions), np.empty_like(positions)

    def mean(values: Array) -> Array:
        return np.asarray(shares @ values)

    def round_to(lowest: Array, scale: Array) -> None:
        np.multiply(np.subtract(positions, lowest, out=errors), 1 / scale, out=errors)
        np.rint(errors, out=indexes).clip(0, top, out=indexes)
        np.subtract(errors, indexes, out=errors)

    ranges, losses = _ranges(encoding), []
    for lowest, scale in ranges:
        round_to(lowest, scale)
        losses.append(mean(np.square(errors, out=errors)) * scale**2)
    best = np.argmin(losses, 0)
    lowest, scale = ranges[best, 0], ranges[best, 1]

    # Fit a line to the errors that remain, over the indexes. A symmetric group's line must pass through its zero.
    round_to(lowest, scale)
    center, shift = (np.float32(encoding.depth), 0) if encoding.symmetric else (mean(indexes), mean(errors))
    indexes -= center
    slope = mean(np.multiply(errors, indexes, out=errors)) / (mean(np.square(indexes, out=indexes)) + 0.01)
    lowest = lowest + (shift - slope * center) * scale
    highest = lowest + np.maximum(1 + slope, 0) * scale * top
    low, high = (whole.lowest + end[:, 0] * whole.scale for end in (lowest, highest))
    if encoding.half_scales:
        low, high = low.clip(-FLOAT16_MAX, FLOAT16_MAX), high.clip(-FLOAT16_MAX, FLOAT16_MAX)
    return encoding.spanning(low, high)


def _ranges(encoding: BitPacked) -> Array:
    """The lowest value and the scale of each range to try. The first is the whole range."""
    top = encoding.top
    # The steps to cut from each end, at most. The larger a group, the further out its extremes lie.
    reach = min(max(1, math.log2(encoding.group) / 2 - 2), top / 4)
    if encoding.symmetric:
        cuts = [
            (encoding.depth * share, (top - encoding.depth) * share) for share in np.linspace(0, 3 * reach / top, 7)
        ]
    else:
        cuts = list(product(np.linspace(0, reach, 3), repeat=2))
    return np.array([(low, 1 - (low + high) / top) for low, high in cuts], np.float32)
