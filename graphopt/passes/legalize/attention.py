"""Spare attention the two copies of its scores that a Softmax of rank 5 costs.

Only at that rank is a long Softmax right on Vulkan, and MNN copies a tensor to reshape it. The ops on both sides
broadcast, so they can run at rank 5 too. The reshapes then move to the queries and the result, which are smaller.
"""

from graphopt.compat.shapes import RANK_THAT_VULKAN_DECLINES
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import squeeze, unsqueeze
from graphopt.graph.ops.builder import builder, emit
from graphopt.inference.elementwise import COMPARISONS
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, Op, OpType
from graphopt.passes.rules import rule
from graphopt.passes.simplify.chains import ONE_ELEMENT_AT_A_TIME, reshaped_from

_PRODUCTS = OpType.MatMul, OpType.BatchMatMul
_LONGEST_RUN = 6  # of factors, masks and caps between a product and the Softmax


@rule(OpType.Softmax)
def raise_attention_rank(graph: Graph, op: Op) -> bool:
    """Run the matrix products around a Softmax of rank 5 at that rank too, so that its scores are not copied."""
    x, y = graph.input(op), graph.output(op)
    if y.fact.rank != RANK_THAT_VULKAN_DECLINES or y.layout not in (Layout.NCHW, Layout.NHWC):
        return False
    return _raise_before(x) | _raise_after(y)


def _raise_before(raised: Tensor) -> bool:
    scores, reshape = reshaped_from(raised), raised.sole_producer
    if not (scores and reshape and (axes := _added_axes(scores, raised)) and (run := _run_to(scores))):
        return False
    first, start = run[0].producer, next(x for x in run[0].operands if x.rank == scores.rank)
    assert first is not None
    builder().move_to(first)
    raised.graph.replace(reshape, _again(run, start, unsqueeze(start, axes)))
    return True


def _raise_after(raised: Tensor) -> bool:
    graph, reshape = raised.graph, raised.sole_reader
    if reshape is None or reshaped_from(weights := graph.output(reshape)) is not raised:
        return False
    if not (axes := _added_axes(weights, raised)) or not (run := _run_from(weights)):
        return False
    last = run[-1].producer
    assert last is not None
    graph.replace(last, squeeze(_again(run, weights, raised), axes))
    return True


def _added_axes(x: Tensor, raised: Tensor) -> range:
    """Empty unless `raised` is a batch of matrices `x` with axes of length 1 in front."""
    if x.shape is None or x.rank < 3 or x.layout != raised.layout:
        return range(0)
    count = raised.rank - x.rank
    return range(count if raised.shape == (1,) * count + x.shape else 0)


def _run_to(y: Tensor, length: int = _LONGEST_RUN) -> list[Tensor]:
    """The tensors from a matrix product up to `y`, if nothing else needs them."""
    if not (length and y.sole_producer and _broadcasts(y)):
        return []
    if y.sole_producer.type in _PRODUCTS:
        return [y]
    runs = (_run_to(x, length - 1) for x in y.operands if x.rank == y.rank)
    return next(([*run, y] for run in runs if run), [])


def _run_from(x: Tensor) -> list[Tensor]:
    """The tensors after `x` up to a matrix product, if nothing else needs them."""
    run: list[Tensor] = []
    while len(run) < _LONGEST_RUN and (reader := x.sole_reader):
        y = x.graph.output(reader)
        if not _broadcasts(y) or y.rank != x.rank:
            break
        run.append(x := y)
        if reader.type in _PRODUCTS:
            return run
    return []


def _broadcasts(y: Tensor) -> bool:
    """Whether its op gives the same with more axes in front of one operand."""
    op, operands = y.definition, y.operands
    if op is None or y.shape is None or any(x.shape is None or (x.shape and x.layout != y.layout) for x in operands):
        return False
    if op.type in _PRODUCTS:
        return len(operands) == 2 and all(x.rank >= 2 for x in operands)
    return op.type in ONE_ELEMENT_AT_A_TIME or (
        op.type == OpType.BinaryOp and isinstance(op.main, BinaryOp) and op.main.opType not in COMPARISONS
    )


def _again(run: list[Tensor], old: Tensor, new: Tensor) -> Tensor:
    """The end of the run, computed from `new` in place of `old`."""
    for y in run:
        assert y.producer is not None
        builder().move_to(y.producer)  # after which the new op is named
        old, new = y, emit(y.producer.type, [new if x is old else x for x in y.operands], y.producer.main)
    return new
