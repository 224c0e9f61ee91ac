"""Passes that edit op graphs: rules, which look at one op, and sweeps, which look at a whole graph."""

import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from graphopt.errors import OptionError
from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.builder import Builder, builder
from graphopt.mnn.tables import Op, OpType

AnyGraph = TypeVar("AnyGraph", bound=Graph)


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


def rule(*types: OpType) -> Callable[[Callable[[AnyGraph, Op], bool]], GraphPass]:
    """Make a pass of a function `(graph, op) -> bool`. Use it as a decorator: `@graphopt.rule(OpType.UnaryOp)`.

    The function is called for each op of these types that may be edited, and returns whether it changed the graph.
    It is called again until nothing changes. The pass has the function's name, with `-` for `_`, and the first line
    of the docstring describes it. Give the pass to `optimize` in `extra_passes`, or keep it in a plugin file.

    Args:
        *types: One or more members of `graphopt.mnn.tables.OpType`.

    Returns:
        The decorator, which returns the pass.

    Raises:
        OptionError: No type is given, one is not an OpType, or what is decorated is not a function.
    """
    if not types or not all(isinstance(kind, int) and not isinstance(kind, bool) for kind in types):
        given = ", ".join(type(kind).__name__ for kind in types) or "nothing"
        raise OptionError(f"`rule` takes op types, as in @graphopt.rule(OpType.UnaryOp), but it got {given}")
    wanted = frozenset(types)

    def make(function: Callable[[Any, Op], bool]) -> GraphPass:
        if not callable(function) or not hasattr(function, "__name__"):
            raise OptionError(f"`rule` decorates a function, not {type(function).__name__}")

        def edit(graph: Graph, ops: list[Op]) -> int:
            changes, move_to = 0, builder().move_to
            for op in ops:
                if op.type in wanted and op in graph and graph.is_editable(op):
                    move_to(op)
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
