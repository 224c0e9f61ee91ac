"""Rounding with error compensation (GPTQ: Frantar et al., 2022).

Weights are rounded a column at a time, and each column makes up for the errors of those before it, as far as the
inputs that they meet are correlated. Feeding the errors forward through the covariance's own Cholesky factor does
that without an inverse. What remains of the error at the mean input goes into the bias.

Arrays hold the weights transposed, as [inputs, rows], so that a column is contiguous. The groups of a depthwise layer
lie one after the other along the inputs, as the segments of a very long row do, and all are rounded together.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.mnn.encodings import BitPacked, Encoded
from graphopt.mnn.encodings.affine import AffineParams, reciprocal
from graphopt.mnn.values import CHUNK_VALUES, Array, Values
from graphopt.quantization.algorithms.cholesky import reverse_cholesky
from graphopt.quantization.algorithms.clip_search import best_params, spanning_params
from graphopt.quantization.algorithms.moments import InputStatistics
from graphopt.quantization.algorithms.nearest import Part, assemble, refuse_unfit
from graphopt.quantization.algorithms.threads import compute_each, one_blas_thread, tiles
from graphopt.runtime.metrics import RelativeError, sum_of_squares
from graphopt.storage.spill import Spill

# Errors are fed forward to a panel of columns in one product, within it to a strip, and within that to each column.
_PANEL, _STRIP = 128, 16
# These go through the columns together, all encodings counted. More would take memory, and leave the cache.
_VALUES_AT_ONCE, _ROWS_AT_ONCE = 1 << 24, 4096
_ROWS_PER_PRODUCT = 384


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


class _RoundedRows(NamedTuple):
    part: Part
    bias_change: Array
    loss: float
    held_out: HeldOutError | None  # summed over the rows


class _Batch:
    """Rows that go through the columns together. The last two axes of each array are [encodings, rows]."""

    def __init__(self, inputs: int, rows: slice, encodings: Sequence[BitPacked]) -> None:
        self.rows, self.encodings = rows, encodings
        self.block = math.gcd(*(encoding.group for encoding in encodings))
        shape = len(encodings), rows.stop - rows.start
        # These two are in the order of rounding. Each error is a weight until then.
        self.errors = np.empty((inputs, *shape), np.float32)
        self.indexes = np.empty((inputs, *shape), np.uint8)
        self.scales, self.lowest = np.empty((2, inputs // self.block, *shape), np.float32)
        self.losses = np.zeros(shape)


class _Chunk(NamedTuple):
    """The rows of a batch that one thread prepares, and later packs."""

    rows: slice
    weights: Array
    params: list[AffineParams]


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
        """Raises `LinAlgError` if the statistics have overflowed.

        `damping` adds that share of each input's variance, and of their mean variance, to the diagonal.
        If `is_damped`, an error in any direction counts about as much as one in the median direction, or more.
        `held_out` has other inputs, as [groups, rows, values], on which each result is measured.
        """
        self.mean, self.held_out = statistics.mean, held_out
        with np.errstate(all="ignore"):
            diagonal = _damped_variance(statistics, damping, is_damped)
        if not np.isfinite(diagonal).all():
            raise np.linalg.LinAlgError("the variance of the inputs overflows")
        # The inputs that vary most go first, while many columns are left to make up for them.
        order = np.argsort(-diagonal, axis=1, kind="stable")
        self._feedback = reverse_cholesky(statistics.covariance, diagonal, order)  # [segment, to, from]
        pivots = np.diagonal(self._feedback, axis1=1, axis2=2).copy()
        self._feedback /= pivots[:, :, None]
        self._costs = np.square(pivots)  # of an error in each column, once the later ones have made up for it
        self._order = order + np.arange(0, order.size, order.shape[1])[:, None]
        self._places = np.argsort(self._order.ravel())  # of each input in that order

    @one_blas_thread()
    def round(self, values: Values, rows: int, encodings: Sequence[BitPacked], spill: Spill) -> list[Rounded]:
        """The weights in each of `encodings`."""
        groups, size = self.mean.shape
        at_once = min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // size) // len(encodings)
        done: list[list[_RoundedRows]] = []
        for own in self._tiles(rows // groups, at_once):
            batch = _Batch(self.mean.size, own, encodings)
            chunks = self._tiles(own.stop - own.start, CHUNK_VALUES // size)
            prepared = compute_each(partial(self._prepare, batch, values), chunks)
            with np.errstate(over="ignore"):  # a target far outside a tiny range, whose index is clipped anyway
                self._round_columns(batch)
            done += compute_each(partial(self._pack, batch), prepared)
        results = []
        for number, encoding in enumerate(encodings):
            parts, changes, losses, sums = zip(*(each[number] for each in done), strict=True)
            held_out = None if self.held_out is None else HeldOutError(*(np.sum(sums, 0) / rows).tolist())
            encoded = assemble(parts, rows, values.size, encoding, spill)
            results.append(Rounded(encoded, np.concatenate(changes), sum(losses), held_out))
        return results

    def _tiles(self, rows: int, longest: int) -> list[slice]:
        """Each ends on a byte. A depthwise layer stays whole, since its groups lie apart in the file."""
        return tiles(rows, longest if len(self.mean) == 1 else rows)

    def _prepare(self, batch: _Batch, values: Values, rows: slice) -> _Chunk:
        """Read these rows into the batch, with their scales and offsets."""
        inputs, first = self.mean.size, batch.rows.start
        weights = values.read((first + rows.start) * inputs, (first + rows.stop) * inputs)
        for encoding in batch.encodings:
            refuse_unfit(weights, encoding)
        weights = weights.reshape(len(self.mean), rows.stop - rows.start, -1).transpose(0, 2, 1)
        weights = np.ascontiguousarray(weights, np.float32).reshape(inputs, -1)
        batch.errors[self._places, :, rows] = weights[:, None]
        importance, all_params = self._costs.ravel()[self._places], []
        for number, encoding in enumerate(batch.encodings):
            blocks = weights.reshape(-1, encoding.group, weights.shape[1])
            params = best_params(blocks, encoding, importance.reshape(-1, encoding.group))
            batch.scales[:, number, rows] = params.scale.repeat(encoding.group // batch.block, 0)
            batch.lowest[:, number, rows] = params.lowest.repeat(encoding.group // batch.block, 0)
            all_params.append(params)
        return _Chunk(rows, weights, all_params)

    def _round_columns(self, batch: _Batch) -> None:
        segments, size = self._order.shape
        width = batch.losses.size
        errors, indexes = batch.errors.reshape(segments, size, width), batch.indexes.reshape(segments, size, width)
        scales, lowest = batch.scales.reshape(-1, width), batch.lowest.reshape(-1, width)
        per_step, blocks = reciprocal(scales), self._order // batch.block
        tops = np.repeat([encoding.top for encoding in batch.encodings], batch.losses.shape[1]).astype(np.float32)
        for panel in tiles(size, _PANEL, _STRIP):
            from_earlier = _product(self._feedback[:, panel, : panel.start], errors[:, : panel.start])
            for start in range(panel.start, panel.stop, _STRIP):
                strip, earlier = slice(start, min(start + _STRIP, panel.stop)), slice(panel.start, start)
                own = blocks[:, strip]
                heights = errors[:, strip] - lowest[own]
                targets = self._feedback[:, strip, earlier] @ errors[:, earlier]
                targets += from_earlier[:, strip.start - panel.start : strip.stop - panel.start]
                targets += heights
                feedback = self._feedback[:, strip, strip]
                indexes[:, strip], misses = _round_strip(feedback, targets, heights, scales[own], per_step[own], tops)
                errors[:, strip] = targets
                losses = self._costs[:, strip].ravel() @ np.square(misses, out=misses).reshape(-1, width)
                batch.losses += losses.reshape(batch.losses.shape)

    def _pack(self, batch: _Batch, chunk: _Chunk) -> list[_RoundedRows]:
        shape = *self.mean.shape, -1
        weights, results = chunk.weights.reshape(shape), []
        variance = 0.0
        if self.held_out is not None:
            outputs = self.held_out @ weights
            variance = _mean_square(outputs - outputs.mean(1, keepdims=True))
        for number, (encoding, params) in enumerate(zip(batch.encodings, chunk.params, strict=True)):
            errors = batch.errors[self._places, number, chunk.rows].reshape(shape)
            indexes = batch.indexes[self._places, number, chunk.rows].reshape(shape)
            stored = params.stored.reshape(len(weights), -1, *params.stored.shape[1:]).swapaxes(1, 2)
            data, scales = encoding.pack(indexes.swapaxes(1, 2), params._replace(stored=stored))
            change, held_out = self.mean[:, None] @ errors, None
            if self.held_out is not None:
                nearest = self.held_out @ _plain_errors(chunk.weights, encoding).reshape(shape)
                held_out = HeldOutError(_mean_square(self.held_out @ errors - change), _mean_square(nearest), variance)
            part = Part(data, scales, RelativeError.of(errors, weights))
            results.append(_RoundedRows(part, change.ravel(), float(batch.losses[number, chunk.rows].sum()), held_out))
        return results


def _damped_variance(statistics: InputStatistics, damping: float, is_damped: bool) -> Array:
    """The diagonal that the covariance is given, as [segments, values]."""
    mean, covariance, rows = statistics
    variance = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    # Leave no input with no weight at all: one that never varied here may do so on other data. A few huge inputs, as
    # transformers have, must not raise that floor above all the others.
    usual = np.minimum(variance, np.quantile(variance, 0.98, axis=1, keepdims=True, method="higher"))
    floor = 0.03 * usual.mean(1, keepdims=True) + (1e-5 + damping) * variance.mean(1, keepdims=True)
    floor += 1e-4 * np.square(mean).reshape(variance.shape).mean(1, keepdims=True)
    if is_damped:
        floor += 0.35 * np.median(variance, 1, keepdims=True)
    # Trust the correlations less when they rest on few rows.
    doubt = 0.03 + damping + 0.2 * min(2, variance.shape[1] / rows)
    return np.asarray(variance * (1 + doubt) + np.where(floor > 1e-30, floor, 1), np.float32)


def _product(feedback: Array, errors: Array) -> Array:
    if errors.size < CHUNK_VALUES // 4:  # not worth waking a thread
        return np.asarray(feedback @ errors)
    result = np.empty((*feedback.shape[:2], errors.shape[2]), np.float32)
    rows = tiles(errors.shape[2], min(_ROWS_PER_PRODUCT, -(-errors.shape[2] // 2)))
    compute_each(lambda own: np.matmul(feedback, errors[:, :, own], out=result[:, :, own]), rows)
    return result


def _round_strip(
    feedback: Array, targets: Array, heights: Array, scales: Array, per_step: Array, tops: Array
) -> tuple[Array, Array]:
    """The indexes of a few columns, and how far each lands from its target. `targets` become the weights' errors.

    `heights` are the weights, and `targets` what the columns before the strip want them to be, both above the lowest
    quantized value. This loop runs for every column of a model, so it makes as few calls as it can.
    """
    indexes, wanted, zeros = np.empty_like(targets), np.empty_like(targets), np.zeros_like(tops)
    columns = (
        each[:, :, None].swapaxes(0, 1) for each in (feedback, targets, heights, scales, per_step, indexes, wanted)
    )
    for count, (shares, error, height, scale, steps, index, target) in enumerate(zip(*columns, strict=True), 1):
        # The diagonal is 1, so this adds the column's own target to its share of the errors before it.
        np.matmul(shares[:, :, :count], targets[:, :count], out=target)
        np.rint(np.multiply(target, steps, out=index), out=index)
        np.minimum(np.maximum(index, zeros, out=index), tops, out=index)
        np.subtract(height, np.multiply(index, scale, out=error), out=error)
    wanted -= heights
    wanted += targets
    return indexes, wanted


def _plain_errors(weights: Array, encoding: BitPacked) -> Array:
    blocks = weights.reshape(-1, encoding.group, weights.shape[1])
    params, by_row = spanning_params(blocks, encoding), blocks.swapaxes(1, 2)
    return np.asarray(by_row - params.weights(params.indexes(by_row, encoding.top))).swapaxes(1, 2)


def _mean_square(outputs: Array) -> float:
    """Over the held-out rows, and summed over the outputs."""
    return sum_of_squares(outputs) / int(outputs.shape[1])
