"""Rounding with error compensation (GPTQ: Frantar et al., 2022).

Weights are rounded a column at a time, and each column makes up for the errors of those before it, as far as the
inputs that they meet are correlated. Feeding the errors forward through the covariance's own Cholesky factor does
that without an inverse. What remains of the error at the mean input goes into the bias.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphopt.mnn.encodings import BitPacked, Encoded
from graphopt.mnn.encodings.affine import AffineParams, extremes, reciprocal
from graphopt.mnn.values import CHUNK_VALUES, Array, Values
from graphopt.quantization.algorithms.clip_search import best_params
from graphopt.quantization.algorithms.moments import InputStatistics
from graphopt.quantization.algorithms.nearest import Part, assemble, in_parallel, refuse_unfit
from graphopt.runtime.metrics import RelativeError, sum_of_squares
from graphopt.storage.spill import Spill

_COLUMNS_PER_BLOCK = 64
_VALUES_AT_ONCE = 1 << 24


class HeldOutError(NamedTuple):
    """Mean squares over a layer's outputs, on inputs that took no part in its rounding."""

    calibrated: float  # of the error, after the change of bias
    nearest: float  # of the error that plain rounding would leave
    variance: float  # of the outputs themselves, each about its own mean


class Rounded(NamedTuple):
    encoded: Encoded
    bias_change: Array | None
    loss: float  # grows with the squared error that the layer's outputs can expect
    held_out: HeldOutError | None = None


