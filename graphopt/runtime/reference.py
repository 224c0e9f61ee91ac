"""The original model's outputs on some samples, to measure other versions of it against."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from graphopt.errors import RunError
from graphopt.runtime.judge import Judge, Score
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import calibration_target


@contextmanager
def loaded(model: Runnable) -> Iterator[Runtime]:
    with Runtime() as runtime:
        runtime.load(model.on(calibration_target()))
        yield runtime


class Reference:
    """The outputs are kept in memory. Each runtime given here must hold a model that is `giving(judge.outputs)`."""

    def __init__(self, runtime: Runtime, judge: Judge, samples: Sequence[Arrays]) -> None:
        self.judge, self._samples = judge, samples
        self._expected = [runtime.run(sample) for sample in samples]
        arrays = (array for outputs in self._expected for array in outputs.values())
        if not all((array < np.inf).all() for array in arrays):  # minus infinity is a mask
            raise RunError(
                f"{judge.model_name} gives NaN or infinity on a calibration sample, so no error can be measured"
            )
        judge.score((outputs, outputs) for outputs in self._expected[:1])  # a metric that cannot work fails early

    @classmethod
    def of(cls, model: Runnable, samples: Sequence[Arrays], judge: Judge | None = None) -> Self:
        """Without a judge, the error is the relative L2 of the model's own outputs."""
        judge = judge or Judge.at_outputs(model)
        with loaded(model.giving(judge.outputs)) as runtime:
            return cls(runtime, judge, samples)

    @property
    def varies(self) -> bool:
        """Whether any two samples give different outputs."""
        first, *others = self._expected
        return any(not np.array_equal(first[name], outputs[name]) for outputs in others for name in first)

    def score(self, runtime: Runtime, at_most: int | None = None) -> Score:
        """Over all the samples together, or `at_most` of them."""
        step = math.ceil(len(self._samples) / (at_most or len(self._samples)))
        return self.judge.score(zip(self._expected[::step], map(runtime.run, self._samples[::step]), strict=True))

    def error(self, runtime: Runtime, at_most: int | None = None) -> float:
        return self.score(runtime, at_most).error
