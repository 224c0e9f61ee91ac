"""Token ids that are spread like those of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from graphopt.mnn.values import Array

# For each kind, how steeply a token's frequency falls with its rank. In text the power is about 1.
_STEEPNESS = 0.95, 1.1, 1.0


@dataclass(frozen=True)
class Vocabulary:
    rankings: Sequence[Array]  # each has all the ids, from the one that it takes for the most frequent
    first: int | None = None  # the token that starts each text
    last: int | None = None

    def sentence(self, random: Generator, kind: int, length: int) -> Array:
        ids = np.searchsorted(self._cumulative[kind], random.random(length))
        if length > 2:
            ids[0] = ids[0] if self.first is None else self.first
            ids[-1] = ids[-1] if self.last is None else self.last
        return ids

    @cached_property
    def _cumulative(self) -> list[Array]:
        """For each kind, Zipf's law by each ranking in equal shares, since none is right for all models."""
        kinds = []
        for steepness in _STEEPNESS:
            weights = np.zeros(len(self.rankings[0]))
            for ranking in self.rankings:
                weights[ranking] += (np.arange(len(ranking)) + 3.0) ** -steepness
            weights[[token for token in (self.first, self.last) if token is not None]] = 0
            total = weights.cumsum()
            kinds.append(total / total[-1])
        return kinds
