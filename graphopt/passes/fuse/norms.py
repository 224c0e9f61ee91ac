"""Recognise LayerNorm and RMSNorm that are spelt out in arithmetic."""

import math

import numpy as np

from graphopt.graph.inference.elementwise import reduced_axes
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import LayerNorm, Op, OpType, ReductionParam, ReductionType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.algebra import binary_inputs, linear_in, scalar, unary_of
from graphopt.passes.rules import rule
from graphopt.quant import float16
from graphopt.storage.payload import Payload


@rule(OpType.BinaryOp)
def fuse_norms(graph: Graph, op: Op) -> bool:
    """Make one op of a LayerNorm or an RMSNorm over the last axes."""
    for centred, root in _quotients(graph, op):
        variance, factor, epsilon = linear_in(graph, root, inputs_of(root)[0])
        mean = _mean_over_last_axes(graph, graph.producer(variance))
        if mean is None or factor != 1 or epsilon < 0 or not graph.sole_reader(variance):
            continue
        squares, axes = graph.producer(mean[0]), mean[1]
        operands = _centring(graph, centred, axes)
        squares_the_difference = operands and binary_inputs(squares, Binary.SquaredDifference) in (
            operands,
            operands[::-1],
        )
        if _squared(graph, squares) != centred and not squares_the_difference:
            continue
        # If something else needs the centred tensor, it stays, and what remains is its RMSNorm.
        whole = (
            operands is not None
            and all(reader in (op, squares) for reader in graph.readers(centred))
            and not graph.is_exposed(centred)
        )
        x = operands[0] if operands and whole else centred
        before, after = graph.fact(x), graph.fact(output_of(op))
        if before.layout not in (Layout.NCHW, Layout.NHWC) or before.dtype != "float32" or before[:3] != after[:3]:
            continue
        norm = LayerNorm(axis=list(range(-axes, 0)), epsilon=epsilon, useRMSNorm=not whole)
        op.defaultDimentionFormat = Layout.NHWC  # NC4HW4 here would select the LLM form
        graph.rewrite(op, OpType.LayerNorm, [x], norm)
        return True
    return False


def _quotients(graph: Graph, op: Op) -> list[tuple[int, Op]]:
    """Each way to read the op as `a / sqrt(b)`: a, and the op whose input is b."""
    if operands := binary_inputs(op, Binary.REALDIV):
        root = graph.sole_producer(op, 1)
        return [(operands[0], root)] if root and _exponent(graph, root) == 0.5 else []
    found = []
    for side in (0, 1) if binary_inputs(op, Binary.MUL) else ():
        root, wanted = graph.sole_producer(op, side), -0.5
        if root and (unary_of(root) == Unary.RECIPROCAL or _is_one_over(graph, root)):
            root, wanted = graph.sole_producer(root, len(inputs_of(root)) - 1), 0.5
        if root and _exponent(graph, root) == wanted:
            found.append((inputs_of(op)[1 - side], root))
    return found


def _is_one_over(graph: Graph, op: Op) -> bool:
    operands = binary_inputs(op, Binary.REALDIV)
    return operands is not None and scalar(graph, operands[0]) == 1


def _exponent(graph: Graph, op: Op | None) -> float | None:
    if operands := binary_inputs(op, Binary.POW):
        return scalar(graph, operands[1])
    return {Unary.SQRT: 0.5, Unary.RSQRT: -0.5, Unary.SQUARE: 2.0, None: None}.get(unary_of(op))


def _squared(graph: Graph, op: Op | None) -> int | None:
    if (operands := binary_inputs(op, Binary.MUL)) and operands[0] == operands[1]:
        return operands[0]
    return inputs_of(op)[0] if op and _exponent(graph, op) == 2 else None


def _mean_over_last_axes(graph: Graph, op: Op | None) -> tuple[int, int] | None:
    """The tensor that is averaged, and over how many axes."""
    if op is None or not isinstance(op.main, ReductionParam) or not graph.is_editable(op) or not op.inputIndexes:
        return None
    facts = [graph.fact(tensor) for tensor in op.inputIndexes]
    axes, rank = reduced_axes(op.main, facts), facts[0].rank
    if op.main.operation != ReductionType.MEAN or not op.main.keepDims or not axes or not rank:
        return None
    return (
        (op.inputIndexes[0], len(axes))
        if sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank))
        else None
    )


def _centring(graph: Graph, tensor: int, axes: int) -> tuple[int, int] | None:
    """x and its mean, if `tensor` is their difference."""
    op = graph.producer(tensor)
    operands = binary_inputs(op, Binary.SUB) if op and graph.is_editable(op) else None
    return (
        operands
        if operands and _mean_over_last_axes(graph, graph.producer(operands[1])) == (operands[0], axes)
        else None
    )


@rule(OpType.BinaryOp)
def fuse_affine_into_norm(graph: Graph, op: Op) -> bool:
    """Fold a constant Mul or Add into the gamma and beta of the LayerNorm before it."""
    operands = binary_inputs(op, Binary.MUL, Binary.ADD)
    for side in (0, 1) if operands else ():
        source, value = graph.sole_producer(op, side), graph.constant(inputs_of(op)[1 - side])
        norm = source.main if source and source.type == OpType.LayerNorm and len(inputs_of(source)) == 1 else None
        if source is None or not isinstance(norm, LayerNorm) or value is None or value.dtype != np.float32:
            continue
        before, after, axes = graph.fact(output_of(source)), graph.fact(output_of(op)), norm.axis or []
        if (
            not before.dims
            or before.layout not in (Layout.NCHW, Layout.NHWC)
            or (before.rank, before.layout) != (after.rank, after.layout)
        ):
            continue
        rank, inner = len(before.dims), (after.dims or ())[-len(axes) :]
        shape = tuple(size for size in inner if isinstance(size, int))
        if (
            norm.group != 1
            or not axes
            or [axis % rank for axis in axes] != list(range(rank - len(axes), rank))
            or len(shape) != len(axes)
        ):
            continue
        # An open length that the constant fixes is taken at its word: nobody normalises a single element.
        grows = any(
            isinstance(old, int) and old != new for old, new in zip(before.dims[-len(axes) :], shape, strict=True)
        )
        if grows or math.prod(value.shape[: -len(axes)]) != 1 or not np.isfinite(value).all():
            continue
        numbers = np.broadcast_to(value.reshape(value.shape[-len(axes) :]), shape).ravel()
        gamma, beta = np.ones_like(numbers), np.zeros_like(numbers)
        if norm.gamma and norm.beta:  # either one alone is ignored
            gamma, beta = norm.gamma.array(np.float32), norm.beta.array(np.float32)
        if not gamma.size == beta.size == numbers.size:
            continue
        was_safe = not (norm.gamma and norm.beta) or (gamma == 1).all()  # the constant itself becomes gamma
        if binary_inputs(op, Binary.MUL):
            gamma, beta = gamma * numbers, beta * numbers
            if not was_safe and not float16.survives(gamma):
                continue
        else:
            beta = beta + numbers
        if not float16.fits(beta):
            continue
        norm.gamma, norm.beta = Payload.of(gamma, np.float32), Payload.of(beta, np.float32)
        graph.absorb(op, into=source)
        return True
    return False
