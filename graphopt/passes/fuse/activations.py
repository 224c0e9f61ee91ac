"""Recognize activations that are decomposed in arithmetic."""

import math
from typing import NamedTuple

import numpy as np

from graphopt.compat import float16, releases
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import convert
from graphopt.graph.ops.builder import emit
from graphopt.graph.ops.compute import unary
from graphopt.graph.ops.extremes import may_be_very_low
from graphopt.inference.elementwise import COMPARISONS
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, Eltwise, Op, OpType, PRelu, Relu
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array
from graphopt.passes.fuse.affine import Affine, affine_of
from graphopt.passes.fuse.algebra import (
    ELTWISE_OPERATIONS,
    as_binary,
    clip_range,
    close,
    either_way,
    linear_in,
    polynomial,
    scalar,
    unary_of,
)
from graphopt.passes.fuse.paths import nc4hw4_source
from graphopt.passes.rules import rule
from graphopt.storage.payload import Payload

_GELU_TANH = math.sqrt(2 / math.pi)


@rule(OpType.ReLU, OpType.ReLU6)
def fuse_relu_into_binary(graph: Graph, op: Op) -> bool:
    """Turn a ReLU into a flag of the addition, or other binary op, before it."""
    source, y = graph.sole_producer(op), graph.output(op)
    if source is None or clip_range(y) != (0, np.inf) or not y.is_float or len(source.inputs) != 2:
        return False
    if op.type == OpType.ReLU6 and may_be_very_low(graph.input(op)):  # the flag would make NaN of minus infinity
        return False
    main, operands = source.main, graph.inputs(source)
    if isinstance(main, Eltwise) and not main.coeff and main.type in ELTWISE_OPERATIONS:
        if y.shape is None or any((x.fact.rank, x.layout) != (y.rank, y.layout) for x in operands):
            return False
        main = BinaryOp(opType=ELTWISE_OPERATIONS[main.type])
    if not isinstance(main, BinaryOp) or main.opType in COMPARISONS or main.activationType not in (0, 1):
        return False
    # With an activation, the runtime gives up its fast loop over a broadcast operand.
    if y.layout != Layout.NC4HW4 and any(_is_broadcast(x, y) for x in operands):
        return False
    source.type, source.main = OpType.BinaryOp, BinaryOp(opType=main.opType, T=main.T, activationType=1)
    graph.absorb(op, into=source)
    return True


@rule(OpType.BinaryOp, OpType.Eltwise)
def fuse_residual_into_gate(graph: Graph, op: Op) -> bool:
    """Turn `x + x * gate` into `x * (gate + 1)`, where the gate is broadcast, as in squeeze-and-excitation."""
    y = graph.output(op)
    for product, x in either_way(y, Binary.ADD):
        multiply, factors = product.sole_producer, as_binary(product, Binary.MUL)
        if multiply is None or not factors or x not in factors or not isinstance(multiply.main, BinaryOp):
            continue
        gate = factors[1 - factors.index(x)]
        if y.shape is None or gate.shape is None or not y.is_float or not y.fact.has_type_of(product.fact):
            continue
        if _is_broadcast(gate, y):
            graph.rewrite(op, OpType.BinaryOp, [x if factor is x else gate + 1.0 for factor in factors], multiply.main)
            return True
    return False


def _is_broadcast(x: Tensor, result: Tensor) -> bool:
    if x.shape is None or result.shape is None:
        return True
    padded = (1,) * (result.rank - x.rank) + x.shape
    return any(size != 1 for size in x.shape) and any(a == 1 != b for a, b in zip(padded, result.shape, strict=True))


@rule(OpType.BinaryOp, OpType.Eltwise)
def fuse_gated_activations(graph: Graph, op: Op) -> bool:
    """Make one op of hard-swish, SiLU, and GELU in its erf or its tanh variant."""
    y = graph.output(op)
    for carried, gated in either_way(y, Binary.MUL) if y.is_float else ():
        x, factor, offset = linear_in(carried)
        gate, weight, constant = linear_in(gated)
        if offset or not gate.sole_producer or not gate.sole_reader or not gate.operands:
            continue
        argument = polynomial(gate.operands[0], x)
        if argument is None or (found := _activation(gate, argument, weight, constant)) is None:
            continue
        function, stretch, gain = found
        is_too_new = function == Unary.SILU and graph.program.min_runtime < releases.SILU.first
        if not is_too_new and float16.survives([stretch, factor * gain]):
            graph.replace(op, _times(unary(function.name, _times(x, stretch)), factor * gain))
            return True
    return False


def _times(x: Tensor, factor: float) -> Tensor:
    return x if close(factor, 1) else x * float(factor)


