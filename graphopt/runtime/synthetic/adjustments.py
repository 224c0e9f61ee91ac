"""Other values to try, for a model that fails on the first or answers with NaN."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.runtime.process import Arrays
from graphopt.runtime.synthetic.roles import MOST_SETTINGS
from graphopt.text import some_names


class Adjustment(NamedTuple):
    words: str = ""  # for the end of a description
    names: Sequence[str] = ()
    change: Callable[[str, Array], Any] = lambda _, x: x

    @property
    def is_of_range(self) -> bool:
        return self.words.startswith(" from")

    def of(self, sample: Arrays) -> Arrays:
        return sample | {name: np.asarray(self.change(name, sample[name]), sample[name].dtype) for name in self.names}


def adjustments(sample: Arrays, ports: Sequence[Port]) -> Iterator[Adjustment]:
    """From those that tell the most about a model. The first changes nothing."""
    floats = [port.name for port in ports if port.dtype == "float32"]
    settings = [name for name in floats if sample[name].size <= MOST_SETTINGS]
    integers = [port.name for port in ports if port.dtype == "int32" and not port.table_rows]

    def fraction(x: Array) -> Any:
        return 0.5 + 0.45 * np.tanh(x)

    def single_one(chosen: str, place: int) -> Callable[[str, Array], Any]:
        return lambda name, x: (np.arange(x.size) == place).reshape(x.shape) * (name == chosen)

    yield Adjustment()
    if floats:
        yield Adjustment(" from 0 to 1", floats, lambda _, x: fraction(x))
        yield Adjustment(" from 1 to 2", floats, lambda _, x: 1 + fraction(x))
        yield Adjustment(" from 0 to 0.01", floats, lambda _, x: fraction(x) / 100)
    if integers:
        yield Adjustment(", and zeros for integers", integers, lambda _, x: np.zeros_like(x))
    if settings:  # a voice repeats itself only at a noise of 0, but needs a speed of 1
        for name in settings:
            for place in range(sample[name].size):
                yield Adjustment(f", and zeros and a 1 for {some_names(settings)}", settings, single_one(name, place))
        yield Adjustment(f", and zeros for {some_names(settings)}", settings, lambda _, x: np.zeros_like(x))
