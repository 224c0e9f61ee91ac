"""Fold constant arithmetic, activations and padding into convolutions."""

import math

import numpy as np

from graphopt.compat import float16
from graphopt.compat.padding import gpus_miss
from graphopt.errors import FormatError
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import emit
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.padding import explicit_pads, set_pads
from graphopt.mnn.rescale import rescale
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType, PadMode, PadParam, PadValueMode
from graphopt.mnn.values import Array
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, DEPTHWISE, Weights
from graphopt.passes.fuse.affine import AFFINE_OPS, Affine, affine_of, rewrite_as
from graphopt.passes.fuse.algebra import clip_range
from graphopt.passes.fuse.paths import axis_through, mark_changed, path_to, take_over, weights_of
from graphopt.passes.rules import rule
from graphopt.storage.payload import Payload
from graphopt.storage.scaled import scaled

# x * s + t may become (x + t / s) * s only while that stays far inside float16, which phones compute in.
_MAX_PULLED_SHIFT = 256.0
_MAX_MERGED = 1 << 22
_SWITCHED_OFF = 1e-3
# A Winograd transform sums its inputs with a gain of about 100, so inputs that this factor brings down to about 1
# are the largest that are sure not to overflow float16 there.
_LEAST_FACTOR_BEFORE_WINOGRAD = 1 / 512


def _apply(graph: Graph, weights: Weights, factors: Array, bias: Array) -> bool:
    """`factors` broadcasts over the weights' first two axes."""
    program, is_scaled = graph.program, not (factors == 1).all()
    # Changing weights that are also an embedding table would mean storing them twice.
    if not float16.fits(bias) or (is_scaled and program.are_tied(weights)):
        return False
    factors = np.broadcast_to(factors, (weights.shape[0], factors.shape[1]))
    try:
        if is_scaled and _suffers_in_float16(weights, factors):
            return False
        if is_scaled and weights.encoding == FLOAT32 and weights.table.weight:  # they fit float16, so cannot overflow
            weights.table.weight = scaled(weights.table.weight, factors)
        elif not rescale(weights, factors, program.spill, may_round_halves=program.approximate):
            return False
    except FormatError:  # weights that make no sense are `check`'s to report
        return False
    weights.bias = bias
    return True


def _suffers_in_float16(weights: Weights, factors: Array) -> bool:
    """Whether the factors would make a weight overflow, or make much of an output channel underflow."""
    squares, peaks = float16.magnitudes(weights.values(), *factors.shape)
    if not float16.fits(peaks * factors):
        return True
    if not float16.may_underflow(squares, factors):
        return False
    if weights.op.type == OpType.Deconvolution:  # its outputs are on the second axis
        squares, factors = squares.T, factors.T
    is_lost = float16.underflows(float16.underflow_error(squares), float16.underflow_error(squares, factors))
    # Training switches some channels off with a factor that is a subnormal itself, so that they are lost either way.
    largest = np.abs(factors).max(1)
    is_off = (largest < float16.SMALLEST_NORMAL) & (largest < _SWITCHED_OFF * largest.max())
    return bool((is_lost & ~is_off).any())


def _is_activated(weights: Weights) -> bool:
    return weights.common.relu or weights.common.relu6


@rule(*AFFINE_OPS)
def fuse_affine_into_previous_conv(graph: Graph, op: Op) -> bool:
    """Fold BatchNorm, Scale, or a constant Mul, Add, Sub or Div into the convolution before it."""
    affine = affine_of(graph.output(op), any_axis=True)
    if affine is None:
        return False
    path = path_to(affine.source)
    if not _scale_producer(graph, affine, path):
        return _fold_past_product(graph, op, affine)
    take_over(graph, op, path)
    return True


def _fold_past_product(graph: Graph, op: Op, affine: Affine) -> bool:
    """As in attention, (q @ k) * s is (q * s) @ k. A factor above 1 could make q overflow float16."""
    product, operands = affine.source.sole_producer, affine.source.operands
    if product is None or product.type not in (OpType.MatMul, OpType.BatchMatMul):
        return False
    if len(operands) != 2 or operands[0] is operands[1]:  # a bias would miss the factor, and q @ q get it twice
        return False
    if not affine.is_scalar or affine.shift.any() or abs(affine.scale[0]) > 1:
        return False
    for path in map(path_to, operands):
        if _scale_producer(graph, affine, path):
            mark_changed(path)
            graph.absorb(op, into=product)
            return True
    return False


