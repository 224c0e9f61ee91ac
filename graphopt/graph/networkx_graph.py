"""The op graph as users get it: a networkx MultiDiGraph too.

networkx takes longer to import than a small model takes to convert, so only those who need it get this class.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import networkx as nx

from graphopt.errors import OptionError
from graphopt.graph import op_graph
from graphopt.graph.op_graph import Tensor
from graphopt.mnn.tables import Op

if TYPE_CHECKING:
    _MultiDiGraph = nx.MultiDiGraph[Op]
else:
    _MultiDiGraph = nx.MultiDiGraph

_ADVICE = "edit the model with add_op, rewrite, set_inputs, absorb and bypass, or work on graph.copy()"
_NETWORKX_EDITS = (
    *("add_node", "add_nodes_from", "remove_node", "remove_nodes_from", "clear"),
    *("add_edge", "add_edges_from", "remove_edge", "remove_edges_from", "clear_edges"),
)


class _EdgeData(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in ("tensor", "index") and key in self:
            raise OptionError(f"an edge's `{key}` cannot be set, because it comes from the edge's ops; {_ADVICE}")
        super().__setitem__(key, value)

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value


class Graph(_MultiDiGraph, op_graph.Graph):
    """Nodes are the model's own `Op` tables. There is an edge for each input of each op, from the op that writes it.

    An edge's key is the input's position. Its attributes are `tensor`, the tensor's name, and `index`, its number.
    networkx's own edits raise OptionError, since the model would not follow them. They work on `graph.copy()`.
    """

    def _clear(self) -> None:
        super()._clear()
        nx.MultiDiGraph.clear(self)
        vars(self)["edge_attr_dict_factory"] = _EdgeData  # on the instance, so that copies do not have it

    def _add_op(self, op: Op) -> None:
        super()._add_op(op)
        nx.MultiDiGraph.add_node(self, op)

    def _drop_op(self, op: Op) -> None:
        super()._drop_op(op)
        nx.MultiDiGraph.remove_node(self, op)

    def _list_in_order(self, ops: Sequence[Op]) -> None:
        super()._list_in_order(ops)
        nodes = vars(self)["_node"]
        for op in ops:  # networkx lists nodes as they were added
            nodes[op] = nodes.pop(op)

    def _link(self, tensor: Tensor, reader: Op, position: int) -> None:
        super()._link(tensor, reader, position)
        if tensor.producer:
            nx.MultiDiGraph.add_edge(self, tensor.producer, reader, position, tensor=tensor.name, index=tensor.index)

    def _unlink(self, tensor: Tensor, reader: Op) -> list[int]:
        for position in tensor.uses[reader]:
            if (writer := self._writer(tensor, reader)) and self.has_edge(writer, reader, position):
                nx.MultiDiGraph.remove_edge(self, writer, reader, position)
        return super()._unlink(tensor, reader)

    def _relabel(self, tensor: Tensor) -> None:
        for reader, positions in tensor.uses.items():
            for position in positions:
                if (writer := self._writer(tensor, reader)) and (data := self.get_edge_data(writer, reader, position)):
                    dict.update(data, tensor=tensor.name, index=tensor.index)


def _guarded(name: str) -> Callable[..., Any]:
    def edit(self: Graph, *arguments: Any, **options: Any) -> Any:
        if hasattr(self, "scope"):  # which the copies and views that networkx makes do not have
            raise OptionError(f"networkx's {name} cannot change a model; {_ADVICE}")
        return getattr(nx.MultiDiGraph, name)(self, *arguments, **options)

    return edit


for _name in _NETWORKX_EDITS:
    setattr(Graph, _name, _guarded(_name))
