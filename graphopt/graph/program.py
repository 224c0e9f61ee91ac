"""What a pass works on: a loaded model, and op graphs that are kept in step with its tables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from graphopt.graph.shared_state import SharedState
from graphopt.mnn.document import Document
from graphopt.mnn.scope import Scope, scopes, subgraphs_called
from graphopt.mnn.tables import OpType

if TYPE_CHECKING:
    from graphopt.graph import networkx_graph
    from graphopt.graph.op_graph import Graph


class Program(SharedState):
    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self._graphs: list[Graph] = []
        self._graph_class: type[Graph] | None = None
        self._may_differ = True  # the tables, from the graphs

    @property
    def document(self) -> Document:
        """With every edit of the graphs in its tables."""
        for graph in self._graphs:
            graph.write_tables()
        return self._document

    @property
    def graphs(self) -> list[Graph]:
        """The main graph, then the subgraphs. Built on first use: they need NumPy, which is slow to import."""
        from graphopt.graph.op_graph import Graph

        if self._may_differ:
            net, known = self.document.net, {graph.scope: graph for graph in self._graphs}
            for name in ("context", "_aliases"):
                vars(self).pop(name, None)
            build = (self._graph_class or Graph).of
            self._graphs = [known[scope] if scope in known else build(scope, self) for scope in scopes(net)]
            self._may_differ = False
            for graph in known.values():
                graph.follow_tables()
                graph.forget_facts()
        return self._graphs

    @property
    def networkx_graphs(self) -> list[networkx_graph.Graph]:
        self.use_networkx()
        return cast("list[networkx_graph.Graph]", self.graphs)

    def use_networkx(self) -> None:
        """From now on the graphs are networkx graphs, as users are promised. Any that exist are built anew."""
        from graphopt.graph.networkx_graph import Graph

        if self._graph_class is None:
            for graph in self._graphs:
                graph.write_tables()
            self._graphs, self._graph_class, self._may_differ = [], Graph, True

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
        twin.min_runtime = self.min_runtime
        return twin

    def drop_uncalled_subgraphs(self) -> None:
        net = self.document.net
        if any(op.type == OpType.MoE for scope in scopes(net) for op in scope.ops):
            return  # it finds its experts by a naming convention
        by_name = {scope.name: scope for scope in scopes(net)}
        called, waiting = set[Scope](), [Scope(net)]
        while waiting:
            if (scope := waiting.pop()) not in called:
                called.add(scope)
                waiting += [by_name[name] for op in scope.ops for name in subgraphs_called(op) if name in by_name]
        net.subgraphs = [subgraph for subgraph in net.subgraphs or () if Scope(subgraph) in called] or None
        self.tables_may_change()
