"""Recognise activations that are spelt out in arithmetic."""

import math

import numpy as np

from graphopt.graph.inference.elementwise import COMPARISONS
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.mnn import releases
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, Eltwise, Op, OpType, PRelu, Relu, TensorConvertInfo, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array
from graphopt.passes.fuse.affine import Affine, affine_of, rewrite_as
from graphopt.passes.fuse.algebra import (
    ELTWISE_OPERATIONS,
    binary_inputs,
    close,
    linear_in,
    polynomial,
    scalar,
    unary_of,
)
from graphopt.passes.fuse.convolutions import clip_range
from graphopt.passes.rules import rule
from graphopt.quant import float16
from graphopt.storage.payload import Payload

_GELU_TANH = math.sqrt(2 / math.pi)


@rule(OpType.ReLU, OpType.ReLU6)
def fuse_relu_into_binary(graph: Graph, op: Op) -> bool:
    """Turn a ReLU into a flag of the addition, or other binary op, before it."""
    source, result = graph.sole_producer(op), graph.fact(output_of(op))
    if source is None or clip_range(op) != (0, np.inf) or result.dtype != "float32" or len(inputs_of(source)) != 2:
        return False
    main, operands = source.main, [graph.fact(tensor) for tensor in inputs_of(source)]
    if isinstance(main, Eltwise) and not main.coeff and main.type in ELTWISE_OPERATIONS:
        if result.dims is None or any((fact.rank, fact.layout) != (result.rank, result.layout) for fact in operands):
            return False
        main = BinaryOp(opType=ELTWISE_OPERATIONS[main.type])
    if not isinstance(main, BinaryOp) or main.opType in COMPARISONS or main.activationType not in (0, 1):
        return False
    # With an activation, the runtime gives up its fast loop over a broadcast operand.
    if result.layout != Layout.NC4HW4 and any(_is_broadcast(fact.dims, result.dims) for fact in operands):
        return False
    source.type, source.main = OpType.BinaryOp, BinaryOp(opType=main.opType, T=main.T, activationType=1)
    graph.absorb(op, into=source)
    return True


@rule(OpType.BinaryOp, OpType.Eltwise)
def fuse_residual_into_gate(graph: Graph, op: Op) -> bool:
    """Turn `x + x * gate` into `x * (gate + 1)`, where the gate is broadcast, as in squeeze-and-excitation."""
    for side in (0, 1) if binary_inputs(op, Binary.ADD) else ():
        x, product = inputs_of(op)[1 - side], graph.sole_producer(op, side)
        factors = binary_inputs(product, Binary.MUL)
        if product is None or not factors or x not in factors or not isinstance(product.main, BinaryOp):
            continue
        gate = factors[1 - factors.index(x)]
        facts = [graph.fact(tensor) for tensor in (output_of(op), output_of(product), gate)]
        if facts[0].dims is None or facts[0][:3] != facts[1][:3] or facts[0].dtype != "float32":
            continue
        if facts[2].dims is not None and _is_broadcast(facts[2].dims, facts[0].dims):
            raised = graph.add_op(OpType.BinaryOp, [gate, graph.add_constant(1.0, near=op)], BinaryOp(), near=op)
            graph.rewrite(op, OpType.BinaryOp, [x if t == x else raised for t in factors], product.main)
            return True
    return False


def _is_broadcast(dims: tuple[object, ...] | None, result: tuple[object, ...] | None) -> bool:
    if dims is None or result is None:
        return True
    padded = (1,) * (len(result) - len(dims)) + dims
    return any(size != 1 for size in dims) and any(a == 1 != b for a, b in zip(padded, result, strict=True))


@rule(OpType.BinaryOp, OpType.Eltwise)
def fuse_gated_activations(graph: Graph, op: Op) -> bool:
    """Make one op of hard-swish, SiLU, and GELU in its erf or its tanh form."""
    operands = binary_inputs(op, Binary.MUL)
    if operands is None or graph.fact(output_of(op)).dtype != "float32":
        return False
    for carried, gated in (operands, operands[::-1]):
        x, factor, offset = linear_in(graph, op, carried)
        inner, weight, constant = linear_in(graph, op, gated)
        gate = graph.producer(inner)
        if (
            offset
            or gate is None
            or not gate.inputIndexes
            or not graph.is_editable(gate)
            or not graph.sole_reader(inner)
        ):
            continue
        argument = polynomial(graph, gate.inputIndexes[0], x)
        if argument is None or (found := _gate(gate, argument, weight, constant)) is None:
            continue
        function, stretch, gain = found
        is_too_new = function == Unary.SILU and graph.program.floor < releases.SILU.first
        if is_too_new or not float16.survives([stretch, factor * gain]):
            continue
        if not close(stretch, 1):
            x = graph.add_op(
                OpType.BinaryOp, [x, graph.add_constant(stretch, near=op)], BinaryOp(opType=Binary.MUL), near=op
            )
        if close(factor * gain, 1):
            graph.rewrite(op, OpType.UnaryOp, [x], UnaryOp(opType=function))
        else:
            rewrite_as(
                graph,
                op,
                Binary.MUL,
                graph.add_op(OpType.UnaryOp, [x], UnaryOp(opType=function), near=op),
                factor * gain,
            )
        return True
    return False


