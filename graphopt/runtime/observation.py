"""Run a model, and read its inner tensors."""

import math
from collections.abc import Iterable, Iterator, Sequence

from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import calibration_target

_TENSORS_PER_RUN, _RUNS_OF_A_DEEP_MODEL = 96, 8


def observe(model: Runnable, tensors: Iterable[str], samples: Iterable[Arrays]) -> Iterator[Outputs]:
    """The tensors on each sample, with the model's inputs."""
    given = {port.name: port.layout for port in model.inputs}
    with Runtime() as runtime:
        inner = [name for name in tensors if name not in given]
        runtime.load(model.giving(inner or model.outputs).on(calibration_target()))
        for sample in samples:
            outputs = runtime.run(sample)
            outputs.update(sample)
            outputs.layouts |= given
            yield outputs


def batch_size(tensors: int) -> int:
    """A run holds all the tensors that are observed. A very deep model has larger batches, not ever more of them."""
    return max(_TENSORS_PER_RUN, math.ceil(tensors / _RUNS_OF_A_DEEP_MODEL))


def in_batches(tensors: Sequence[str]) -> list[Sequence[str]]:
    size = batch_size(len(tensors))
    return [tensors[start : start + size] for start in range(0, len(tensors), size)]
