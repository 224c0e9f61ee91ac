"""Recognize the ops that compute `x * scale + shift` with constants, whichever ops they are."""

from typing import NamedTuple

import numpy as np

from graphopt.compat import float16
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference import Fact
from graphopt.mnn.records import size_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BatchNorm, BinaryOp, Op, OpType, Scale
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.values import Array
from graphopt.passes.rules import rule
from graphopt.storage.payload import Payload

AFFINE_OPS = (OpType.BinaryOp, OpType.Scale, OpType.BatchNorm)


class Affine(NamedTuple):
    """`scale` and `shift` are float64 vectors of one length: 1, or the length of `source` along `axis`."""

    source: Tensor
    scale: Array
    shift: Array
    axis: int | None = None
    relu: bool = False  # follows

    @property
    def is_per_channel(self) -> bool:
        return self.axis is not None

    @property
    def is_scalar(self) -> bool:
        return self.axis is None and not self.relu

    @property
    def survives_float16(self) -> bool:
        """A shift need only fit: one that underflows loses no more than the sum does."""
        return float16.survives(self.scale) and float16.fits(self.shift)


def affine_of(y: Tensor, *, any_axis: bool = False) -> Affine | None:
    """`y` as an affine map, scalar or along the channels, that keeps its input's shape and layout."""
    op = y.producer
    if op is None or op.type not in AFFINE_OPS or not op.inputs or not y.definition:
        return None
    affine = _binary(y, op.main) if isinstance(op.main, BinaryOp) else _stored(y, op)
    if affine is None or not (np.isfinite(affine.scale).all() and np.isfinite(affine.shift).all()):
        return None
    return affine if any_axis or affine.axis in (None, affine.source.fact.channel_axis) else None


def _binary(y: Tensor, main: BinaryOp) -> Affine | None:
    operands = y.operands
    if len(operands) != 2 or main.activationType not in (0, 1):
        return None
    left, right = operands[0].constant, operands[1].constant
    side, value = (0, left) if right is None else (1, right)
    if value is None or value.dtype != np.float32 or not value.size or (side and left is not None):
        return None
    source = operands[1 - side]
    fits, axis = _broadcast_axis(source, operands[side].fact, y.fact, side)
    if not fits:
        return None
    numbers = value.astype(np.float64).ravel()
    match main.opType:
        case Binary.ADD:
            scale, shift = np.ones(numbers.size), numbers
        case Binary.SUB:
            scale, shift = (np.ones(numbers.size), -numbers) if side else (-np.ones(numbers.size), numbers)
        case Binary.MUL:
            scale, shift = numbers, np.zeros(numbers.size)
        case Binary.REALDIV if side and numbers.all():
            scale, shift = 1 / numbers, np.zeros(numbers.size)
        case _:
            return None
    return Affine(source, scale, shift, axis, main.activationType == 1)


def _broadcast_axis(source: Tensor, operand: Fact, result: Fact, side: int) -> tuple[bool, int | None]:
    """Whether the constant leaves the source's shape and layout as they are, and the one axis along which it varies."""
    x, shape = source.fact, operand.fixed_dims or ()
    if not shape and side:
        return True, None
    if x.dims is None or len(shape) > len(x.dims) or x.layout is None or x.layout != result.layout:
        return False, None
    long = [axis for axis, size in enumerate(shape, len(x.dims) - len(shape)) if size != 1]
    if not long:
        return True, None
    if len(long) > 1 or (x.layout == Layout.NC4HW4 and operand.layout == Layout.NHWC):
        return False, None
    return _has_length(source, long[0], max(shape)), long[0]


def _has_length(x: Tensor, axis: int, length: int) -> bool:
    """A dynamic dimension could be 1, and be broadcast. But nobody resizes the channels that an input declares."""
    size, facts = x.dims[axis], x.graph.facts
    return size == length or (size in facts.channel_sizes and facts.has_length(size, length))


