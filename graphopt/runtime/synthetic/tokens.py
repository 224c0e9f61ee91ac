"""Token ids that are spread like those of text."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from graphopt.mnn.values import Array

# For each kind, how steeply a token's frequency falls with its rank. In text the power is about 1.
_STEEPNESS = 0.9, 1.0, 1.1


@dataclass(frozen=True)
class Vocabulary:
    ranked: Array  # the ids, from the one that is likely the most frequent

    def sentence(self, random: Generator, kind: int, length: int) -> Array:
        weights = (np.arange(len(self.ranked)) + 3.0) ** -_STEEPNESS[kind]
        return random.choice(self.ranked, length, p=weights / weights.sum())
