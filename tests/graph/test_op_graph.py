import networkx as nx
import pytest

import graphopt
from graphopt.mnn.tables import Op, OpType
from tests.support.nets import Builder
from tests.support.placement_cases import MOVABLE
from tests.support.places import FIXTURES


def test_nodes_are_ops_and_edges_are_tensors(tmp_path):
    b = Builder()
    x = b.plain_input(2, 2)
    b.binary("ADD", b.binary("MUL", x, x, name="square"), x, name="sum")
    graph = graphopt.load(b.write(tmp_path / "m.mnn")).graph
    edges = {(a.name, c.name, key, tensor) for a, c, key, tensor in graph.edges(keys=True, data="tensor")}
    assert edges == {
        ("x", "square", 0, "x"),
        ("x", "square", 1, "x"),
        ("square", "sum", 0, "square"),
        ("x", "sum", 1, "x"),
    }


def test_networkx_algorithms_work_on_it():
    model = graphopt.load(FIXTURES / "transformer.mnn")
    assert isinstance(model.graph, nx.MultiDiGraph)
    assert list(model.graph) == model.net.oplists
    assert nx.is_directed_acyclic_graph(model.graph)
    (source,) = (op for op in model.graph if op.type == OpType.Input)
    assert model.net.oplists[-1] in nx.descendants(model.graph.copy(), source)


def test_subgraphs_have_their_own(tmp_path):
    b = Builder()
    MOVABLE["subgraphs_of_if"](b)
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    assert list(model.subgraphs) == ["then", "else"]
    assert list(model.subgraphs["else"]) == model.net.subgraphs[1].nodes
    assert model.subgraphs["else"].number_of_edges() == 6


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph, a, b: graph.remove_node(b),
        lambda graph, a, b: graph.remove_edge(a, b),
        lambda graph, a, b: graph.add_edge(b, a),
        lambda graph, a, b: graph.update(nodes=[Op()]),
        lambda graph, a, b: graph.add_weighted_edges_from([(a, b, 1)]),
        lambda graph, a, b: graph.clear(),
        lambda graph, a, b: nx.relabel_nodes(graph, {b: Op()}, copy=False),
        lambda graph, a, b: nx.set_edge_attributes(graph, "other", "tensor"),
        lambda graph, a, b: graph[a][b][0].update(tensor="other"),
    ],
)
def test_a_raw_edit_raises_and_works_on_a_copy(edit):
    graph = graphopt.load(FIXTURES / "digits.mnn").graph
    before = list(graph.edges(data="tensor"))
    with pytest.raises(graphopt.OptionError, match=r"graph\.copy"):
        edit(graph, *before[0][:2])
    copy = graph.copy()
    edit(copy, *before[0][:2])
    assert list(graph.edges(data="tensor")) == before and not nx.utils.graphs_equal(graph, copy)


def test_an_edit_that_makes_a_cycle_is_named(tmp_path):
    b = Builder()
    b.unary("NEG", b.unary("ABS", b.plain_input(2), name="first"), name="second")
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    _, first, second = model.graph
    model.graph.set_inputs(first, second.outputs)
    with pytest.raises(graphopt.PassError, match="cycle through the op"):
        model.save(tmp_path / "out.mnn")