def _stored(y: Tensor, op: Op) -> Affine | None:
    source = y.operands[0]
    x, main = source.fact, op.main
    if isinstance(main, Scale) and main.scaleData and size_of(main.biasData) in (0, main.scaleData.nbytes):
        scale = main.scaleData.array(np.float32).astype(np.float64)
        shift = main.biasData.array(np.float32) if main.biasData and main.biasData.nbytes else np.zeros_like(scale)
    elif isinstance(main, BatchNorm) and op.type == OpType.BatchNorm:
        vectors = [
            data.array(np.float32).astype(np.float64)
            for data in (main.slopeData, main.meanData, main.varData, main.biasData)
            if data
        ]
        if len(vectors) != 4 or len({vector.size for vector in vectors}) != 1 or (vectors[2] + main.epsilon <= 0).any():
            return None
        slope, mean, variance, bias = vectors
        scale = slope / np.sqrt(variance + main.epsilon)
        shift = bias - mean * scale
    else:
        return None
    # The runtime's Scale reads any tensor as if it were NC4HW4.
    if len(op.inputs) != 1 or x.layout != Layout.NC4HW4 or x.dims is None or len(x.dims) < 2 or not scale.size:
        return None
    fits = x.dims[1] == scale.size or not isinstance(x.dims[1], int)
    if fits and (scale == scale[0]).all() and (shift == shift[0]).all():
        return Affine(source, scale[:1], shift[:1].astype(np.float64))
    return Affine(source, scale, shift.astype(np.float64), axis=1) if fits else None


def scale_table(affine: Affine) -> Scale:
    scale, shift = (Payload.of(vector, np.float32) for vector in (affine.scale, affine.shift))
    return Scale(channels=affine.scale.size, scaleData=scale, biasData=shift)


def rewrite_as(graph: Graph, op: Op, operation: Binary, source: Tensor, number: float, relu: bool = False) -> None:
    main = BinaryOp(opType=operation, activationType=int(relu))
    graph.rewrite(op, OpType.BinaryOp, [source, graph.add_constant(float(number), near=op)], main)


@rule(*AFFINE_OPS)
def merge_affine_ops(graph: Graph, op: Op) -> bool:
    """Join constant multiplications and additions in a row; on an NC4HW4 tensor, into one Scale."""
    second = affine_of(graph.output(op))
    if second is None:
        return False
    first = affine_of(second.source) if second.source.sole_producer else None
    whole = second
    if first and not first.relu:
        scale, shift = np.broadcast_arrays(first.scale * second.scale, first.shift * second.scale + second.shift)
        whole = Affine(first.source, scale, shift, second.axis if first.axis is None else first.axis, second.relu)
    if not whole.survives_float16:
        return False
    if whole.is_per_channel:
        is_done = whole is second and op.type == OpType.Scale
        if is_done or whole.relu or whole.source.layout != Layout.NC4HW4:
            return False
        graph.rewrite(op, OpType.Scale, [whole.source], scale_table(whole))
    elif whole is not second and whole.shift[0] == 0:
        rewrite_as(graph, op, Binary.MUL, whole.source, whole.scale[0], whole.relu)
    elif whole is not second and whole.scale[0] == 1:
        rewrite_as(graph, op, Binary.ADD, whole.source, whole.shift[0], whole.relu)
    elif whole is not second and not whole.relu and (channels := _nc4hw4_channels(whole.source.fact)):
        spread = Affine(whole.source, whole.scale.repeat(channels), whole.shift.repeat(channels))
        graph.rewrite(op, OpType.Scale, [whole.source], scale_table(spread))  # one pass over the data, not two
    else:
        return False
    return True


def _nc4hw4_channels(fact: Fact) -> int | None:
    channels = fact.dims[1] if fact.layout == Layout.NC4HW4 and fact.dims and len(fact.dims) == 4 else None
    return channels if isinstance(channels, int) else None
