"""The Cholesky factor of a damped and reordered covariance, in float32 and with no copy of the matrix."""

import numpy as np

from graphopt.mnn.values import Array
from graphopt.quantization.algorithms.threads import compute_each, one_blas_thread, tiles

_PANEL, _TILE = 128, 512


@one_blas_thread()
def reverse_cholesky(covariance: Array, diagonal: Array, order: Array) -> Array:
    """For each matrix of a stack, the lower triangle C for which C.T @ C is that matrix.

    The matrix is taken with `diagonal` for its own, and with its rows and columns in `order`.
    """
    count, size = order.shape
    diagonal = np.take_along_axis(diagonal, order, 1)
    if size <= _PANEL:
        matrices = covariance[np.arange(count)[:, None, None], order[:, :, None], order[:, None, :]]
        matrices[:, np.arange(size), np.arange(size)] = diagonal
        return np.ascontiguousarray(_of_small(matrices))
    factors = np.zeros(covariance.shape, np.float32)
    for number in range(count):
        for panel in reversed(tiles(size, _PANEL)):
            _fill_rows(factors[number], panel, covariance[number], diagonal[number], order[number])
    return factors


def _of_small(matrices: Array) -> Array:
    return np.linalg.cholesky(matrices[..., ::-1, ::-1])[..., ::-1, ::-1].swapaxes(-1, -2)


def _fill_rows(factor: Array, panel: slice, covariance: Array, diagonal: Array, order: Array) -> None:
    """The rows below `panel` are known."""
    rows, below = covariance[order[panel]], factor[panel.stop :]

    def remainder(columns: slice) -> Array:
        return np.asarray(rows.take(order[columns], 1) - below[:, panel].T @ below[:, columns])

    rows[np.arange(len(rows)), order[panel]] = diagonal[panel]
    factor[panel, panel] = _of_small(remainder(panel))
    if panel.start:
        inverse = np.linalg.inv(factor[panel, panel].T)
        compute_each(
            lambda tile: np.matmul(inverse, remainder(tile), out=factor[panel, tile]), tiles(panel.start, _TILE)
        )
