"""Run a model on samples that it may refuse."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from graphopt.errors import OptionError, RunError, TimeLimitError
from graphopt.options import Shapes
from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.adjustments import Adjustment, adjustments


class Trial:
    def __init__(self, model: Runnable, runtime: Runtime) -> None:
        self._model, self._runtime, self._is_loaded = model, runtime, False
        self.first_failure: str | None = None

    def run(self, sample: Arrays) -> Outputs | None:
        if not self._is_loaded:
            self._runtime.load(self._model)
            self._is_loaded = True
        try:
            return self._runtime.run(sample)
        except TimeLimitError:
            raise
        except RunError as error:
            # Only onnxruntime is to be trusted after a failure.
            self._is_loaded = self._model.engine == "onnx" and self._runtime.is_alive
            self._note(str(error))
            return None

    def search(self, guesses: Iterable[Shapes], make: Callable[[Shapes], Arrays]) -> tuple[Shapes, Adjustment] | None:
        """The first sizes and values on which the model runs, and gives finite outputs, the same each time."""
        refused: list[tuple[Shapes, Arrays]] = []
        for shapes, sample in self._samples(guesses, make):
            if (outputs := self.run(sample)) is not None:
                return self._adjusted(shapes, sample, outputs)
            refused = refused or [(shapes, sample)]
        # No size will do, so it may be the values that it refuses.
        return self._adjusted(*refused[0], None) if refused else None

    def suits(self, sample: Arrays) -> bool:
        return self._is_sound(sample, self.run(sample))

    def _samples(self, guesses: Iterable[Shapes], make: Callable[[Shapes], Arrays]) -> Iterator[tuple[Shapes, Arrays]]:
        for shapes in guesses:
            try:
                yield shapes, make(shapes)
            except OptionError as error:  # too large
                self._note(str(error))

    def _adjusted(self, shapes: Shapes, sample: Arrays, outputs: Outputs | None) -> tuple[Shapes, Adjustment] | None:
        for adjustment in adjustments(sample, self._model.inputs):
            adjusted = adjustment.of(sample)
            first = self.run(adjusted) if adjustment.names else outputs
            if self._is_sound(adjusted, first):
                return shapes, adjustment
        return None

    def _is_sound(self, sample: Arrays, first: Outputs | None) -> bool:
        if first is None:
            return False
        if not all(np.isfinite(array).all() for array in first.values()):
            self._note(f"{self._model.name} gives NaN or infinity")
            return False
        second = self.run(sample)
        if second is None or not all(np.array_equal(first[name], second[name]) for name in first):
            self._note(f"{self._model.name} gives another answer each time")
            return False
        return True

    def _note(self, failure: str) -> None:
        self.first_failure = self.first_failure or failure