def _scale_producer(graph: Graph, affine: Affine, path: list[Tensor]) -> bool:
    """Have the convolution at the start of the path apply `affine`, whose axis is one of the path's end."""
    weights = weights_of(graph, path[0].sole_producer)
    if weights is None:
        return False
    if affine.is_per_channel and (
        affine.scale.size != weights.common.outputCount or axis_through(path, path[0].fact.channel_axis) != affine.axis
    ):
        return False
    # Only a positive factor can pass back through a ReLU.
    if _is_activated(weights) and (weights.common.relu6 or affine.shift.any() or (affine.scale <= 0).any()):
        return False
    factors = affine.scale[None] if weights.op.type == OpType.Deconvolution else affine.scale[:, None]
    if not _apply(graph, weights, factors, weights.bias * affine.scale + affine.shift):
        return False
    if affine.relu:
        weights.common.relu = True
    return True


@rule(*CONVOLUTIONS, *DECONVOLUTIONS)
def fuse_affine_into_next_conv(graph: Graph, op: Op) -> bool:
    """Fold constant arithmetic into the convolution after it. Before a padded one, only the factor can go."""
    changed = False
    while op.inputs and _fold_input(graph, op):
        changed = True
    return changed


def _fold_input(graph: Graph, op: Op) -> bool:
    path = path_to(graph.input(op))
    affine = affine_of(path[0], any_axis=True) if path[0].sole_producer else None
    if affine is None or affine.relu or (weights := weights_of(graph, op)) is None:
        return False
    channel_axis = path[-1].fact.channel_axis
    if affine.is_per_channel and (channel_axis is None or axis_through(path, affine.axis) != channel_axis):
        return False
    factors, shifts = (_by_input_channel(weights, vector) for vector in (affine.scale, affine.shift))
    if factors is None or shifts is None:
        return False
    if _may_use_winograd(weights) and np.abs(affine.scale).max() < _LEAST_FACTOR_BEFORE_WINOGRAD:
        return False
    bias = weights.bias
    if affine.shift.any():
        # Padding adds zeros that were never shifted, and a deconvolution's outputs each see other inputs.
        if op.type in DECONVOLUTIONS or explicit_pads(weights.common) != [0] * 4:
            return _pull_factor_past_shift(path[0], affine)
        try:
            bias = bias + _response(weights, shifts)
        except FormatError:
            return False
    if not _apply(graph, weights, factors, bias):
        return False
    mark_changed(path[1:])
    graph.redirect(path[0], affine.source)
    graph.prune(path[:1])
    return True


def _may_use_winograd(weights: Weights) -> bool:
    common = weights.common
    is_dense = (common.strideX, common.strideY, common.dilateX, common.dilateY) == (1, 1, 1, 1)
    return weights.op.type == OpType.Convolution and is_dense and common.kernelX == common.kernelY > 1


