"""Find the convolution before or after an op, looking through ops that only move values about."""

import itertools

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.reshape import (
    PERMUTES,
    RESHAPES,
    converts_faithfully,
    keeps_element_order,
    layout_order,
    permutation,
)
from graphopt.inference.sizes import product
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, Weights

MOVERS = frozenset({OpType.ConvertTensor, *RESHAPES, *PERMUTES})
_FLOAT_CONVOLUTIONS = CONVOLUTIONS | DECONVOLUTIONS
_LONGEST_PATH = 8


def weights_of(graph: Graph, op: Op | None) -> Weights | None:
    """If the op is a convolution or a deconvolution with stored weights and float activations."""
    weights = Weights.of(op) if op and op.type in _FLOAT_CONVOLUTIONS and graph.is_editable(op) else None
    if weights is None or weights.are_inputs or weights.are_for_int8_activations or not weights.are_whole:
        return None
    return None if weights.op.type == OpType.Deconvolution and weights.is_grouped() else weights


def nc4hw4_source(x: Tensor) -> Tensor | None:
    """The NC4HW4 tensor that `x` was converted from."""
    op = x.definition
    source = x.operands[0] if op and op.type == OpType.ConvertTensor and op.inputs else None
    return source if source and source.layout == Layout.NC4HW4 else None


def path_to(x: Tensor) -> list[Tensor]:
    """The tensors that lead to `x` through movers, first to last. Nothing else uses any but perhaps the first."""
    path = [x]
    while (op := path[0].sole_producer) and op.type in MOVERS and op.inputs and len(path) <= _LONGEST_PATH:
        path.insert(0, x.graph.input(op))
    return path


def axis_through(path: list[Tensor], axis: int | None) -> int | None:
    """Where an axis of the first tensor is in the last, if it stays whole."""
    for before, after in itertools.pairwise(path):
        op = after.producer
        if axis is None or op is None or None in (before.shape, after.shape):
            return None
        if before.layout is None or after.layout is None:
            return None
        if op.type == OpType.ConvertTensor and converts_faithfully(before.rank, before.layout, after.layout):
            axis = layout_order(before.rank, before.layout, after.layout).index(axis)
        elif op.type in PERMUTES:
            order = permutation(op, [x.fact for x in after.operands])
            axis = order.index(axis) if order else None
        elif keeps_element_order(op, before.layout):
            size, stride, dims = before.dims[axis], product(before.dims[axis + 1 :]), after.dims
            axis = next((at for at in range(len(dims)) if (dims[at], product(dims[at + 1 :])) == (size, stride)), None)
        else:
            return None
    return axis


def mark_changed(tensors: list[Tensor]) -> None:
    """They hold other values now, so they get other names."""
    for x in tensors:
        x.graph.rename(x, x.graph.name_after(x))


def take_over(graph: Graph, op: Op, path: list[Tensor]) -> None:
    """Remove `op`, which reads the end of the path, and whose work the op at its start now does."""
    mark_changed(path[:-1])
    assert path[-1].producer is not None
    graph.absorb(op, into=path[-1].producer)
