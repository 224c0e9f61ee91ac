"""Passes that edit op graphs: rules, which look at one op, and sweeps, which look at a whole graph."""

import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass

from graphopt.errors import OptionError
from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.builder import Builder, builder
from graphopt.mnn.tables import Op, OpType


@dataclass
class GraphPass:
    """A pass that runs on the main graph and on each subgraph."""

    name: str
    summary: str
    edit: Callable[[Graph, list[Op]], int]  # gets the ops in order, some perhaps removed since; counts its changes

    def run(self, graph: Graph, ops: list[Op]) -> int:
        with Builder(graph):
            return self.edit(graph, ops)


def sweep(function: Callable[[Graph, list[Op]], int]) -> GraphPass:
    """Make a pass of a function that edits a whole graph. It is named after the function."""
    return GraphPass(function.__name__.replace("_", "-"), (function.__doc__ or "").strip().partition("\n")[0], function)


def rule(*types: OpType) -> Callable[[Callable[[Graph, Op], bool]], GraphPass]:
    """Make a pass of a function that is shown each editable op of these types, and says whether it changed anything.

    The pass is named after the function, and the first line of the docstring describes it.
    """
    wanted = frozenset(types)

    def make(function: Callable[[Graph, Op], bool]) -> GraphPass:
        def edit(graph: Graph, ops: list[Op]) -> int:
            changes = 0
            for op in ops:
                if op.type in wanted and op in graph and graph.is_editable(op):
                    builder().move_to(op)
                    changes += bool(function(graph, op))
            return changes

        edit.__name__, edit.__doc__ = function.__name__, function.__doc__
        return sweep(edit)

    return make


def plugin_passes(path: str | os.PathLike[str]) -> list[GraphPass]:
    """Run a Python file, and return the passes that it defines."""
    try:
        passes = [value for value in runpy.run_path(os.fspath(path)).values() if isinstance(value, GraphPass)]
    except Exception as error:
        raise OptionError(f"cannot load the plugin {path}: {error!r}") from error
    if not passes:
        raise OptionError(f"the plugin {path} defines no pass; decorate a function with @graphopt.rule")
    return passes
