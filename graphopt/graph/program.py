"""What a pass works on: a loaded model, and op graphs that are kept in step with its tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from graphopt.mnn.document import Document
from graphopt.mnn.records import segments
from graphopt.mnn.scope import Scope, scopes, subgraphs_called
from graphopt.mnn.tables import Blob, IfParam, Op, OpType, WhileParam
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME
from graphopt.mnn.weights import Weights
from graphopt.storage.content import sample
from graphopt.storage.payload import Payload, same_bytes
from graphopt.storage.spill import Spill

if TYPE_CHECKING:
    from graphopt.graph.inference import Context
    from graphopt.graph.op_graph import Graph


class Program:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.name, self.opaque = document.name, document.opaque
        # What rewrites may do.
        self.floor = DEFAULT_MIN_RUNTIME  # none brings in a form that this release lacks
        self.approximate = False  # whether float16 weights may be rounded again
        self.revision = 0  # grows whenever ops may have come or gone
        self._graphs: list[Graph] = []
        self._may_differ = True  # the tables, from the graphs

    @property
    def document(self) -> Document:
        """With every edit of the graphs in its tables."""
        for graph in self._graphs:
            graph.write_tables()
        return self._document

    @property
    def spill(self) -> Spill:
        return self._document.spill

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, then the subgraphs. Built on first use: networkx is slow to import."""
        from graphopt.graph.op_graph import Graph

        if self._may_differ:
            net, known = self.document.net, {graph.scope: graph for graph in self._graphs}
            for name in ("context", "_aliases"):
                vars(self).pop(name, None)
            self._graphs = [known[scope] if scope in known else Graph.of(scope, self) for scope in scopes(net)]
            self._may_differ = False
            for graph in known.values():
                graph.follow_tables()
                graph.forget_facts()
        return self._graphs

    @property
    def networkx_graphs(self) -> list[Graph]:
        """The same, as networkx graphs."""
        return self.graphs

    def tables_may_change(self) -> None:
        """For whoever edits the tables directly, or hands them out."""
        self._may_differ = True
        self.revision += 1

    def forget_values(self) -> None:
        for graph in self._graphs:
            graph.forget_facts()

    @contextmanager
    def rewriting(self) -> Iterator[list[Graph]]:
        """The graphs, for a pass to edit. Afterwards the tensors are numbered anew."""
        self.tables_may_change()
        yield self.graphs
        self.compact()
        self.tables_may_change()

    def compact(self) -> None:
        for graph in self._graphs:
            graph.compact()

    def copy(self) -> Program:
        twin = Program(self.document.copy())
        twin.floor = self.floor
        return twin

    @cached_property
    def context(self) -> Context:
        from graphopt.graph.inference import Context

        return Context.of(self._document.net)

    def read_by_name(self, scope: Scope) -> list[int]:
        """The tensors of a subgraph that its callers name."""
        names = self._aliases.get(scope.name)
        return [index for name, index in scope.tensor_indexes().items() if name in names] if names else []

    @cached_property
    def _aliases(self) -> dict[str | None, set[str]]:
        aliases: defaultdict[str | None, set[str]] = defaultdict(set)
        for op in (op for scope in scopes(self._document.net) for op in scope.ops):
            for name in subgraphs_called(op):
                aliases[name].update(_names_passed(op))
        return aliases

    def drop_uncalled_subgraphs(self) -> None:
        import networkx as nx

        net = self.document.net
        calls: nx.DiGraph[Scope] = nx.DiGraph()
        calls.add_nodes_from(all_scopes := scopes(net))
        by_name = {scope.name: scope for scope in all_scopes}
        for scope in all_scopes:
            if any(op.type == OpType.MoE for op in scope.ops):  # it finds its experts by a naming convention
                return
            names = (name for op in scope.ops for name in subgraphs_called(op))
            calls.add_edges_from((scope, by_name[name]) for name in names if name in by_name)
        called = nx.descendants(calls, all_scopes[0])
        net.subgraphs = [subgraph for subgraph in net.subgraphs or () if Scope(subgraph) in called] or None
        self.tables_may_change()

    def are_tied(self, weights: Weights) -> bool:
        """Whether they are an embedding table too: the LLM engine's, or a Const that held them when first asked."""
        data = segments(weights.table)[0].payload
        if data and data.nbytes in self._large_constants:
            candidates = self._large_constants[data.nbytes].get(sample(data), ())
            if any(same_bytes(data, other) for other in candidates):
                return True
        return self._document.is_token_table(weights)

    @cached_property
    def _large_constants(self) -> dict[int, dict[object, list[Payload]]]:
        found: dict[int, dict[object, list[Payload]]] = {}
        for op in (op for scope in scopes(self._document.net) for op in scope.ops):
            for segment in segments(op.main) if isinstance(op.main, Blob) else ():
                if segment.payload and segment.nbytes > 4096:
                    found.setdefault(segment.nbytes, {}).setdefault(sample(segment.payload), []).append(segment.payload)
        return found


def _names_passed(op: Op) -> Iterator[str]:
    assert isinstance(op.main, IfParam | WhileParam)
    updates = op.main.aliases_updates if isinstance(op.main, WhileParam) else None
    for alias in (*(op.main.aliases_inputs or ()), *(op.main.aliases_outputs or ()), *(updates or ())):
        yield from [alias] if isinstance(alias, str) else alias.data or ()