def _gate(gate: Op, argument: list[float], weight: float, constant: float) -> tuple[Unary, float, float] | None:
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
    found = _selected(graph, op) or _greater_of(graph, op) or _sum_of_halves(graph, op)
    if found is None:
        return False
    x, slopes = found
    if not float16.fits(slopes):
        return False
    before, after = graph.fact(x), graph.fact(output_of(op))
    if (before.dims, before.layout) != (after.dims, after.layout):
        return False
    if slopes.size == 1:
        graph.rewrite(op, OpType.ReLU, [x], Relu(slope=float(slopes[0])))
        return True
    main, source = PRelu(slopeCount=slopes.size, slope=Payload.of(slopes, np.float32)), graph.producer(x)
    if before.layout == Layout.NC4HW4:
        graph.rewrite(op, OpType.PReLU, [x], main)
        return True
    # The runtime's PReLU takes only packed tensors, and converting for its sake alone would cost what it saves.
    if before.layout is None or source is None or source.type != OpType.ConvertTensor:
        return False
    if graph.fact(inputs_of(source)[0]).layout != Layout.NC4HW4 or not graph.is_editable(source):
        return False
    packed = graph.add_op(OpType.PReLU, inputs_of(source), main, near=op)
    graph.rewrite(op, OpType.ConvertTensor, [packed], TensorConvertInfo(source=Layout.NC4HW4, dest=before.layout))
    return True


def _multiple(graph: Graph, reader: Op, tensor: int) -> Affine | None:
    op = graph.sole_producer(reader, inputs_of(reader).index(tensor))
    affine = affine_of(graph, op) if op else None
    return affine if affine and not affine.shift.any() and not affine.relu else None


def _selected(graph: Graph, op: Op) -> tuple[int, Array] | None:
    """x if x > 0 else a * x"""
    test = graph.sole_producer(op) if op.type == OpType.Select and len(inputs_of(op)) == 3 else None
    for comparisons, (kept, scaled) in [
        ((Binary.GREATER, Binary.GREATER_EQUAL), (1, 2)),
        ((Binary.LESS, Binary.LESS_EQUAL), (2, 1)),
    ]:
        if test and (operands := binary_inputs(test, *comparisons)) and scalar(graph, operands[1]) == 0:
            multiple = _multiple(graph, op, inputs_of(op)[scaled])
            if multiple and multiple.source == operands[0] == inputs_of(op)[kept]:
                return multiple.source, multiple.scale
    return None


def _greater_of(graph: Graph, op: Op) -> tuple[int, Array] | None:
    """max(x, a * x), for a up to 1"""
    operands = binary_inputs(op, Binary.MAXIMUM) or ()
    for x, scaled in (operands, operands[::-1]) if operands else ():
        if (multiple := _multiple(graph, op, scaled)) and multiple.source == x and (multiple.scale <= 1).all():
            return x, multiple.scale
    return None


def _sum_of_halves(graph: Graph, op: Op) -> tuple[int, Array] | None:
    """relu(x) + a * min(x, 0), where the latter may be spelt -relu(-x) or (x - |x|) / 2"""
    if operands := binary_inputs(op, Binary.ADD):
        cases = [(*operands, 1), (*operands[::-1], 1)]
    else:
        cases = [(*operands, -1)] if (operands := binary_inputs(op, Binary.SUB)) else []
    for positive, negative, sign in cases:
        half, slopes, reader = _half(graph, op, positive), np.array([float(sign)]), op
        if half is None or half[1:] != (True, 1):
            continue
        while multiple := _multiple(graph, reader, negative):
            slopes, reader, negative = slopes * multiple.scale, graph.producer(negative) or op, multiple.source
        other = _half(graph, reader, negative)
        if other and other[:2] == (half[0], False):
            return half[0], slopes * other[2]
    return None


def _half(graph: Graph, reader: Op, tensor: int) -> tuple[int, bool, int] | None:
    """`tensor` as a multiple of max(x, 0) or of min(x, 0): x, whether it is the former, and the multiple."""
    op = graph.sole_producer(reader, inputs_of(reader).index(tensor))
    if op is None or not op.inputIndexes:
        return None
    if clip_range(op) == (0, np.inf):
        negated = graph.sole_producer(op)
        if negated and unary_of(negated) == Unary.NEG:
            return inputs_of(negated)[0], False, -1
        x, factor, offset = linear_in(graph, op, op.inputIndexes[0])
        return (x, False, -1) if (factor, offset) == (-1, 0) else (op.inputIndexes[0], True, 1)
    if operands := binary_inputs(op, Binary.MAXIMUM, Binary.MINIMUM):
        for x, zero in (operands, operands[::-1]):
            if scalar(graph, zero) == 0:
                return x, binary_inputs(op, Binary.MAXIMUM) is not None, 1
    if (operands := binary_inputs(op, Binary.SUB)) and (absolute := graph.sole_producer(op, 1)):
        return (
            (operands[0], False, 2)
            if unary_of(absolute) == Unary.ABS and inputs_of(absolute) == [operands[0]]
            else None
        )
    return None
