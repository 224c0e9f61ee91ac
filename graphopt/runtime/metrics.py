"""How far one output is from another, over any number of samples."""

import math
import operator
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt.runtime.logits import (
    MASKED_LOGIT,
    MASKED_SCORE,
    Comparable,
    Floats,
    centered,
    from_probabilities,
    log_odds,
    rows_of,
    unmasked,
)
from graphopt.runtime.options import cosine_distance_at
from graphopt.runtime.tails import Reading

_SOUNDS_LIKE_CLASSES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)
_SOUNDS_OTHERWISE = re.compile("box|loc|point|landmark|hidden|state|embed|feat|pool|wav|audio", re.IGNORECASE)
_DENSE_LAYERS = {"Gemm", "MatMul", "Convolution", "InnerProduct"}
_NEVER_CLASSES = {"LayerNorm", "LayerNormalization", "Sigmoid", "Tanh", "TanH"}
# Runtimes compute these to a few of float32's steps at 1, however near to 0 the result is.
_SATURATING = {"Sigmoid", "Tanh", "TanH", "Softmax"}
_STEPS_AT_ONE = 2.0**-21


def noise_floor(source: str) -> float:
    """The difference that means nothing in the values of an op of this type."""
    return _STEPS_AT_ONE if source in _SATURATING else 0.0


def sum_of_squares(values: NDArray[Any]) -> float:
    flat = values.ravel()
    with np.errstate(all="ignore"):
        total = float(np.einsum("i,i->", flat, flat))
        return total if math.isfinite(total) else float(np.square(flat, dtype=np.float64).sum())


@dataclass(frozen=True)
class RelativeError:
    """The relative L2 error, as sums of squares. Adding those of two parts gives that of the whole."""

    error: float = 0.0
    reference: float = 0.0

    @classmethod
    def of(cls, difference: NDArray[Any], reference: NDArray[Any]) -> "RelativeError":
        return cls(sum_of_squares(difference), sum_of_squares(reference))

    def __add__(self, other: "RelativeError") -> "RelativeError":
        return RelativeError(self.error + other.error, self.reference + other.reference)

    @property
    def l2(self) -> float:
        if not self.error:
            return 0.0
        return math.sqrt(self.error / self.reference) if self.reference else math.inf


_NO_ERROR = RelativeError()


