"""Find the tensor at which one model starts to differ from another."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from graphopt.analysis.verify.blame import op_names
from graphopt.analysis.verify.measure import summary_of
from graphopt.analysis.verify.pair import Pair
from graphopt.errors import RunError
from graphopt.mnn.values import Array
from graphopt.runtime.metrics import Distance
from graphopt.runtime.process import Arrays

# Each iteration of a search loads both models again, and holds this many tensors.
_TENSORS_PER_RUN = 64


class TensorError(NamedTuple):
    name: str
    op: str | None  # that computes it
    shape: list[int]
    peak: float  # in the reference
    error: float | None  # relative L2
    problem: str | None


def first_difference(pair: Pair, sample: Arrays, tolerance: float, has_new_non_finite: bool) -> str | None:
    """The tensor at which NaN or infinity began, or else the first that is outside the tolerance."""
    with suppress(RunError):  # the verdict stands without this detail
        if has_new_non_finite and (name := _first_non_finite(pair, sample)):
            return name
        for name, expected, found in _shared_tensors(pair, sample):
            if not Distance.between(expected, found).is_within(tolerance):
                return name
    return None


def errors_along(pair: Pair, sample: Arrays) -> list[TensorError]:
    ops, errors = op_names(pair), []
    for name, expected, found in _shared_tensors(pair, sample):
        summary = summary_of(name, Distance.between(expected, found), math.inf, pooled=False)
        peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        errors.append(
            TensorError(name, ops.get(name), list(expected.shape), peak, summary.relative_l2, summary.problem)
        )
    return errors


def _first_non_finite(pair: Pair, sample: Arrays) -> str | None:
    """Where the NaN or infinity in the candidate's outputs began. A mask may turn infinite earlier, and do no harm."""
    non_finite: dict[str, None] = {}
    for name, expected, found in _shared_tensors(pair, sample):
        if expected.shape == found.shape and (np.isfinite(expected) & ~np.isfinite(found)).any():
            non_finite[name] = None
            if name in pair.outputs or np.isnan(found[np.isfinite(expected)]).any():
                break
    culprit = next(reversed(non_finite), None)
    while culprit and (cause := next((name for name in pair.reference.operands[culprit] if name in non_finite), None)):
        del non_finite[culprit]
        culprit = cause
    return culprit


def _shared_tensors(pair: Pair, sample: Arrays) -> Iterator[tuple[str, Array, Array]]:
    """The tensors that both models compute, in the reference's order, with the value of each in both."""
    in_candidate = set(map(pair.old_name, pair.candidate.operands))
    names = [name for name in pair.reference.operands if name in in_candidate]
    for start in range(0, len(names), _TENSORS_PER_RUN):
        batch = names[start : start + _TENSORS_PER_RUN]
        pair.load(batch)
        expected, found = pair.run(sample)
        for name in batch:
            a, b = expected[name], found[name]
            in_other_layout = a.shape != b.shape and a.size == b.size and name not in pair.outputs
            if not in_other_layout:
                yield name, a, b
