import subprocess
import sys

import networkx as nx
import pytest

import graphopt
from graphopt.inference.data_flow import ops_on_data
from graphopt.mnn.tables import Op, OpType, RandomUniform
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


def test_the_order_after_edits_is_the_one_that_networkx_finds(tmp_path):
    b = Builder()
    x = b.plain_input(2)
    first, second = b.unary("NEG", b.unary("ABS", x)), b.unary("SIN", b.unary("COS", x))
    graph = graphopt.load(b.write(tmp_path / "m.mnn", first, second)).graph
    before = list(graph)
    graph.set_inputs(before[1], [second])
    assert graph.ops_in_order() == list(nx.lexicographical_topological_sort(graph, key=before.index)) != before


def test_a_reader_needs_the_latest_writer_before_it(tmp_path):
    b = Builder()
    x = b.plain_input(2)
    twice = b.unary("ABS", x)
    y = b.unary("NEG", twice)
    b.unary("SIN", x)
    model = graphopt.load(b.write(tmp_path / "m.mnn", y))
    source, first, reader, second = model.net.oplists
    second.outputIndexes = [twice]
    graph = model.graph
    assert graph.needed_for(graph.results) == {source, first, reader} == nx.ancestors(graph, reader) | {reader}


def test_what_follows_from_shapes_is_not_data(tmp_path):
    b = Builder()
    x = b.plain_input(2)
    shape = b.op(OpType.Shape, [x])
    noise = b.op(OpType.RandomUniform, [shape], RandomUniform())
    total = b.binary("ADD", x, noise)
    graph = graphopt.load(b.write(tmp_path / "m.mnn")).graph
    assert [graph.tensor(tensor).is_data for tensor in (x, shape, noise, total)] == [True, False, True, True]
    assert ops_on_data(graph, only_if_certain=True) == [graph.producer(x), graph.producer(total)]
    assert not graph.tensor(graph.add_op(OpType.Identity, [shape], near=graph.producer(total))).is_data


def test_arithmetic_outside_a_rule_says_what_to_use():
    graph = graphopt.load(FIXTURES / "digits.mnn").graph
    with pytest.raises(graphopt.OptionError, match="only inside a rule"):
        graph.results[0] * 2


def test_optimize_imports_no_networkx(tmp_path):
    script = "import sys, graphopt; graphopt.optimize(*sys.argv[1:]); sys.exit('networkx' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, FIXTURES / "digits.mnn", tmp_path / "m.mnn"], check=True)
