"""MNN's If and While, and the subgraphs that they call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from graphopt.errors import Refusal
from graphopt.frontends.common.assembly import Assembly
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import as_scalar, cut, squeeze, unsqueeze
from graphopt.graph.ops.builder import builder, constant, declare
from graphopt.inference import Fact
from graphopt.inference.control import either
from graphopt.inference.sizes import fresh
from graphopt.mnn import tables as t
from graphopt.mnn.scope import Scope

_SCALAR = Fact((), "int32", t.MNN_DATA_FORMAT.NCHW)

Side = Callable[[], Sequence[Tensor]]
"""Computes the results of one branch."""

Step = Callable[[Tensor, Tensor, list[Tensor]], Sequence[Tensor]]
"""From the iteration, the condition and the carried values: the next condition, those values, and any to stack."""


class _Branch(NamedTuple):
    table: t.SubGraphProto
    captured: dict[Tensor, str]  # the outer tensors that it reads, and what it calls each
    facts: list[Fact]  # of its results


def open_assembly() -> Assembly:
    """That of the graph or subgraph which is being built."""
    return cast(Assembly, builder())


@dataclass
class Subgraphs:
    """Those of one model. The function that builds one may read any tensor of the graphs around it."""

    unique: Callable[[str], str]  # hands out names
    tables: list[t.SubGraphProto] = field(default_factory=list)

    def choose(self, name: str, condition: Tensor, then: Side, otherwise: Side) -> list[Tensor]:
        if condition.number is not None:
            return list((then if condition.number else otherwise)())
        first, second = both = self._add(f"{name}/then", then), self._add(f"{name}/else", otherwise)
        captured = list(first.captured | second.captured)
        passed = [[branch.captured[x] for branch in both if x in branch.captured] for x in captured]
        scopes = [Scope(branch.table) for branch in both]
        returned = [[scope.tensor_names[x] for x in scope.outputs()] for scope in scopes]
        main = t.IfParam(
            then_graph=first.table.name,
            else_graph=second.table.name,
            aliases_inputs=[t.StringVec(), *(t.StringVec(data=names) for names in passed)],
            aliases_outputs=[t.StringVec(data=list(pair)) for pair in zip(*returned, strict=True)],
        )
        return declare(t.OpType.If, [condition, *captured], main, list(map(either, first.facts, second.facts)))

    def repeat(
        self, name: str, count: Tensor, going: Tensor | None, start: Sequence[Tensor], step: Step
    ) -> list[Tensor]:
        """Gives the carried values, then the stacked ones, which need at least one iteration.

        Without `going`, it runs for `count` iterations whatever the step says.
        """
        # In float16 and on GPUs a body goes on seeing MNN's own iteration number as 0. So a carried value counts.
        initial = [*start, constant(0)]

        def build(_: Tensor, condition: Tensor, *variables: Tensor) -> list[Tensor]:
            *tensors, number = variables
            goes_on, *results = step(number, condition, tensors)
            if len(results) < len(start):
                raise Refusal(
                    f"its body has {len(results)} results, but needs {len(start)}: one for each loop variable"
                )
            following = number + 1
            rows = [_new_row(x, following) for x in results[len(start) :]]
            return [condition if going is None else as_scalar(goes_on), *results[: len(start)], following, *rows]

        # A length that the body changes is dynamic in it. That may change another, so repeat until none does.
        carried, varying = [x.fact._replace(value=None) for x in initial], set[tuple[int, int]]()
        while True:
            branch = self._add(f"{name}/body", build, [_SCALAR, _SCALAR, *carried])
            if not (changed := _changed_axes(carried, branch.facts[1:]) - varying):
                break
            varying |= changed
            carried = _with_dynamic_axes(carried, changed)

        iterations = count.elements[0] if going is None and count.elements else fresh()
        stacked = [
            fact._replace(dims=None if fact.dims is None else (iterations, 1, *fact.dims[1:]))
            for fact in branch.facts[1 + len(initial) :]
        ]
        inputs = [count, going or constant(1), *initial, *branch.captured]
        handed_on = [x.fact._replace(value=None) for x in branch.captured]
        facts = [*_with_dynamic_axes(carried, varying), *handed_on, *stacked]
        outputs = declare(t.OpType.While, inputs, t.WhileParam(body_graph=branch.table.name), facts)
        return [*outputs[: len(start)], *(squeeze(x, [1]) for x in outputs[len(outputs) - len(stacked) :])]

    def _add(self, name: str, build: Callable[..., Sequence[Tensor]], parameters: Sequence[Fact] = ()) -> _Branch:
        """A subgraph with parameters is the body of a loop."""
        outer, unique = open_assembly(), self.unique
        table = t.SubGraphProto(name=unique(name), tensors=[], nodes=[])
        with Assembly(Graph.of(Scope(table), outer.graph.program), unique) as assembly:
            assembly.node = outer.node
            given = [assembly.add_input(unique(f"{table.name}/input"), fact) for fact in parameters]
            returned = [assembly.place(x) for x in build(*given)]
            facts = [x.fact._replace(value=None) for x in returned]
            if given:  # MNN feeds each output of a loop's body to the next iteration, so it hands on what it captured
                returned[len(given) - 1 : len(given) - 1] = assembly.captured.values()
            assembly.finish(returned, [unique(f"{table.name}/output") for _ in returned], given)
        table.inputs = [x.index for x in (*given, *assembly.captured.values())]
        self.tables.append(table)
        return _Branch(table, {x: inner.name for x, inner in assembly.captured.items()}, facts)


def _new_row(x: Tensor, iterations_done: Tensor) -> Tensor:
    """`x` under an axis of 1, through a slice that depends on the iteration, so that MNN makes a new tensor.

    Otherwise all iterations give the same object, and in float16 or on a GPU the first is stacked for them all.
    """
    return cut(unsqueeze(x, [0]), 0, 0, iterations_done)


def _changed_axes(before: Sequence[Fact], after: Sequence[Fact]) -> set[tuple[int, int]]:
    """Each as the number of a carried value, and one of its axes."""
    changed = set()
    for number, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.dims is not None and new.dims is not None and old.rank != new.rank:
            raise Refusal("the rank of a loop variable changes between iterations")
        changed |= {
            (number, axis) for axis, size in enumerate(old.dims or ()) if not new.dims or new.dims[axis] != size
        }
    return changed


def _with_dynamic_axes(facts: Sequence[Fact], axes: set[tuple[int, int]]) -> list[Fact]:
    return [
        fact._replace(
            dims=fact.dims and tuple(fresh() if (number, at) in axes else n for at, n in enumerate(fact.dims))
        )
        for number, fact in enumerate(facts)
    ]
