"""Turn the outputs of two versions of a model into one error, by the metric that the user chose."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from graphopt.errors import OptionError, option
from graphopt.runtime.metrics import Distance
from graphopt.runtime.options import Metric, MetricFunction, metric_name
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable


class Score(NamedTuple):
    """Of the worst output. 0 is perfect, and infinity means that the two cannot be compared."""

    error: float  # by the metric
    l2: float  # the relative L2 error, which is smooth enough to rank small changes by


@dataclass(frozen=True)
class Judge:
    metric: Metric
    model_name: str
    sources: dict[str, str]  # for each of the model's outputs, the type of the op that computes it

    @classmethod
    def of(cls, original: Runnable, metric: Metric | None = None) -> Self:
        return cls.at_outputs(original, metric)

    @classmethod
    def at_outputs(cls, original: Runnable, metric: Metric | None = None) -> Self:
        sources = {name: original.sources.get(name, "") for name in original.outputs}
        return cls(metric or "l2", original.name, sources)

    @property
    def outputs(self) -> list[str]:
        """The tensors to ask each version for."""
        return list(self.sources)

    @property
    def description(self) -> str:
        return metric_name(self.metric)

    def score(self, runs: Iterable[tuple[Arrays, Arrays]]) -> Score:
        """Over all the samples together. Each run has the original's `outputs`, and then the other version's."""
        distances = {name: Distance(name, source) for name, source in self.sources.items()}
        called = []
        for expected, actual in runs:
            for name, distance in distances.items():
                distance.add(expected[name], actual[name])
                if distance.problem:
                    return Score(math.inf, math.inf)
            if callable(self.metric):
                called.append(error_by(self.metric, expected, actual))
        l2 = max(distance.relative_l2 for distance in distances.values())
        if self.metric == "cosine":
            return Score(max(1 - (distance.cosine or 0) for distance in distances.values()), l2)
        if self.metric == "top1":
            shares = [1 - each.top1_agreement for each in distances.values() if each.top1_agreement is not None]
            if not shares:
                raise OptionError(f"{option('metric')} top1 needs class scores, and {self.model_name} gives none")
            return Score(max(shares), l2)
        return Score(float(np.mean(called)) if called else l2, l2)


def error_by(function: MetricFunction, expected: Arrays, actual: Arrays) -> float:
    """The function gets copies, since the original's outputs are used again."""
    arguments = ({name: array.copy() for name, array in outputs.items()} for outputs in (expected, actual))
    try:
        error = function(*arguments)
    except Exception as cause:
        raise OptionError(f"the function in {option('metric')} raised {type(cause).__name__}: {cause}") from cause
    if not (isinstance(error, int | float | np.number | np.bool_) and error >= 0):
        raise OptionError(f"the function in {option('metric')} must return an error of 0 or more, not {error!r:.60}")
    return float(error)
