"""What a pass works on: a loaded model, and its op graphs."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

from graphopt.mnn.document import Document
from graphopt.mnn.records import segments
from graphopt.mnn.releases import DEFAULT_FLOOR
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Blob, IfParam, Op, WhileParam
from graphopt.storage.payload import Payload, same_bytes

if TYPE_CHECKING:
    from graphopt.graph.op_graph import Graph

T = TypeVar("T")


class Program:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.expected_error = 0.0  # of the lossy rewrites so far
        self.floor = DEFAULT_FLOOR  # no pass brings in a form that this release lacks
        self._helpers: dict[object, object] = {}

    @cached_property
    def graphs(self) -> list[Graph]:
        """The main graph, then the subgraphs. Built on first use: networkx is slow to import."""
        from graphopt.graph.facts import input_facts
        from graphopt.graph.op_graph import Graph

        all_scopes = scopes(self.document.net)
        aliases: defaultdict[str | None, set[str]] = defaultdict(set)
        for op in (op for scope in all_scopes for op in scope.ops):
            for name in subgraphs_called(op):
                aliases[name].update(_aliases(op))
        graphs = [Graph.of(scope, self, aliases[scope.name]) for scope in all_scopes]
        graphs[0].facts.start_from(input_facts(graphs[0].scope))  # what a subgraph declares of its inputs is not true
        return graphs

    def copy(self) -> Program:
        """The same model, to try something on. Weights are shared, and it is saved inline."""
        net, opaque = copy.deepcopy((self.document.net, self.document.opaque))
        twin = Program(Document(net, external=dict.fromkeys(opaque, True), opaque=opaque))
        twin.floor = self.floor
        return twin

    def helper(self, kind: Callable[[], T]) -> T:
        """The one object of its kind that all passes over this model share."""
        if kind not in self._helpers:
            self._helpers[kind] = kind()
        return cast(T, self._helpers[kind])

    def is_also_a_constant(self, weights: Payload) -> bool:
        """Whether a Const held these very bytes when this was first asked, as a tied embedding table does."""
        return any(same_bytes(weights, other) for other in self._large_constants.get(weights.nbytes, ()))

    @cached_property
    def _large_constants(self) -> dict[int, list[Payload]]:
        by_size: dict[int, list[Payload]] = {}
        for op in (op for scope in scopes(self.document.net) for op in scope.ops if isinstance(op.main, Blob)):
            for segment in segments(op.main) if op.main else ():
                if segment.payload and segment.nbytes > 4096:
                    by_size.setdefault(segment.nbytes, []).append(segment.payload)
        return by_size

    def commit(self) -> None:
        """Put the edits of the graphs into the model's tables. The graphs are built anew when next needed."""
        graphs: list[Graph] = vars(self).get("graphs", [])
        if any(graph.is_edited for graph in graphs):
            for graph in graphs:
                graph.write_back()
            self.forget_graphs()

    def forget_graphs(self) -> None:
        vars(self).pop("graphs", None)


def subgraphs_called(op: Op) -> list[str]:
    match op.main:
        case IfParam(then_graph=first, else_graph=second) | WhileParam(body_graph=first, cond_graph=second):
            return [name for name in (first, second) if name]
    return []


def _aliases(op: Op) -> Iterator[str]:
    assert isinstance(op.main, IfParam | WhileParam)
    updates = op.main.aliases_updates if isinstance(op.main, WhileParam) else None
    for alias in (*(op.main.aliases_inputs or ()), *(op.main.aliases_outputs or ()), *(updates or ())):
        yield from [alias] if isinstance(alias, str) else alias.data or ()
