"""The small constants that keep a divisor or a logarithm's argument away from zero."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL, SMALLEST_SUBNORMAL
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.reshape import PERMUTES, RESHAPES
from graphopt.mnn import tables as t
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array

COPIES = {OpType.ConvertTensor, OpType.Identity, OpType.BroadcastTo, OpType.Tile, *RESHAPES, *PERMUTES}
_FARTHEST = 12  # ops between an epsilon and the op that it protects


class Pole(NamedTuple):
    """An operand that must not be 0."""

    op: Op
    operand: Tensor
    power: float  # the op raises it to this, or 0 if the result need not be large: a logarithm, or a true quotient


class Epsilon(NamedTuple):
    op: Op  # that holds it
    position: int | None  # among its inputs; None if it is the lower bound of a clip, or a bias
    value: float
    pole: Pole
    logarithm: float  # of what roots and factors have made of it when it gets there
    least: float  # that it may be in float16: nothing on the way may round it to 0, nor its inverse overflow


def poles_in(graph: Graph) -> Iterator[Pole]:
    for op in graph.ops_in_order():
        kind, inputs = operation_of(op), graph.inputs(op)
        if kind is Unary.LOG and inputs:
            yield Pole(op, inputs[0], 0)
        elif (kind is Unary.RSQRT or kind is Unary.RECIPROCAL) and inputs:
            yield Pole(op, inputs[0], -0.5 if kind is Unary.RSQRT else -1)
        elif kind is Binary.REALDIV and len(inputs) == 2 and inputs[1].dtype != "int32":
            yield Pole(op, inputs[1], -1 if inputs[0].is_constant else 0)
        elif kind is Binary.POW and len(inputs) == 2 and (inputs[1].number or 0) < 0:
            yield Pole(op, inputs[0], inputs[1].number)


def operation_of(op: Op) -> Unary | Binary | None:
    """Compare it with `is`: members of the two enums can have one number."""
    if isinstance(op.main, t.Eltwise) and not op.main.coeff:
        return {t.EltwiseType.SUM: Binary.ADD, t.EltwiseType.MAXIMUM: Binary.MAXIMUM}.get(op.main.type)
    is_plain = op.type in (OpType.UnaryOp, OpType.BinaryOp)
    return op.main.opType if is_plain and isinstance(op.main, t.UnaryOp | t.BinaryOp) else None


def lost_epsilons(graph: Graph) -> list[Epsilon]:
    """Those that protect nothing in float16."""
    return [
        each for each in _epsilons(graph) if each.value < each.least and not _is_bounded_logarithm(graph, each.pole.op)
    ]


def _is_bounded_logarithm(graph: Graph, op: Op) -> bool:
    readers = graph.output(op).uses if operation_of(op) is Unary.LOG else {}
    if len(readers) == 1 and operation_of(only := next(iter(readers))) is Binary.SUB:  # it takes off a power of two
        readers = graph.output(only).uses
    return bool(readers) and all(operation_of(each) is Binary.MAXIMUM for each in readers)


def _epsilons(graph: Graph) -> Iterator[Epsilon]:
    """Those under float16's smallest normal number."""
    for pole in poles_in(graph):
        x, offset, power = pole.operand, 0.0, 1.0  # the operand's logarithm is offset + power * log(x)
        least = max(SMALLEST_SUBNORMAL, (FLOAT16_MAX / 2) ** (1 / pole.power) if pole.power < 0 else 0)
        for _ in range(_FARTHEST):
            if (op := x.producer) is None or not op.inputs:
                break
            if found := _held_by(graph, op):
                position, value = found
                yield Epsilon(op, position, value, pole, offset + power * math.log(value), least)
                break
            kind, rest = operation_of(op), [each for each in x.operands if not each.is_constant]
            number = next((each.number for each in x.operands if each.is_constant), None) or 0
            if kind is Unary.SQRT or (kind is Binary.POW and (x.operands[-1].number or 0) > 0):
                exponent = 0.5 if kind is Unary.SQRT else x.operands[-1].number
                power, least = power * exponent, max(SMALLEST_SUBNORMAL, min(least, 1) ** (1 / exponent))
            elif kind is Binary.MUL and len(rest) == 1 and 0 < number < math.inf:
                offset, least = offset + power * math.log(number), max(SMALLEST_SUBNORMAL, least / number)
            elif op.type not in COPIES and not (kind is Binary.MINIMUM and len(rest) == 1):
                break
            x = rest[0] if kind is Binary.MINIMUM or kind is Binary.MUL else x.operands[0]


def _held_by(graph: Graph, op: Op) -> tuple[int | None, float] | None:
    main, kind = op.main, operation_of(op)
    candidates: list[tuple[int | None, Array | None]] = []
    if kind is Binary.ADD or kind is Binary.MAXIMUM or op.type == OpType.Select:
        candidates += [(at, x.constant) for at, x in enumerate(graph.inputs(op)) if x.is_float]
    elif isinstance(main, t.Relu6):
        candidates.append((None, np.array(main.minValue)))
    elif isinstance(main, t.Convolution2D) and main.bias:
        candidates.append((None, main.bias.array("float32")))
    elif isinstance(main, t.Scale) and main.biasData:
        candidates.append((None, main.biasData.array("float32")))
    for position, values in candidates:
        if values is not None and values.size and 0 < values.min() == values.max() < SMALLEST_NORMAL:
            return position, float(values.min())
    return None


def infinity_tests(graph: Graph) -> Iterator[tuple[Op, Tensor, float]]:
    """Each op that asks whether a tensor equals an infinity, with those two. On ARM, float16 seldom holds one."""
    for op in graph.ops_in_order():
        if (operation_of(op) is Binary.EQUAL or operation_of(op) is Binary.NOTEQUAL) and len(op.inputs) == 2:
            for x, other in (graph.inputs(op), graph.inputs(op)[::-1]):
                if other.number in (np.inf, -np.inf) and not x.is_constant:
                    yield op, x, other.number