def _activation(
    gate: Tensor, argument: list[float], weight: float, constant: float
) -> tuple[Unary, float, float] | None:
    """`x * (weight * gate(argument) + constant)` as `activation(x * stretch) * gain`: those three."""

    def argument_is(*coefficients: float) -> bool:
        return len(argument) == len(coefficients) and all(map(close, argument, coefficients))

    function, bounds = unary_of(gate), clip_range(gate)
    # Any slope is a stretched hard-swish. Float16's nearest to 1/6 is far enough off to show in a deep model.
    if bounds and bounds[0] == 0 and not constant and argument_is(bounds[1] / 2, argument[-1]) and argument[-1] > 0:
        stretch = 6 * argument[1] / bounds[1]
        return Unary.HARDSWISH, stretch, weight * bounds[1] / stretch
    if function == Unary.SIGMOID and not constant and argument_is(0, 1):
        return Unary.SILU, 1, weight
    if function == Unary.ERF and close(constant, weight) and argument_is(0, math.sqrt(0.5)):
        return Unary.GELU_STANDARD, 1, 2 * weight
    if function == Unary.TANH and close(constant, weight) and argument_is(0, _GELU_TANH, 0, 0.044715 * _GELU_TANH):
        return Unary.GELU, 1, 2 * weight
    return None


@rule(OpType.BinaryOp, OpType.Eltwise, OpType.Select)
def fuse_prelu(graph: Graph, op: Op) -> bool:
    """Make one op of a leaky ReLU or a PReLU."""
    y = graph.output(op)
    found = _selected(y) if op.type == OpType.Select else _greater_of(y) or _sum_of_halves(y)
    if found is None:
        return False
    x, slopes = found
    if not float16.fits(slopes) or (x.shape, x.layout) != (y.shape, y.layout):
        return False
    if slopes.size == 1:
        graph.rewrite(op, OpType.ReLU, [x], Relu(slope=float(slopes[0])))
        return True
    main = PRelu(slopeCount=slopes.size, slope=Payload.of(slopes, np.float32))
    if x.layout == Layout.NC4HW4:
        graph.rewrite(op, OpType.PReLU, [x], main)
        return True
    # The runtime's PReLU takes only NC4HW4 tensors, and converting for its sake alone would cost what it saves.
    if x.layout is None or (packed := nc4hw4_source(x)) is None:
        return False
    graph.replace(op, convert(emit(OpType.PReLU, [packed], main), x.layout))
    return True


def _multiple(y: Tensor) -> Affine | None:
    affine = affine_of(y) if y.sole_producer else None
    return affine if affine and not affine.shift.any() and not affine.relu else None


def _selected(y: Tensor) -> tuple[Tensor, Array] | None:
    """x if x > 0 else a * x"""
    if len(y.operands) != 3 or not y.operands[0].sole_producer:
        return None
    test, yes, no = y.operands
    for comparisons, kept, scaled in [
        ((Binary.GREATER, Binary.GREATER_EQUAL), yes, no),
        ((Binary.LESS, Binary.LESS_EQUAL), no, yes),
    ]:
        compared, multiple = as_binary(test, *comparisons), _multiple(scaled)
        if compared and multiple and scalar(compared[1]) == 0 and multiple.source is compared[0] is kept:
            return kept, multiple.scale
    return None


def _greater_of(y: Tensor) -> tuple[Tensor, Array] | None:
    """max(x, a * x), for a up to 1"""
    for x, scaled in either_way(y, Binary.MAXIMUM):
        if (multiple := _multiple(scaled)) and multiple.source is x and (multiple.scale <= 1).all():
            return x, multiple.scale
    return None


class _Half(NamedTuple):
    """`factor` times max(x, 0), or times min(x, 0)."""

    x: Tensor
    is_positive: bool
    factor: int


def _sum_of_halves(y: Tensor) -> tuple[Tensor, Array] | None:
    """relu(x) + a * min(x, 0), where the latter may be written -relu(-x) or (x - |x|) / 2"""
    difference = as_binary(y, Binary.SUB)
    for positive, negative in [difference] if difference else either_way(y, Binary.ADD):
        first, slopes = _half(positive), np.array([-1.0 if difference else 1.0])
        if first is None or not first.is_positive:
            continue
        while multiple := _multiple(negative):
            slopes, negative = slopes * multiple.scale, multiple.source
        if (second := _half(negative)) and second.x is first.x and not second.is_positive:
            return first.x, slopes * second.factor
    return None


def _half(y: Tensor) -> _Half | None:
    if not y.sole_producer:
        return None
    if clip_range(y) == (0, np.inf):
        (inner,) = y.operands
        if inner.sole_producer and unary_of(inner) == Unary.NEG:
            return _Half(inner.operands[0], False, -1)
        x, factor, offset = linear_in(inner)
        return _Half(x, False, -1) if (factor, offset) == (-1, 0) else _Half(inner, True, 1)
    for x, zero in either_way(y, Binary.MAXIMUM, Binary.MINIMUM):
        if scalar(zero) == 0:
            return _Half(x, as_binary(y, Binary.MAXIMUM) is not None, 1)
    if difference := as_binary(y, Binary.SUB):
        x, absolute = difference
        if absolute.sole_producer and unary_of(absolute) == Unary.ABS and absolute.operands == [x]:
            return _Half(x, False, 2)
    return None
