"""Logits as they bear on a model's answer, so that what a Softmax or a Sigmoid ignores neither counts nor hides."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LOWEST = -1e30  # stands for minus infinity, with which one cannot reckon
# In a Softmax, a logit this far behind has no chance, so it is a mask or as good as one. Other masks are known only by
# their size, which is commonly 10,000 or more.
MASKED_LOGIT, MASKED_SCORE = 64.0, 5000.0
# Where a Sigmoid is undecided, an error counts against this size at most, however large the other logits are.
_DECIDED = 8.0
_LEAST_PROBABILITY = 1e-5  # a Sigmoid's own rounding hides the logits beyond it


class Comparable(NamedTuple):
    a: Floats
    b: Floats
    least_size: float = 0.0  # of `a`, as a sum of squares
    # The squared error and the squared size of the part that decides the answer, if that is measured by itself too.
    undecided: tuple[float, float] = 0.0, 0.0


def rows_of(values: Floats, axis: int) -> Floats:
    return np.moveaxis(np.maximum(values, LOWEST), axis, -1).reshape(-1, values.shape[axis])


def unmasked(a: Floats, b: Floats) -> Comparable:
    is_masked = (a < -MASKED_SCORE) & (b < -MASKED_SCORE)
    if is_masked.all():  # then they are only very low
        return Comparable(a, b)
    return Comparable(np.where(is_masked, 0, a), np.where(is_masked, 0, b))


def centered(a: Floats, b: Floats, masked: float) -> Comparable:
    """Rows that mean the same after any shift. What the reference masks counts only as far as it rises again."""
    a, b = a - a.max(-1, keepdims=True), b - b.max(-1, keepdims=True)
    if a.min() > -masked:
        return Comparable(a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True))
    is_live = ~(a <= -masked)
    mean_a, mean_b = (x.mean(-1, keepdims=True, where=is_live) for x in (a, b))
    risen = np.maximum(b - mean_b + mean_a + masked, 0)
    unrivaled = int((is_live.sum(-1) == 1).sum())
    return Comparable(np.where(is_live, a - mean_a, 0), np.where(is_live, b - mean_b, risen), unrivaled * masked**2)


def log_odds(a: Floats, b: Floats) -> Comparable:
    """What goes into a Sigmoid. Near 0 it is not small: one half is as much of an answer as any other."""
    a, b = a.clip(-MASKED_SCORE, MASKED_SCORE), b.clip(-MASKED_SCORE, MASKED_SCORE)
    is_live = (np.abs(a) != MASKED_SCORE) | (a != b)
    return Comparable(a * is_live, b * is_live, float(is_live.sum()), _change_of_answers(a[is_live], b[is_live]))


def _change_of_answers(a: Floats, b: Floats) -> tuple[float, float]:
    """A detector's few objects would be lost among the large logits of its background.

    So the change of the probabilities counts too, against the answers that tell something: those of the rarer kind, and
    those that are open. Scores near zero, which can double and mean the same, have no weight in this.
    """
    p, q = (1 + np.tanh(a / 2)) / 2, (1 + np.tanh(b / 2)) / 2
    change = p - q
    rarer = min(np.vdot(p, p), np.vdot(1 - p, 1 - p))
    openness = 4 * np.maximum(p * (1 - p), q * (1 - q)).sum()
    # Near one half, a logit moves four times as far as its probability.
    return float(np.vdot(change, change)), float(rarer + (_DECIDED / 4) ** 2 * max(openness, 1))


def from_probabilities(a: Floats, b: Floats) -> Comparable:
    """What has come out of a Sigmoid, unless it has been scaled since."""
    if not all(((x >= 0) & (x <= 1)).all() for x in (a, b)):
        return Comparable(a, b)
    a, b = (x.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY) for x in (a, b))
    return log_odds(np.log(a / (1 - a)), np.log(b / (1 - b)))
