"""What a front end notes about a quantized constant, so that its values can be found again after lowering."""

from typing import NamedTuple, Self

import numpy as np

from graphopt.mnn.values import Array


def signature_of(weights: Array) -> tuple[int, int]:
    """The same in any order."""
    return weights.size, int(weights.view(np.uint32).sum(dtype=np.uint64))


def _runs(scales: Array, zeros: Array) -> Array:
    """[2, groups], for the longest groups of one size in which neither changes."""
    pairs = np.stack([scales.ravel(), zeros.ravel()])
    changes = np.flatnonzero((pairs[:, 1:] != pairs[:, :-1]).any(0)) + 1
    return pairs[:, :: np.gcd.reduce(changes, initial=scales.size)].copy()


class Quantization(NamedTuple):
    """How one constant was quantized."""

    signature: tuple[int, int]
    orders: list[Array]  # its scales and zero points by group: as it is, and with its axes reversed
    limits: tuple[int, int]  # the lowest and the highest quantized value

    @classmethod
    def of(cls, weights: Array, scales: Array, zeros: Array, limits: tuple[int, int]) -> Self:
        if scales.size == zeros.size == 1 or max(scales.shape) == scales.size == zeros.size:  # as long as it is a row's
            return cls(signature_of(weights), [np.stack([scales.ravel(), zeros.ravel()])], limits)
        return cls(signature_of(weights), [_runs(scales, zeros), _runs(scales.T, zeros.T)], limits)
