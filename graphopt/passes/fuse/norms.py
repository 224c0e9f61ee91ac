"""Recognize LayerNorm and RMSNorm that are decomposed in arithmetic."""

import math
from collections.abc import Iterator

import numpy as np

from graphopt.compat import float16
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.elementwise import reduced_axes
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import LayerNorm, Op, OpType, ReductionParam, ReductionType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array
from graphopt.passes.fuse.algebra import as_binary, either_way, linear_in, scalar, unary_of
from graphopt.passes.rules import rule
from graphopt.storage.payload import Payload

_EXPONENTS = {Unary.SQRT: 0.5, Unary.RSQRT: -0.5, Unary.SQUARE: 2.0, None: None}


@rule(OpType.BinaryOp)
def fuse_norms(graph: Graph, op: Op) -> bool:
    """Make one op of a LayerNorm or an RMSNorm over the last axes."""
    y = graph.output(op)
    for centered, under_root in _quotients(y):
        variance, factor, epsilon = linear_in(under_root)
        mean = _mean_over_last_axes(variance)
        if mean is None or factor != 1 or epsilon < 0 or not variance.sole_reader:
            continue
        squares, axes = mean
        operands = _centering(centered, axes)
        if _squared(squares) is not centered and operands not in either_way(squares, Binary.SquaredDifference):
            continue
        # If something else needs the centered tensor, it stays, and what remains is its RMSNorm.
        is_private = set(centered.uses) <= {op, squares.producer} and not centered.is_exposed
        x = operands[0] if operands and is_private else centered
        if x.layout not in (Layout.NCHW, Layout.NHWC) or not x.is_float or not x.fact.has_type_of(y.fact):
            continue
        norm = LayerNorm(axis=list(range(-axes, 0)), epsilon=epsilon, useRMSNorm=x is centered)
        op.defaultDimentionFormat = Layout.NHWC  # NC4HW4 here would select the LLM variant
        graph.rewrite(op, OpType.LayerNorm, [x], norm)
        return True
    return False


def _quotients(y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each way to read `y` as `a / sqrt(b)`: a and b."""
    if (quotient := as_binary(y, Binary.REALDIV)) and quotient[1].sole_producer and _exponent(quotient[1]) == 0.5:
        yield quotient[0], quotient[1].operands[0]
    for root, a in either_way(y, Binary.MUL):
        wanted, quotient = -0.5, as_binary(root, Binary.REALDIV)
        if root.sole_producer and (unary_of(root) == Unary.RECIPROCAL or (quotient and scalar(quotient[0]) == 1)):
            root, wanted = root.operands[-1], 0.5
        if root.sole_producer and _exponent(root) == wanted:
            yield a, root.operands[0]


def _exponent(y: Tensor) -> float | None:
    power = as_binary(y, Binary.POW)
    return scalar(power[1]) if power else _EXPONENTS.get(unary_of(y))


def _squared(y: Tensor) -> Tensor | None:
    factors = as_binary(y, Binary.MUL)
    return y.operands[0] if (factors and factors[0] is factors[1]) or _exponent(y) == 2 else None


def _are_last(axes: list[int], rank: int) -> bool:
    return bool(axes and rank) and [axis % rank for axis in axes] == list(range(rank - len(axes), rank))


def _mean_over_last_axes(y: Tensor) -> tuple[Tensor, int] | None:
    """The tensor that is averaged, and over how many axes."""
    op = y.definition
    if op is None or not isinstance(op.main, ReductionParam) or not op.inputs:
        return None
    x, axes = y.operands[0], reduced_axes(op.main, [operand.fact for operand in y.operands])
    if op.main.operation != ReductionType.MEAN or not op.main.keepDims or not axes or not x.shape:
        return None
    return (x, len(axes)) if _are_last(sorted(axis % x.rank for axis in axes), x.rank) else None


def _centering(y: Tensor, axes: int) -> tuple[Tensor, Tensor] | None:
    """x and its mean, if `y` is their difference."""
    operands = as_binary(y, Binary.SUB)
    return operands if operands and _mean_over_last_axes(operands[1]) == (operands[0], axes) else None


def plain_norm(y: Tensor) -> LayerNorm | None:
    """The parameters of the LayerNorm over the last axes that gives `y`."""
    op = y.definition
    if op is None or op.type != OpType.LayerNorm or len(op.inputs) != 1 or not isinstance(norm := op.main, LayerNorm):
        return None
    is_plain = y.layout in (Layout.NCHW, Layout.NHWC) and norm.group == 1
    return norm if is_plain and _are_last(norm.axis or [], y.fact.rank or 0) else None


@rule(OpType.BinaryOp)
def fuse_affine_into_norm(graph: Graph, op: Op) -> bool:
    """Fold a constant Mul or Add into the gamma and beta of the LayerNorm before it."""
    y = graph.output(op)
    for x, operand in either_way(y, Binary.MUL, Binary.ADD):
        source, norm = x.sole_producer, plain_norm(x)
        if source is None or norm is None or (numbers := _along_normalized_axes(operand, x, y, norm)) is None:
            continue
        gamma, beta = np.ones_like(numbers), np.zeros_like(numbers)
        if norm.gamma and norm.beta:  # either one alone is ignored
            gamma, beta = norm.gamma.array(np.float32), norm.beta.array(np.float32)
        if not gamma.size == beta.size == numbers.size:
            continue
        if as_binary(y, Binary.ADD):
            beta = beta + numbers
        elif (gamma == 1).all() or float16.survives(gamma * numbers):  # in the first case the constant is only moved
            gamma, beta = gamma * numbers, beta * numbers
        else:
            continue
        if float16.fits(beta):
            norm.gamma, norm.beta = Payload.of(gamma, np.float32), Payload.of(beta, np.float32)
            graph.absorb(op, into=source)
            return True
    return False


def _along_normalized_axes(operand: Tensor, x: Tensor, y: Tensor, norm: LayerNorm) -> Array | None:
    """The constant that turns `x` into `y`, with a value for each element that is normalized together."""
    value, count = operand.constant, len(norm.axis or ())
    if value is None or value.dtype != np.float32 or (x.rank, x.layout) != (y.fact.rank, y.layout):
        return None
    shape = tuple(size for size in y.dims[-count:] if isinstance(size, int))
    if len(shape) != count or math.prod(value.shape[:-count]) != 1 or not np.isfinite(value).all():
        return None
    grows = not all(map(x.graph.facts.has_length, x.dims[-count:], shape))
    return None if grows else np.broadcast_to(value.reshape(value.shape[-count:]), shape).ravel()