def _by_input_channel(weights: Weights, vector: Array) -> Array | None:
    """A value for each input channel, spread over the weights' first two axes."""
    rows, columns = weights.shape[:2]
    if vector.size == 1:
        return vector[:, None]
    if weights.op.type in DEPTHWISE | DECONVOLUTIONS:
        return vector[:, None] if vector.size == rows else None
    groups, spare = divmod(vector.size, columns)
    return (
        None
        if spare or not groups or rows % groups
        else np.repeat(vector.reshape(groups, columns), rows // groups, axis=0)
    )


def _response(weights: Weights, shifts: Array) -> Array:
    """What a constant input adds to each output channel."""
    rows, columns, height, width = weights.shape
    shifts, parts = np.broadcast_to(shifts, (rows, columns)), []
    for done, chunk in weights.values().rows(rows):
        sums = chunk.reshape(-1, columns, height * width).sum(2, dtype=np.float64)
        parts.append(np.einsum("oi,oi->o", sums, shifts[done : done + len(sums)]))
    return np.concatenate(parts)


def _pull_factor_past_shift(y: Tensor, shift: Affine) -> bool:
    """x * s + t becomes (x + t / s) * s, whose factor can then be folded."""
    add, multiply, factor = y.producer, shift.source.sole_producer, affine_of(shift.source)
    if not (add and multiply and factor and factor.is_scalar and shift.is_scalar):
        return False
    scale, offset = factor.scale[0], shift.shift[0]
    if factor.shift[0] or shift.scale[0] != 1 or not scale or abs(offset / scale) > _MAX_PULLED_SHIFT:
        return False
    if not float16.survives(factor.scale):
        return False
    mark_changed([shift.source])
    rewrite_as(y.graph, multiply, Binary.ADD, factor.source, offset / scale)
    rewrite_as(y.graph, add, Binary.MUL, shift.source, scale)
    return True


@rule(OpType.Convolution)
def merge_convolutions(graph: Graph, op: Op) -> bool:
    """Make one convolution of a linear one and the 1x1 after it, where that is less work."""
    first = weights_of(graph, graph.sole_producer(op))
    if first is None or first.op.type != OpType.Convolution or _is_activated(first):
        return False
    second, (middle, *others) = weights_of(graph, op), first.shape
    if second is None or second.shape[1:] != (middle, 1, 1) or (second.common.strideX, second.common.strideY) != (1, 1):
        return False
    outputs, row = second.shape[0], math.prod(others)
    if explicit_pads(second.common) != [0] * 4 or outputs * row >= middle * (row + outputs):
        return False
    channels = graph.input(first.op).fact.channels
    if not isinstance(channels, int) or first.is_grouped(channels):
        return False
    # Encoded weights would have to be rounded anew, and large ones held in memory.
    if not first.encoding == second.encoding == FLOAT32 or middle * (row + outputs) > _MAX_MERGED:
        return False
    if graph.program.are_tied(first) or graph.program.are_tied(second):
        return False
    inner, outer = (weights.values().array().reshape(weights.shape[0], -1) for weights in (first, second))
    merged, bias = outer.astype(np.float64) @ inner, outer @ first.bias + second.bias
    before, after = (float16.underflow_error(np.square(rows).mean(1, keepdims=True)) for rows in (outer, merged))
    if not float16.fits(merged) or not float16.fits(bias) or float16.underflows(before, after).any():
        return False
    first.table.weight, first.bias = Payload.of(merged, np.float32), bias
    first.common.outputCount, first.common.relu, first.common.relu6 = outputs, second.common.relu, second.common.relu6
    graph.absorb(op, into=first.op)
    return True


@rule(OpType.ReLU, OpType.ReLU6)
def fuse_relu_into_conv(graph: Graph, op: Op) -> bool:
    """Turn a ReLU or a ReLU6 into a flag of the convolution before it."""
    bounds = clip_range(graph.output(op))
    if bounds not in ((0, np.inf), (0, 6)):
        return False
    path = path_to(graph.input(op))
    weights = weights_of(graph, path[0].sole_producer)
    if weights is None:
        return False
    weights.common.relu6 = weights.common.relu6 or bounds == (0, 6)
    weights.common.relu = not weights.common.relu6
    take_over(graph, op, path)
    return True


@rule(*CONVOLUTIONS)
def fuse_padding_into_conv(graph: Graph, op: Op) -> bool:
    """Turn zero padding of the height and width into the padding of the convolution after it."""
    if not op.inputs:
        return False
    padded, *moved = path_to(graph.input(op))
    movers, added = [x.producer for x in moved if x.producer], _zero_padding(padded)
    weights = weights_of(graph, op) if added and all(mover.type == OpType.ConvertTensor for mover in movers) else None
    if not (added and weights and weights.common.padMode != PadMode.SAME and (own := explicit_pads(weights.common))):
        return False
    pads = [a + b for a, b in zip(own, added, strict=True)]
    if gpus_miss(weights.common, pads, is_depthwise=op.type in DEPTHWISE):
        return False
    weights.common.padMode = PadMode.CAFFE
    set_pads(weights.common, pads)
    x = padded.operands[0]
    for mover in movers:  # anew, since their shapes change
        x = emit(mover.type, [x], mover.main)
    graph.rewrite(op, op.type, [x], op.main)
    return True


def _zero_padding(y: Tensor) -> list[int] | None:
    """Top, left, bottom and right, if those are all that sets `y` apart from an image."""
    op = y.sole_producer
    if op is None or op.type != OpType.Padding or len(op.inputs) < 2:
        return None
    if isinstance(op.main, PadParam) and op.main.mode != PadValueMode.CONSTANT:
        return None
    x, amounts, *fillers = y.operands
    if x.fact.rank != 4 or x.layout is None or not amounts.is_constant or amounts.size != 8 or amounts.array.min() < 0:
        return None
    pairs = amounts.array.reshape(4, 2)[[0, 3, 1, 2] if x.layout == Layout.NHWC else slice(None)]
    if pairs[:2].any() or any(not filler.is_constant or filler.array.any() for filler in fillers):
        return None
    return list(pairs[2:].T.ravel().tolist())
