"""What LiteRT's interpreter keeps between calls. The caller of the result keeps it instead.

Each piece is an input, and an output to feed to that input in the next call. The first call takes zeros: where a
variable starts at other values, its input and output hold the difference from them.
"""

from collections.abc import Callable, Hashable

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.common.control import open_assembly
from graphopt.graph.op_graph import Tensor
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.mnn.interface import next_state
from graphopt.text import some_names

_LARGEST_OFFSET = 64  # a difference from more would lose too many digits of a small value


class State:
    def __init__(self, program: Program, unique: Callable[[str], str]) -> None:
        self._program, self._unique = program, unique
        self.is_starting = False  # the graph that gives the variables their first values is being lowered
        self.first: dict[Hashable, Tensor] = {}
        self.changing: set[Hashable] = set()  # a variable that has a first value, and is not here, is a constant
        self._inputs: dict[Hashable, Tensor] = {}
        self._current: dict[Hashable, Tensor] = {}
        self.pairs: dict[str, str] = {}  # the name of each input, and that of its output

    def read(self, key: Hashable, name: str, fact: Fact) -> Tensor:
        """`fact` serves if the variable has no first value."""
        if self.is_starting:
            return self.first[key]
        self._refuse_in_subgraph()
        if key not in self._current:
            if (first := self.first.get(key)) is not None:
                fact = Fact(first.shape, first.dtype)
            self._inputs[key] = x = open_assembly().add_input(self._unique(name), fact)
            self.pairs[x.name] = self._unique(next_state(x.name))
            self._current[key] = x + self._offset(key)
        return self._current[key]

    def write(self, key: Hashable, x: Tensor) -> None:
        self._refuse_in_subgraph()
        if self.is_starting and not x.is_constant:
            raise Refusal("the first value of its variable is not constant")
        if key in self._inputs and not _may_match(x, self._inputs[key]):
            raise Refusal("it changes the shape of its variable")
        (self.first if self.is_starting else self._current)[key] = x

    @property
    def inputs(self) -> list[Tensor]:
        return list(self._inputs.values())

    def outputs(self) -> dict[str, Tensor]:
        ends = (self._current[key] - self._offset(key) for key in self._inputs)
        return dict(zip(self.pairs.values(), ends, strict=True))

    def notes(self) -> list[str]:
        advice = "Feed zeros in the first call, and in each later one the last call's output of that name with '_next'"
        return (
            [f"The model keeps state, which is now in the inputs {some_names(list(self.pairs), 8)}. {advice}"]
            if self.pairs
            else []
        )

    def _offset(self, key: Hashable) -> Tensor | int:
        first = self.first.get(key)
        if first is None or not first.array.any():
            return 0
        if np.abs(first.array).max() > _LARGEST_OFFSET or np.isnan(first.array).any():
            raise Refusal(f"its variable starts at values beyond {_LARGEST_OFFSET}")
        return first

    def _refuse_in_subgraph(self) -> None:
        if open_assembly().graph is not self._program.graphs[0]:
            raise Refusal("it keeps state inside an IF or a WHILE")


def _may_match(a: Tensor, b: Tensor) -> bool:
    return a.rank == b.rank and all(m == n for m, n in zip(a.dims, b.dims, strict=True) if type(m) is type(n) is int)
