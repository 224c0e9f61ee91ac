"""Rounding with error compensation (GPTQ: Frantar et al., 2022).

Weights are rounded a column at a time, and each column makes up for the errors of those before it, as far as the
inputs that they meet are correlated. Feeding the errors forward through the covariance's own Cholesky factor does
that without an inverse. What remains of the error at the mean input goes into the bias.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphopt.mnn.encodings import BitPacked, Encoded
from graphopt.mnn.encodings.affine import AffineParams, reciprocal
from graphopt.mnn.values import CHUNK_VALUES, Array, Values
from graphopt.quantization.algorithms.clip_search import best_params
from graphopt.quantization.algorithms.moments import Moments
from graphopt.quantization.algorithms.nearest import Part, assemble, in_parallel, refuse_unfit
from graphopt.runtime.metrics import RelativeError
from graphopt.storage.spill import Spill

_COLUMNS_PER_BLOCK = 64
_VALUES_AT_ONCE = 1 << 24


class Rounded(NamedTuple):
    encoded: Encoded
    bias_change: Array | None
    loss: float  # grows with the squared error that the layer's outputs can expect


class Compensation:
    """What one set of inputs says about how errors in a row of weights can cancel."""

    def __init__(self, moments: Moments, *, is_damped: bool = False) -> None:
        """If `is_damped`, an error in any direction counts at least as much as one in the median direction."""
        self.mean, covariance = moments.finish()
        size = covariance.shape[-1]
        variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
        # Trust the correlations less when they rest on few rows, and leave no input with no weight at all:
        # one that never varied here may do so on other data.
        damping = 0.01 * variance.mean(1, keepdims=True) + 1e-4 * np.square(self.mean).mean(1, keepdims=True)
        damping += np.median(np.linalg.eigvalsh(covariance), 1, keepdims=True) if is_damped else 0
        self.importance = variance * (1.01 + 0.1 * min(2, size / moments.count)) + np.where(damping > 0, damping, 1)
        covariance[:, np.arange(size), np.arange(size)] = self.importance
        # The inputs that vary most go first, while many columns are left to make up for them.
        self.order = np.argsort(-(self.importance / self.importance.max(1, keepdims=True)).sum(0), kind="stable")
        backwards = self.order[::-1]
        factor = np.linalg.cholesky(covariance[:, backwards][:, :, backwards])[:, ::-1, ::-1]
        pivots = np.diagonal(factor, axis1=1, axis2=2)
        self.costs = np.square(pivots)
        self.feedback = np.ascontiguousarray((factor / pivots[:, None, :]).transpose(0, 2, 1))  # [group, to, from]

    def round(self, values: Values, rows: int, encodings: Sequence[BitPacked], spill: Spill) -> list[Rounded]:
        """The weights in each of `encodings`, which differ only in their bits. All go through the columns together."""
        groups, size = self.mean.shape
        step = rows if groups > 1 else max(8, _VALUES_AT_ONCE // (size * len(encodings)) // 8 * 8)
        runs = (values.read(start * size, min(start + step, rows) * size) for start in range(0, rows, step))
        parts = [list(self._round_rows(run.reshape(groups, -1, size), encodings)) for run in runs]
        return [
            Rounded(
                assemble((part for part, _, _ in own), rows, values.size, encoding, spill),
                np.concatenate([change for _, change, _ in own]),
                sum(loss for _, _, loss in own),
            )
            for encoding, own in zip(encodings, zip(*parts, strict=True), strict=True)
        ]

    def _round_rows(self, weights: Array, encodings: Sequence[BitPacked]) -> Iterator[tuple[Part, Array, float]]:
        refuse_unfit(weights, encodings[0])
        groups, rows, size = weights.shape
        blocks = weights.reshape(groups, rows, -1, encodings[0].group)
        all_params = [self._search(blocks, encoding) for encoding in encodings]

        # From here on the axes are [group, column, row], with the rows of all encodings side by side.
        def turned(arrays: Sequence[Array]) -> Array:
            return np.concatenate([array.transpose(0, 2, 1) for array in arrays], axis=2)

        scales, lowest = turned([each.scale for each in all_params]), turned([each.lowest for each in all_params])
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
                block = column // encodings[0].group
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
            yield part, changes[:, own].ravel(), float(losses[own].sum())

    def _search(self, blocks: Array, encoding: BitPacked) -> AffineParams:
        importance = self.importance.reshape(len(blocks), 1, *blocks.shape[2:])
        step = max(1, CHUNK_VALUES // 2 // blocks[:, 0].size)
        parts = in_parallel(
            lambda start: best_params(blocks[:, start : start + step], encoding, importance),
            range(0, blocks.shape[1], step),
        )
        return AffineParams(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True)))