class Distance:
    """Accumulates the difference between a reference output and a candidate's."""

    def __init__(
        self, name: str = "", source: str = "", noise: float = 0.0, *, metric: str = "l2", brief: bool = False
    ) -> None:
        """`source` is the type of the op that computed it. No difference up to `noise` counts against it.

        With `brief`, the figures for classes are left out unless the metric needs them.
        """
        self._name, self._source, self._noise, self._metric = name, source, noise, metric
        self._reading, self._counts_classes = Reading(name), metric == "top1" or not brief
        self._worst_above_noise = 0.0
        self.problem: str | None = None  # why the two cannot be measured against each other
        self.worst_relative_l2 = 0.0
        self.max_error = 0.0
        self.values = self.finite_values = 0
        self.lost_finite_values = False  # the candidate has NaN or infinity where the reference has a number
        # To rank samples by: the last one's error as it counts against the tolerance, and its relative L2.
        self.last_errors = 0.0, 0.0
        self.has_sure_classes = False  # top1 takes rows that only may be classes, if a model has no others
        self._sums = _Sums()
        self._divergence = 0.0

    @classmethod
    def of(cls, reading: Reading, source: str = "", *, metric: str = "l2", brief: bool = False) -> "Distance":
        distance = cls(reading.tensor, source, metric=metric, brief=brief)
        distance._reading = reading
        return distance

    @classmethod
    def between(cls, reference: NDArray[Any], candidate: NDArray[Any]) -> "Distance":
        distance = cls()
        distance.add(reference, candidate)
        return distance

    def add(self, reference: NDArray[Any], candidate: NDArray[Any]) -> None:
        self.last_errors = math.inf, math.inf
        if reference.shape != candidate.shape:
            self.problem = f"the shapes differ: {list(reference.shape)} and {list(candidate.shape)}"
            return
        self.values += reference.size
        with np.errstate(invalid="ignore", divide="ignore"):
            pair, rows = self._comparable(reference.astype(np.float64), candidate.astype(np.float64))
        a, b = pair.a, pair.b
        finite = np.isfinite(a) & np.isfinite(b)
        is_comparable, own = True, _Sums()
        if not finite.all():
            is_comparable = np.array_equal(a[~finite], b[~finite], equal_nan=True)
            if not is_comparable:
                self.lost_finite_values |= bool(np.isfinite(a[~finite]).any())
                side = "the other model" if self.lost_finite_values else "the reference"
                self.problem = f"NaN or infinity in different places, from {side}"
            a, b = a[finite], b[finite]
        elif reference.dtype.kind == "f" and self._counts_classes and (rows := rows or self._class_rows(a, b)):
            own = self._add_classes(*rows)
        error, squared_a = a - b, sum_of_squares(a)
        own = replace(
            own,
            whole=RelativeError(sum_of_squares(error), max(squared_a, pair.least_size)),
            undecided=RelativeError(*pair.undecided),
            products=(squared_a, float(np.vdot(b, b)), float(np.vdot(a, b))),
        )
        self.worst_relative_l2 = max(self.worst_relative_l2, own.l2)
        largest = float(np.abs(error).max(initial=0))
        self.max_error = max(self.max_error, largest)
        above_noise = own.by(self._metric) if largest > self._noise else 0.0
        self._worst_above_noise = max(self._worst_above_noise, above_noise)
        if is_comparable:
            self.last_errors = above_noise, own.l2
        self.finite_values += reference.size - finite.size + a.size if a.size else 0
        self._sums += own

    def _comparable(self, a: Floats, b: Floats) -> tuple[Comparable, tuple[Floats, Floats] | None]:
        """Also the rows of class scores, if the reading says that there are some."""
        _, meaning, axis = self._reading
        if meaning == "probabilities":
            return from_probabilities(a, b), None
        if meaning == "exponentials":
            a, b, meaning = np.log(a), np.log(b), "logits"
        if meaning == "log-odds":
            return log_odds(a, b), None
        if meaning == "values":
            return unmasked(a, b), None
        if meaning == "output" or not a.size or not -a.ndim <= axis < a.ndim or a.shape[axis] < 2:
            return Comparable(a, b), None
        a, b = rows_of(a, axis), rows_of(b, axis)
        self.has_sure_classes = True
        if meaning == "logits" and a.shape[1] == 2:  # which is the Sigmoid of the difference
            return log_odds(a[:, 1] - a[:, 0], b[:, 1] - b[:, 0]), (a, b)
        return centered(a, b, MASKED_LOGIT if meaning == "logits" else MASKED_SCORE), (a, b)

    def _class_rows(self, a: Floats, b: Floats) -> tuple[Floats, Floats] | None:
        """Only for what looks like class scores: probabilities, a telling name, or the rows of a dense layer."""
        shape = a.shape[:2] if a.shape[2:] == (1, 1) else a.shape
        if self._reading.meaning != "output" or not 1 <= len(shape) <= 3 or shape[-1] < 2 or not a.size:
            return None
        a, b = a.reshape(-1, shape[-1]), b.reshape(-1, shape[-1])
        are_probabilities = bool(a.min() >= 0 and np.allclose(a.sum(-1), 1, atol=1e-2))
        is_named = _SOUNDS_LIKE_CLASSES.search(self._name) and self._source != "Sigmoid"
        # Four numbers to a row are more often a box.
        is_possible = shape[-1] != 4 and not _SOUNDS_OTHERWISE.search(self._name)
        is_head = is_possible and len(shape) == 2 and self._source in _DENSE_LAYERS
        if len(shape) > 1 and (are_probabilities or is_named or is_head):
            self.has_sure_classes = True
        elif not (self._metric == "top1" and is_possible and self._source not in _NEVER_CLASSES):
            return None
        return (np.log(a.clip(1e-30)), np.log(b.clip(1e-30))) if are_probabilities else (a, b)

    def _add_classes(self, a: Floats, b: Floats) -> "_Sums":
        log_a, log_b = log_softmax(a), log_softmax(b)
        self._divergence += float(np.vdot(np.exp(log_a), log_a - log_b))
        return _Sums(rows=len(a), changed_rows=int((a.argmax(-1) != b.argmax(-1)).sum()))

    @property
    def relative_l2(self) -> float:
        return self._sums.l2

    @property
    def cosine(self) -> float | None:
        return self._sums.cosine

    @property
    def top1_agreement(self) -> float | None:
        rows = self._sums.rows
        return (rows - self._sums.changed_rows) / rows if rows else None

    @property
    def kl_divergence(self) -> float | None:
        return max(0.0, self._divergence / self._sums.rows) if self._sums.rows else None

    def error(self, *, pooled: bool) -> float:
        """By the metric: that of the worst sample, or else of all together."""
        if self.problem:
            return math.inf
        return self._sums.by(self._metric) if pooled and self._worst_above_noise else self._worst_above_noise

    def is_within(self, tolerance: float, *, pooled: bool = False) -> bool:
        return self.problem is None and self.error(pooled=pooled) <= tolerance


@dataclass(frozen=True)
class _Sums:
    """What each metric is worked out from. Adding those of two samples gives those of both."""

    whole: RelativeError = _NO_ERROR
    undecided: RelativeError = _NO_ERROR  # see `Comparable`
    products: tuple[float, ...] = (0.0, 0.0, 0.0)  # a·a, b·b and a·b
    rows: int = 0
    changed_rows: int = 0

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.whole + other.whole,
            self.undecided + other.undecided,
            tuple(map(operator.add, self.products, other.products)),
            self.rows + other.rows,
            self.changed_rows + other.changed_rows,
        )

    @property
    def l2(self) -> float:
        return max(self.whole.l2, self.undecided.l2)

    @property
    def cosine(self) -> float | None:
        squared_a, squared_b, dot = self.products
        lengths = math.sqrt(squared_a) * math.sqrt(squared_b)
        return min(1.0, dot / lengths) if lengths else None

    def by(self, metric: str) -> float:
        if metric == "top1":
            return self.changed_rows / max(self.rows, 1)
        if metric == "cosine" and self.whole.error:
            return max(1 - (self.cosine or 0), cosine_distance_at(self.undecided.l2))
        return self.l2


def log_softmax(x: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = x - x.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
