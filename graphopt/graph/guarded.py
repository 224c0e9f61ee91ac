"""A networkx graph that refuses networkx's own edits while it stands for a model, since they would be lost."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import networkx as nx

from graphopt.errors import OptionError
from graphopt.mnn.tables import Op

if TYPE_CHECKING:
    _MultiDiGraph = nx.MultiDiGraph[Op]
else:
    _MultiDiGraph = nx.MultiDiGraph

_ADVICE = "edit a model with add_op, rewrite, set_inputs, absorb and bypass, or work on graph.copy()"
_EDITS = (
    *("add_node", "add_nodes_from", "remove_node", "remove_nodes_from", "clear"),
    *("add_edge", "add_edges_from", "remove_edge", "remove_edges_from", "clear_edges"),
)


class EdgeData(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in ("tensor", "index") and key in self:
            raise OptionError(f"an edge's `{key}` follows from its ops; {_ADVICE}")
        super().__setitem__(key, value)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value


class GuardedGraph(_MultiDiGraph):
    """The copies and views that networkx makes are not guarded."""

    _is_guarded = False

    def _guard(self) -> None:
        vars(self).update(_is_guarded=True, edge_attr_dict_factory=EdgeData)


def _guarded(name: str) -> Callable[..., Any]:
    def edit(self: GuardedGraph, *arguments: Any, **options: Any) -> Any:
        if self._is_guarded:
            raise OptionError(f"networkx's {name} knows nothing of tensors; {_ADVICE}")
        return getattr(nx.MultiDiGraph, name)(self, *arguments, **options)

    return edit


for _name in _EDITS:
    setattr(GuardedGraph, _name, _guarded(_name))
