"""Turn runs of reshapes, permutes and layout conversions into one op each."""

import itertools

from graphopt.compat.shapes import softmax_may_race
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import literal
from graphopt.graph.ops.builder import emit
from graphopt.inference.reshape import PERMUTES, RESHAPES, converts_faithfully, keeps_element_order, permutation
from graphopt.inference.sizes import is_positive
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Axis, Op, OpType, Permute, Relu, Reshape, TensorConvertInfo
from graphopt.passes.rules import rule
from graphopt.passes.simplify.shapes import constant_target, make_reshape

ONE_ELEMENT_AT_A_TIME = frozenset({OpType.UnaryOp, OpType.ReLU, OpType.ReLU6, OpType.Sigmoid, OpType.TanH})
_LONGEST_CHAIN = 8
_MOST_READERS = 16


def reshaped_from(y: Tensor) -> Tensor | None:
    op = y.definition
    x = y.graph.input(op) if op and op.type in RESHAPES and op.inputs else None
    return x if op and x and keeps_element_order(op, x.layout) else None


def _reshape_from(graph: Graph, op: Op, source: Tensor, *, apply: bool = True) -> bool:
    """Make the reshape `op` read `source`, which holds the same elements in another shape."""
    y = graph.output(op)
    if y.shape is None:
        return False
    if y.shape == source.shape and not y.is_exposed:
        return not apply or graph.bypass(op, [source])
    if (target := constant_target(source.shape, y.shape)) is not None:
        if apply:
            make_reshape(graph, op, source, target)
        return True
    # A computed target still holds, unless it copies lengths from the input.
    sizes = graph.input(op, 1).elements if op.type == OpType.Reshape and len(op.inputs) == 2 else None
    if sizes is None or not all(size == -1 or is_positive(size) for size in sizes):
        return False
    if apply:
        graph.rewrite(op, OpType.Reshape, [source, literal(graph.input(op, 1))], Reshape(dimType=Layout.NCHW))
    return True


@rule(*RESHAPES)
def merge_reshapes(graph: Graph, op: Op) -> bool:
    """Reshape once, where Reshape, Flatten, Squeeze and Unsqueeze follow each other."""
    chain = [graph.output(op)]
    while len(chain) <= _LONGEST_CHAIN and (earlier := reshaped_from(chain[-1])):
        chain.append(earlier)
    if len(chain) < 3:
        return False
    y, x, *sources = chain
    # Reading past a reshape that stays is no gain, and would keep equal ops from being merged.
    is_worthwhile = x.sole_producer or any(source.shape == y.shape for source in sources)
    readers = itertools.islice(x.uses, _MOST_READERS)
    if not is_worthwhile and any(reader.type not in (OpType.Shape, OpType.Rank, *RESHAPES) for reader in readers):
        return False
    return any(_reshape_from(graph, op, source) for source in reversed(sources))


@rule(*ONE_ELEMENT_AT_A_TIME, OpType.Softmax)
def merge_reshapes_around_ops(graph: Graph, op: Op) -> bool:
    """Reshape once, where an activation or a Softmax stands between two reshapes."""
    y, main = graph.output(op), op.main
    if len(op.inputs) != 1 or not graph.sole_producer(op) or (after := graph.sole_reader(y)) is None:
        return False
    source = reshaped_from(graph.input(op))
    if source is None or reshaped_from(graph.output(after)) is not y:
        return False
    if source.layout not in (Layout.NCHW, Layout.NHWC) or not source.shape or not y.shape:
        return False
    if op.type == OpType.Softmax:
        if not isinstance(main, Axis) or main.axis not in (-1, y.rank - 1) or source.shape[-1] != y.shape[-1]:
            return False
        if softmax_may_race(source.shape, -1):
            return False
        main = Axis(axis=source.rank - 1)
    if not _reshape_from(graph, after, source, apply=False):
        return False
    return _reshape_from(graph, after, emit(op.type, [source], main or (Relu() if op.type == OpType.ReLU else None)))


@rule(*PERMUTES)
def merge_permutes(graph: Graph, op: Op) -> bool:
    """Permute once, where two permutes follow each other."""
    before = graph.sole_producer(op)
    if before is None or before.type not in PERMUTES:
        return False
    first, second = (permutation(step, list(map(graph.fact, step.inputs))) for step in (before, op))
    if first is None or second is None or len(first) != len(second):
        return False
    graph.rewrite(op, OpType.Permute, before.inputs[:1], Permute(dims=[first[axis] for axis in second]))
    return True


@rule(OpType.ConvertTensor)
def merge_conversions(graph: Graph, op: Op) -> bool:
    """Convert once, or not at all, where two layout conversions follow each other."""
    before = graph.input(op).definition if op.inputs else None
    if before is None or before.type != OpType.ConvertTensor or not before.inputs:
        return False
    x, middle, y = graph.input(before), graph.input(op), graph.output(op)
    if x.layout is None or y.layout is None or not converts_faithfully(x.fact.rank, x.layout, middle.layout, y.layout):
        return False
    if x.layout == y.layout and not y.is_exposed:
        return graph.bypass(op, [x])
    if not middle.sole_producer:
        return False
    graph.rewrite(op, OpType.ConvertTensor, [x], TensorConvertInfo(source=x.layout, dest=y.layout))
    return True
