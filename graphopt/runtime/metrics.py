"""How far one output is from another, over any number of samples."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SOUNDS_LIKE_CLASSES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)
_SOUNDS_OTHERWISE = re.compile("box|loc|point|landmark|hidden|state|embed|feat|pool|wav|audio", re.IGNORECASE)
_DENSE_LAYERS = {"Gemm", "MatMul", "Convolution", "InnerProduct"}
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


class Distance:
    """Accumulates the difference between a reference output and a candidate's."""

    def __init__(self, name: str = "", source: str = "", noise: float = 0.0) -> None:
        """`source` is the type of the op that computed it. No difference up to `noise` counts against it."""
        self._name, self._source, self._noise = name, source, noise
        self._worst_above_noise = 0.0
        self.problem: str | None = None  # why the two cannot be measured against each other
        self.worst_relative_l2 = 0.0
        self.max_error = 0.0
        self.values = self.finite_values = 0
        self.lost_finite_values = False  # the candidate has NaN or infinity where the reference has a number
        # To rank samples by: the last one's error as it counts against the tolerance, and as it is.
        self.last_errors = 0.0, 0.0
        self._error = RelativeError()
        self._squared_b = self._dot = 0.0
        self._rows = self._agreeing_rows = 0
        self._divergence = 0.0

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
        a, b = reference.astype(np.float64), candidate.astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        is_comparable = True
        if not finite.all():
            is_comparable = np.array_equal(a[~finite], b[~finite], equal_nan=True)
            if not is_comparable:
                self.problem = "NaN or infinity in different places"
                self.lost_finite_values |= bool(np.isfinite(a[~finite]).any())
            a, b = a[finite], b[finite]
        elif reference.dtype.kind == "f":
            self._add_classes(a, b)
        error = a - b
        own = RelativeError.of(error, a)
        self.worst_relative_l2 = max(self.worst_relative_l2, own.l2)
        largest = float(np.abs(error).max(initial=0))
        self.max_error = max(self.max_error, largest)
        above_noise = own.l2 if largest > self._noise else 0.0
        self._worst_above_noise = max(self._worst_above_noise, above_noise)
        if is_comparable:
            self.last_errors = above_noise, own.l2
        self.finite_values += a.size
        self._error += own
        self._squared_b += float(np.vdot(b, b))
        self._dot += float(np.vdot(a, b))

    def _add_classes(self, a: NDArray[np.float64], b: NDArray[np.float64]) -> None:
        """Only for what looks like class scores: probabilities, a telling name, or the rows of a dense layer."""
        shape = a.shape[:2] if a.shape[2:] == (1, 1) else a.shape
        if not 2 <= len(shape) <= 3 or shape[-1] < 2 or not a.size:
            return
        a, b = a.reshape(-1, shape[-1]), b.reshape(-1, shape[-1])
        are_probabilities = bool(a.min() >= 0 and np.allclose(a.sum(-1), 1, atol=1e-2))
        is_named = _SOUNDS_LIKE_CLASSES.search(self._name) and self._source != "Sigmoid"
        # Four numbers to a row are more often a box.
        is_head = len(shape) == 2 and shape[1] != 4 and self._source in _DENSE_LAYERS
        if are_probabilities or is_named or (is_head and not _SOUNDS_OTHERWISE.search(self._name)):
            log_a, log_b = (log_softmax(np.log(x.clip(1e-30)) if are_probabilities else x) for x in (a, b))
            self._divergence += float(np.vdot(np.exp(log_a), log_a - log_b))
            self._agreeing_rows += int((a.argmax(-1) == b.argmax(-1)).sum())
            self._rows += len(a)

    @property
    def relative_l2(self) -> float:
        return self._error.l2

    @property
    def cosine(self) -> float | None:
        lengths = math.sqrt(self._error.reference) * math.sqrt(self._squared_b)
        return min(1.0, self._dot / lengths) if lengths else None

    @property
    def top1_agreement(self) -> float | None:
        return self._agreeing_rows / self._rows if self._rows else None

    @property
    def kl_divergence(self) -> float | None:
        return max(0.0, self._divergence / self._rows) if self._rows else None

    def is_within(self, tolerance: float, *, pooled: bool = False) -> bool:
        """On each sample, or else on all together."""
        error = self.relative_l2 if pooled and self._worst_above_noise else self._worst_above_noise
        return self.problem is None and error <= tolerance


def log_softmax(x: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = x - x.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
