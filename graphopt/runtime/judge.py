"""Turn the outputs of two versions of a model into one error, by the metric that the user chose."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from graphopt.errors import OptionError, option
from graphopt.mnn.model_file import read_net
from graphopt.runtime.metrics import Distance
from graphopt.runtime.options import Metric, MetricFunction, metric_name
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.tails import Reading, Tail, in_words, tails_of
from graphopt.storage.source import SourceFile
from graphopt.text import some_names

_ROUNDING = 1e-5  # by which 1 - cosine, worked out in float32, may fall below 0


class Score(NamedTuple):
    """Of the worst output. 0 is perfect, and infinity means that the two cannot be compared."""

    error: float  # by the metric
    l2: float  # the relative L2 error, which is smooth enough to rank small changes by


@dataclass(frozen=True)
class Judge:
    metric: Metric
    model_name: str
    sources: Mapping[str, str]  # for each of the model's outputs, the type of the op that computes it
    tails: Mapping[str, Tail]  # of the outputs that are measured before one

    @classmethod
    def of(cls, original: Runnable, metric: Metric | None = None) -> Self:
        """One that measures before the model's tails."""
        tails = tails_of(read_net(SourceFile(original.path)))
        found = {name: tails[name] for name in original.outputs if name in tails}
        return replace(cls.at_outputs(original, metric), tails=found)

    @classmethod
    def at_outputs(cls, original: Runnable, metric: Metric | None = None) -> Self:
        sources = {name: original.sources.get(name, "") for name in original.outputs}
        return cls(metric or "l2", original.name, sources, {})

    def readings_of(self, output: str) -> Sequence[Reading]:
        return self.tails[output].readings if output in self.tails else [Reading(output)]

    @property
    def readings(self) -> list[Reading]:
        return list(dict.fromkeys(reading for output in self.sources for reading in self.readings_of(output)))

    @property
    def outputs(self) -> list[str]:
        """The tensors to ask each version for."""
        for_the_function = self.sources if callable(self.metric) else ()
        return list(dict.fromkeys([*(reading.tensor for reading in self.readings), *for_the_function]))

    @property
    def description(self) -> str:
        is_before = self.tails and not callable(self.metric)
        return metric_name(self.metric) + (f" before {in_words(self.tails.values())}" if is_before else "")

    def score(self, runs: Iterable[tuple[Arrays, Arrays]]) -> Score:
        """Over all the samples together. Each run has the original's `outputs`, and then the other version's."""
        metric = "l2" if callable(self.metric) else self.metric
        distances = {
            reading: Distance.of(reading, self.sources.get(reading.tensor, ""), metric=metric, brief=True)
            for reading in self.readings
        }
        called = []
        for expected, actual in runs:
            for reading, distance in distances.items():
                distance.add(expected[reading.tensor], actual[reading.tensor])
            if callable(self.metric):  # which may well take outputs of different shapes
                called.append(self.call(self.metric, expected, actual))
            elif any(distance.problem for distance in distances.values()):
                break
        l2 = max(math.inf if distance.problem else distance.relative_l2 for distance in distances.values())
        if called:
            return Score(sum(called) / len(called), l2)
        return Score(max(distances[reading].error(pooled=True) for reading in self.counted(distances)), l2)

    def counted(self, distances: Mapping[Reading, Distance]) -> list[Reading]:
        """The readings that the metric applies to. For top1 those are the ones with classes."""
        if self.metric != "top1":
            return list(distances)
        broken = [reading for reading, distance in distances.items() if distance.problem]
        with_rows = [reading for reading, distance in distances.items() if distance.top1_agreement is not None]
        sure = [reading for reading in with_rows if distances[reading].has_sure_classes]
        possible = [reading for reading in with_rows if reading.tensor in self.sources]
        if not (broken or sure or possible):
            raise OptionError(
                f"{option('metric')} top1 needs scores for classes, and no output of {self.model_name} holds any "
                f"({some_names(list(self.sources))}); use l2 or cosine"
            )
        return broken + (sure or possible)

    def call(self, function: MetricFunction, expected: Arrays, actual: Arrays) -> float:
        """The function gets copies, since the original's outputs are used again."""
        arguments = [{name: outputs[name].copy() for name in self.sources} for outputs in (expected, actual)]
        try:
            error = function(*arguments)
        except Exception as cause:
            raise OptionError(f"{option('metric')}: {self.description} raised {cause!r:.200}") from cause
        if isinstance(error, np.ndarray) and error.size == 1:
            error = error.item()
        if isinstance(error, int | float | np.integer | np.floating | np.bool_):
            if error >= -_ROUNDING:
                return max(float(error), 0.0)
            if math.isnan(error) and not all(np.isfinite(array).all() for array in arguments[1].values()):
                return math.inf  # the fault is the model's
        raise OptionError(
            f"{option('metric')}: {self.description} must return one number, an error of 0 or more, not {error!r:.60}"
        )
