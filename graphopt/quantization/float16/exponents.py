"""Exponents that are not yet chosen, and the linear equations between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graphopt.mnn.values import Array
from graphopt.storage.stream import Progress

Exponent = dict[int, float]
"""A sum of unknowns, each with its coefficient. An empty one is 0."""

_CHOICES = np.array(sorted(range(-40, 41), key=abs), np.float64)
_MOST_SWEEPS = 20


class Cost(NamedTuple):
    exponent: Exponent
    of: Callable[[Array], Array]


def combined(*parts: tuple[float, Exponent]) -> Exponent:
    """The sum of each exponent times its factor."""
    total: Exponent = defaultdict(float)
    for factor, exponent in parts:
        for unknown, coefficient in exponent.items():
            total[unknown] += factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if abs(coefficient) > 1e-9}


class Unknowns:
    def __init__(self) -> None:
        self._is_costly: list[bool] = []
        self._solved: dict[int, Exponent] = {}
        self._values: defaultdict[int, float] = defaultdict(float)

    def new(self, *, is_costly: bool = False) -> Exponent:
        """One that is costly changes only where the others cannot help."""
        self._is_costly.append(is_costly)
        return {len(self._is_costly) - 1: 1.0}

    def equate(self, a: Exponent, b: Exponent) -> None:
        if difference := self._reduced(combined((1, a), (-1, b))):
            # The one with the least coefficient is a whole number if the others are, so that each factor is exact.
            unknown = max(difference, key=lambda each: (-abs(difference[each]), not self._is_costly[each], each))
            coefficient = difference.pop(unknown)
            self._solved[unknown] = combined((-1 / coefficient, difference))

    def _reduced(self, exponent: Exponent) -> Exponent:
        """In the unknowns that are still free."""
        while not self._solved.keys().isdisjoint(exponent):
            exponent = combined(*((k, self._solved.get(unknown, {unknown: 1})) for unknown, k in exponent.items()))
        return exponent

    def value(self, exponent: Exponent) -> float:
        return sum(coefficient * self._values[unknown] for unknown, coefficient in self._reduced(exponent).items())

    def choose(self, costs: Iterable[Cost], price: Callable[[Array], Array], progress: Progress | None) -> None:
        """For the least cost, one unknown at a time. Each also pays the `price` of its own value."""
        touching = defaultdict(list)
        for cost in costs:
            reduced = cost._replace(exponent=self._reduced(cost.exponent))
            for unknown in reduced.exponent:
                touching[unknown].append(reduced)
        unsettled = set(touching)  # the rest are at their best, until one that shares a cost with them moves
        for free in ([unknown for unknown in touching if not self._is_costly[unknown]], list(touching)):
            for _ in range(_MOST_SWEEPS):
                for unknown in filter(unsettled.__contains__, free):
                    if self._improve(unknown, touching[unknown], price):
                        unsettled.update(other for cost in touching[unknown] for other in cost.exponent)
                    unsettled.remove(unknown)
                    if progress:
                        progress("Choosing powers of two", len(touching) - len(unsettled), len(touching))

    def _improve(self, unknown: int, costs: Sequence[Cost], price: Callable[[Array], Array]) -> bool:
        old = self._values[unknown]
        totals = price(_CHOICES) + sum(
            cost.of(self.value(cost.exponent) + cost.exponent[unknown] * (_CHOICES - old)) for cost in costs
        )
        self._values[unknown] = float(_CHOICES[np.argmin(totals)])
        return self._values[unknown] != old