class Compensation:
    """What one set of inputs says about how errors in a row of weights can cancel."""

    def __init__(
        self,
        statistics: InputStatistics,
        damping: float = 0.0,
        *,
        is_damped: bool = False,
        held_out: Array | None = None,
    ) -> None:
        """The covariance is overwritten.

        `damping` adds that share of each input's variance, and of their mean variance, to the diagonal.
        If `is_damped`, an error in any direction counts at least as much as one in the median direction.
        `held_out` has other inputs, as [groups, rows, values], on which each result is measured.
        """
        self.mean, covariance, count = statistics
        self.held_out = held_out
        size = covariance.shape[-1]
        variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
        # Trust the correlations less when they rest on few rows, and leave no input with no weight at all:
        # one that never varied here may do so on other data.
        floor = (0.01 + damping) * variance.mean(1, keepdims=True) + 1e-4 * np.square(self.mean).mean(1, keepdims=True)
        floor += np.median(np.linalg.eigvalsh(covariance), 1, keepdims=True) if is_damped else 0
        self.importance = variance * (1.01 + damping + 0.1 * min(2, size / count)) + np.where(floor > 0, floor, 1)
        covariance[:, np.arange(size), np.arange(size)] = self.importance
        # The inputs that vary most go first, while many columns are left to make up for them.
        self.order = np.argsort(-(self.importance / self.importance.max(1, keepdims=True)).sum(0), kind="stable")
        backwards = self.order[::-1]
        factor = np.linalg.cholesky(covariance[:, backwards][:, :, backwards])[:, ::-1, ::-1]
        pivots = np.diagonal(factor, axis1=1, axis2=2)
        self.costs = np.square(pivots)
        self.feedback = np.ascontiguousarray((factor / pivots[:, None, :]).transpose(0, 2, 1))  # [group, to, from]

    def round(self, values: Values, rows: int, encodings: Sequence[BitPacked], spill: Spill) -> list[Rounded]:
        """The weights in each of `encodings`."""
        groups, size = self.mean.shape
        step = rows if groups > 1 else max(8, _VALUES_AT_ONCE // (size * len(encodings)) // 8 * 8)
        runs = (values.read(start * size, min(start + step, rows) * size) for start in range(0, rows, step))
        parts = [list(self._round_rows(run.reshape(groups, -1, size), encodings)) for run in runs]
        return [
            Rounded(
                assemble((part for part, *_ in own), rows, values.size, encoding, spill),
                np.concatenate([change for _, change, *_ in own]),
                sum(loss for _, _, loss, _ in own),
                None
                if self.held_out is None
                else HeldOutError(*(np.sum([sums for *_, sums in own], 0) / rows).tolist()),
            )
            for encoding, own in zip(encodings, zip(*parts, strict=True), strict=True)
        ]

    def _round_rows(self, weights: Array, encodings: Sequence[BitPacked]) -> Iterator[tuple[Part, Array, float, Any]]:
        for encoding in encodings:
            refuse_unfit(weights, encoding)
        groups, rows, size = weights.shape
        all_params = [self._search(weights.reshape(groups, rows, -1, each.group), each) for each in encodings]
        shared = math.gcd(*(encoding.group for encoding in encodings))

        # From here on the axes are [group, column, row], with the rows of all encodings side by side.
        def turned(arrays: Sequence[Array]) -> Array:
            return np.concatenate([array.transpose(0, 2, 1) for array in arrays], axis=2)

        repeats = [encoding.group // shared for encoding in encodings]
        scales = turned([each.scale.repeat(count, 2) for each, count in zip(all_params, repeats, strict=True)])
        lowest = turned([each.lowest.repeat(count, 2) for each, count in zip(all_params, repeats, strict=True)])
        per_step = reciprocal(scales)
        tops = np.repeat([encoding.top for encoding in encodings], rows).astype(np.float32)
        # Each is a weight until it is rounded.
        errors = np.ascontiguousarray(turned([weights[:, :, self.order]] * len(encodings)))
        indexes, losses = np.empty(errors.shape, np.uint8), np.zeros(errors.shape[2])
        for start in range(0, size, _COLUMNS_PER_BLOCK):
            stop = min(start + _COLUMNS_PER_BLOCK, size)
            targets = errors[:, start:stop] + self.feedback[:, start:stop, :start] @ errors[:, :start]
            for at in range(start, stop):
                column, target = self.order[at], targets[:, at - start]
                block = column // shared
                target += (self.feedback[:, at : at + 1, start:at] @ errors[:, start:at])[:, 0]
                index = np.rint((target - lowest[:, block]) * per_step[:, block])
                indexes[:, column] = np.minimum(np.maximum(index, 0, out=index), tops, out=index)
                rounded = index * scales[:, block] + lowest[:, block]
                errors[:, at] -= rounded
                target -= rounded
            losses += np.einsum("gc,gcr->r", self.costs[:, start:stop], np.square(targets))

        changes = (self.mean[:, None, self.order] @ errors)[:, 0]
        for number, (encoding, params) in enumerate(zip(encodings, all_params, strict=True)):
            own = slice(number * rows, (number + 1) * rows)
            data, stored = encoding.pack(indexes[:, :, own].transpose(0, 2, 1), params)
            part = Part(data, stored, RelativeError.of(errors[:, :, own], weights))
            yield (
                part,
                changes[:, own].ravel(),
                float(losses[own].sum()),
                self._measure(weights, errors[:, :, own], encoding),
            )

    def _measure(self, weights: Array, errors: Array, encoding: BitPacked) -> Array:
        """The fields of `HeldOutError`, summed over these rows of weights."""
        if self.held_out is None:
            return np.zeros(3)
        blocks = weights.reshape(-1, encoding.group)
        params = encoding.spanning(*extremes(blocks))
        plain = (params.weights(params.indexes(blocks, encoding.top)) - blocks).reshape(weights.shape)
        calibrated = (self.held_out - self.mean[:, None])[:, :, self.order] @ errors
        nearest, outputs = (self.held_out @ each.transpose(0, 2, 1) for each in (plain, weights))
        outputs -= outputs.mean(1, keepdims=True)
        return np.array([sum_of_squares(each) / self.held_out.shape[1] for each in (calibrated, nearest, outputs)])

    def _search(self, blocks: Array, encoding: BitPacked) -> AffineParams:
        importance = self.importance.reshape(len(blocks), 1, *blocks.shape[2:])
        step = max(1, CHUNK_VALUES // 2 // blocks[:, 0].size)
        parts = in_parallel(
            lambda start: best_params(blocks[:, start : start + step], encoding, importance),
            range(0, blocks.shape[1], step),
        )
        return AffineParams(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True)))
