"""How far a result may be from its original, by what was done to it. It needs no NumPy."""

from typing import NamedTuple

from graphopt.runtime.options import EXACT_ERROR, Metric


class Expectation(NamedTuple):
    error: float = EXACT_ERROR  # relative L2
    is_pooled: bool = False  # that error is of all samples together, as a search measures it
    metric: Metric | None = None  # that it was quantized by
    by_metric: float = 0.0  # the error to allow in that metric, if it was held to a budget

    def at_least(self, error: float) -> "Expectation":
        return self._replace(error=max(self.error, error))


EXACT = Expectation()
