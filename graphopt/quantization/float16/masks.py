"""A mask near float32's limit is infinite in float16, and zero times that is NaN. A Softmax needs far less."""

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder
from graphopt.inference.elementwise import COMPARISONS
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import BinaryOp, Op, OpType, ReductionParam, ReductionType
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.values import Array
from graphopt.quantization.float16.epsilon_sites import infinity_tests
from graphopt.quantization.float16.propagation import REARRANGERS, changed_constant, float_values

_ENOUGH = 1e4  # and a few such add up to a number that float16 still holds
_CARRIERS = {Binary.ADD, Binary.SUB, Binary.MUL, Binary.MINIMUM, Binary.MAXIMUM}


def huge_masks(graph: Graph) -> list[Tensor]:
    return [x for op in graph for x in graph.outputs(op) if _is_huge(x) and only_masks(x)]


def soften_masks(graph: Graph) -> int:
    """Returns how many there were."""
    masks = huge_masks(graph)
    with Builder(graph) as build:
        for x in masks:
            assert x.producer is not None
            build.move_to(x.producer)
            graph.bypass(x.producer, [changed_constant(x, _softened)])
    return len(masks)


def legalize_infinity_tests(graph: Graph) -> int:
    """Attention finds the rows that its mask leaves empty by such a test. Returns how many there were."""
    tests = [test for test in infinity_tests(graph) if graph.is_editable(test[0])]
    with Builder(graph) as build:
        for op, x, infinity in tests:
            build.move_to(op)
            is_beyond = x >= FLOAT16_MAX if infinity > 0 else x <= -FLOAT16_MAX
            build.replace(op, is_beyond if _operation(op) == Binary.EQUAL else 1 - is_beyond)
    return len(tests)


def _softened(values: Array) -> Array:
    return np.where(np.abs(values) < FLOAT16_MAX, values, np.sign(values) * _ENOUGH)


def _is_huge(x: Tensor) -> bool:
    values = float_values(x)
    return values is not None and any(max(chunk.max(), -chunk.min()) >= FLOAT16_MAX for chunk in values.chunks())


def only_masks(start: Tensor) -> bool:
    """Whether it ends in Softmaxes and tests, and nothing on the way does more than add it or switch it on."""
    waiting, seen, ends = [start], {start}, 0
    while waiting:
        x = waiting.pop()
        if x.is_exposed:
            return False
        for op in x.uses:
            if op.type == OpType.Softmax:
                ends += 1
            elif _carries(op):
                waiting += set(x.graph.outputs(op)) - seen
                seen.update(x.graph.outputs(op))
            elif op.type not in READ_ONLY_SHAPES and _operation(op) not in COMPARISONS:
                return False
            elif any(other is not start and _is_huge(other) for other in x.graph.inputs(op)):
                return False  # the test would no longer know a mask when it saw one
    return ends > 0


def _carries(op: Op) -> bool:
    if isinstance(op.main, ReductionParam):  # as before a Softmax that has its maximum taken off
        return op.main.operation == ReductionType.MAXIMUM
    return op.type in REARRANGERS or _operation(op) in _CARRIERS


def _operation(op: Op) -> Binary | None:
    return op.main.opType if op.type == OpType.BinaryOp and isinstance(op.main, BinaryOp) else None
