"""A row of the table of MNN's known bugs.

The table is in two parts. releases.py has the bugs that a release has fixed, and is all that `externalize` loads.
devices.py has those that the newest release still has, and needs inference to spot them.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

from graphopt.compat.low_memory import Grouping, grouping_of
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.version import Release

UNRELEASED = Release(1000, 0, 0)  # later than any that can be asked for


class Bug(NamedTuple):
    """The texts make a sentence, "on WHERE, WHAT EFFECT", and a row of a table in docs/reference/devices.md."""

    what: str  # the op variant that goes wrong
    effect: str
    first: Release = UNRELEASED  # the first release that gets it right
    where: str = "older releases"  # the back ends, cores and modes
    code: str = "min-runtime"  # of the finding in `check`
    instead: str | None = None  # what graphopt writes instead, if a safe variant is known
    is_legalized: bool = False  # whether `optimize` writes that in any model; passes/legalize/ has the rewrite
    # How to spot it: by the op's type, and then by a test of the op and its Site. With no types, `check` cannot.
    types: Collection[OpType] = ()
    is_in: Callable[[Op, Any], object] = lambda op, site: True
    is_in_tie: Callable[[Any], object] | None = None  # a test of an LLM folder's `tie_embeddings`, as a dict


class Site:
    """A graph, with what a test needs to know of an op's surroundings."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @cached_property
    def int8_convolutions(self) -> set[Op]:
        return int8_convolutions(self.scope)

    @cached_property
    def _producers(self) -> dict[int, Op]:
        return {tensor: op for op in self.scope.ops for tensor in op.outputs}

    def producer(self, tensor: int) -> Op | None:
        return self._producers.get(tensor)

    def source(self, op: Op, position: int) -> Op | None:
        inputs = op.inputs
        return self.producer(inputs[position]) if position < len(inputs) else None


def with_integers(test: Callable[[Grouping], object]) -> Callable[[Op, Site], object]:
    """A test of ops that is true of a plain Convolution whose integer weights pass `test`."""
    return lambda op, site: (grouping := grouping_of(op)) and op not in site.int8_convolutions and test(grouping)


def by_op_type(bugs: Collection[Bug]) -> dict[OpType, list[Bug]]:
    return {kind: [bug for bug in bugs if kind in bug.types] for bug in bugs for kind in bug.types}
