"""Fold constant arithmetic, activations and padding into convolutions."""

import numpy as np

from graphopt.errors import FormatError
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.mnn.encodings import CONVOLUTIONS, DECONVOLUTIONS, DEPTHWISE
from graphopt.mnn.padding import explicit_pads, gpus_miss, set_pads
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType, PadMode, PadParam, PadValueMode, Relu, Relu6
from graphopt.mnn.values import Array, convolution_weights
from graphopt.passes.fuse.affine import AFFINE_OPS, Affine, affine_of, rewrite_as
from graphopt.passes.fuse.paths import Layer, axis_through, layer_of, path_before, take_over
from graphopt.passes.rules import rule
from graphopt.quant import float16
from graphopt.quant.reencode import is_embedding_table
from graphopt.quant.rescale import Rescaler
from graphopt.storage.payload import Payload

# x * s + t may become (x + t / s) * s only while that stays far inside float16, which phones compute in.
_MAX_PULLED_SHIFT = 256.0
_MAX_MERGED = 1 << 22
_SWITCHED_OFF = 1e-3
# A Winograd transform sums its inputs with a gain of about 100, so inputs that this factor brings down to about 1
# are the largest that are sure not to overflow float16 there.
_LEAST_FACTOR_BEFORE_WINOGRAD = 1 / 512


def _bias(layer: Layer) -> Array:
    assert layer.conv.bias is not None
    return layer.conv.bias.array(np.float32).astype(np.float64)


def _apply(graph: Graph, layer: Layer, factors: Array, bias: Array) -> bool:
    """`factors` broadcasts over the weights' first two axes."""
    is_scaled = not (factors == 1).all()
    if not float16.fits(bias) or (is_scaled and _is_tied(graph, layer)):
        return False
    factors = np.broadcast_to(factors, (layer.shape[0], factors.shape[1]))
    try:
        if is_scaled and _suffers_in_float16(layer, factors):
            return False
        if not graph.program.helper(Rescaler).rescale(layer.conv, factors):
            return False
    except FormatError:  # weights that make no sense are `check`'s to report
        return False
    layer.conv.bias = Payload.of(bias, np.float32)
    return True


def _suffers_in_float16(layer: Layer, factors: Array) -> bool:
    """Whether the factors would make a weight overflow, or sink much of an output channel into the subnormals."""
    squares, peaks = float16.magnitudes(convolution_weights(layer.conv), *factors.shape)
    if not float16.fits(peaks * factors):
        return True
    if layer.op.type == OpType.Deconvolution:  # its outputs are on the second axis
        squares, factors = squares.T, factors.T
    sunk = float16.sinks(float16.sinking_error(squares), float16.sinking_error(squares, factors))
    # Training switches some channels off with a factor that is a subnormal itself, so that they are lost either way.
    largest = np.abs(factors).max(1)
    is_off = (largest < float16.SMALLEST_NORMAL) & (largest < _SWITCHED_OFF * largest.max())
    return bool((sunk & ~is_off).any())


def _is_tied(graph: Graph, layer: Layer) -> bool:
    """Changing weights that are also an embedding table would mean storing them twice."""
    weights = layer.conv.weight or (layer.conv.quanParameter.buffer if layer.conv.quanParameter else None)
    return is_embedding_table(graph.program.document, layer.conv) or (
        weights is not None and graph.program.is_also_a_constant(weights)
    )


@rule(*AFFINE_OPS)
def fuse_affine_into_previous_conv(graph: Graph, op: Op) -> bool:
    """Fold BatchNorm, Scale, or a constant Mul, Add, Sub or Div into the convolution before it."""
    affine = affine_of(graph, op, any_axis=True)
    if affine is None:
        return False
    source, movers = path_before(graph, op, affine.source)
    layer = layer_of(graph, source)
    if layer is None or not _along_channels(graph, affine, layer, movers):
        return False
    # Only a positive factor can pass back through a ReLU.
    if layer.is_activated and (layer.common.relu6 or affine.shift.any() or (affine.scale <= 0).any()):
        return False
    factors = affine.scale[None] if layer.op.type == OpType.Deconvolution else affine.scale[:, None]
    if not _apply(graph, layer, factors, _bias(layer) * affine.scale + affine.shift):
        return False
    if affine.relu:
        layer.common.relu = True
    take_over(graph, op, layer.op, movers)
    return True


def _along_channels(graph: Graph, affine: Affine, layer: Layer, movers: list[Op]) -> bool:
    channel_axis = graph.fact(output_of(layer.op)).channel_axis
    return affine.axis is None or (
        affine.scale.size == layer.common.outputCount and axis_through(graph, movers, channel_axis) == affine.axis
    )


@rule(*CONVOLUTIONS, *DECONVOLUTIONS)
def fuse_affine_into_next_conv(graph: Graph, op: Op) -> bool:
    """Fold constant arithmetic into the convolution after it. Before a padded one, only the factor can go."""
    changed = False
    while (layer := layer_of(graph, op)) and _fold_input(graph, layer):
        changed = True
    return changed


def _fold_input(graph: Graph, layer: Layer) -> bool:
    op, movers = path_before(graph, layer.op, inputs_of(layer.op)[0])
    affine = affine_of(graph, op, any_axis=True) if op else None
    if op is None or affine is None or affine.relu:
        return False
    channel_axis = graph.fact(inputs_of(layer.op)[0]).channel_axis
    if affine.is_per_channel and (channel_axis is None or axis_through(graph, movers, affine.axis) != channel_axis):
        return False
    factors, shifts = (_by_input_channel(layer, vector) for vector in (affine.scale, affine.shift))
    if factors is None or shifts is None:
        return False
    if _may_use_winograd(layer) and np.abs(affine.scale).max() < _LEAST_FACTOR_BEFORE_WINOGRAD:
        return False
    bias = _bias(layer)
    if affine.shift.any():
        # Padding adds zeros that were never shifted, and a deconvolution's outputs each see other inputs.
        if layer.op.type in DECONVOLUTIONS or explicit_pads(layer.common) != [0] * 4:
            return _pull_factor_past_shift(graph, op, affine)
        try:
            bias = bias + _response(layer, shifts)
        except FormatError:
            return False
    if not _apply(graph, layer, factors, bias):
        return False
    for mover in movers:
        graph.renew_output(mover)
    reader = movers[0] if movers else layer.op
    graph.set_inputs(reader, [affine.source, *inputs_of(reader)[1:]])
    return True


def _may_use_winograd(layer: Layer) -> bool:
    common = layer.common
    is_dense = (common.strideX, common.strideY, common.dilateX, common.dilateY) == (1, 1, 1, 1)
    return layer.op.type == OpType.Convolution and is_dense and common.kernelX == common.kernelY > 1


def _by_input_channel(layer: Layer, vector: Array) -> Array | None:
    """A value for each input channel, spread over the weights' first two axes."""
    rows, columns = layer.shape[:2]
    if vector.size == 1:
        return vector[:, None]
    if layer.op.type in DEPTHWISE | DECONVOLUTIONS:
        return vector[:, None] if vector.size == rows else None
    groups, spare = divmod(vector.size, columns)
    return (
        None
        if spare or not groups or rows % groups
        else np.repeat(vector.reshape(groups, columns), rows // groups, axis=0)
    )


def _response(layer: Layer, shifts: Array) -> Array:
    """What a constant input adds to each output channel."""
    rows, columns, height, width = layer.shape
    shifts, parts = np.broadcast_to(shifts, (rows, columns)), []
    for done, chunk in convolution_weights(layer.conv).rows(rows):
        sums = chunk.reshape(-1, columns, height * width).sum(2, dtype=np.float64)
        parts.append(np.einsum("oi,oi->o", sums, shifts[done : done + len(sums)]))
    return np.concatenate(parts)


def _pull_factor_past_shift(graph: Graph, add: Op, shift: Affine) -> bool:
    """x * s + t becomes (x + t / s) * s, whose factor can then be folded."""
    multiply = graph.sole_producer(add, inputs_of(add).index(shift.source))
    factor = affine_of(graph, multiply) if multiply else None
    if (
        factor is None
        or factor.relu
        or factor.is_per_channel
        or shift.is_per_channel
        or factor.shift[0]
        or shift.scale[0] != 1
    ):
        return False
    if not factor.scale[0] or abs(shift.shift[0] / factor.scale[0]) > _MAX_PULLED_SHIFT:
        return False
    if not float16.survives(factor.scale):
        return False
    assert multiply is not None
    graph.renew_output(multiply)
    rewrite_as(graph, multiply, Binary.ADD, factor.source, shift.shift[0] / factor.scale[0])
    rewrite_as(graph, add, Binary.MUL, output_of(multiply), factor.scale[0])
    return True


@rule(OpType.Convolution)
def merge_convolutions(graph: Graph, op: Op) -> bool:
    """Make one convolution of a linear one and the 1x1 after it, where that is less work."""
    first, second = layer_of(graph, graph.sole_producer(op)), layer_of(graph, op)
    if first is None or second is None or first.op.type != OpType.Convolution or first.is_activated:
        return False
    (middle, inputs, height, width), outputs = first.shape, second.shape[0]
    row = inputs * height * width
    is_pointwise = second.shape[1:] == (middle, 1, 1) and second.common.strideX == second.common.strideY == 1
    if not is_pointwise or explicit_pads(second.common) != [0] * 4 or outputs * row >= middle * (row + outputs):
        return False
    x = graph.fact(inputs_of(first.op)[0])
    is_ungrouped = first.common.group == 1 and x.dims and x.dims[x.channel_axis or 0] == inputs
    # Encoded weights would have to be rounded anew, and large ones held in memory.
    if (
        not is_ungrouped
        or first.conv.quanParameter
        or second.conv.quanParameter
        or middle * (row + outputs) > _MAX_MERGED
    ):
        return False
    if _is_tied(graph, first) or _is_tied(graph, second):
        return False
    inner, outer = (convolution_weights(layer.conv).array().reshape(layer.shape[0], -1) for layer in (first, second))
    weights, bias = outer.astype(np.float64) @ inner, outer @ _bias(first) + _bias(second)
    before, after = (float16.sinking_error(np.square(rows).mean(1, keepdims=True)) for rows in (outer, weights))
    if not float16.fits(weights) or not float16.fits(bias) or float16.sinks(before, after).any():
        return False
    first.conv.weight, first.conv.bias = Payload.of(weights, np.float32), Payload.of(bias, np.float32)
    first.common.outputCount, first.common.relu, first.common.relu6 = outputs, second.common.relu, second.common.relu6
    graph.absorb(op, into=first.op)
    return True


def clip_range(op: Op) -> tuple[float, float] | None:
    if op.type == OpType.ReLU:
        return None if isinstance(op.main, Relu) and op.main.slope else (0.0, np.inf)
    if op.type != OpType.ReLU6 or len(inputs_of(op)) != 1:
        return None
    main = op.main if isinstance(op.main, Relu6) else Relu6()
    return main.minValue, np.inf if main.maxValue > 3e38 else main.maxValue


@rule(OpType.ReLU, OpType.ReLU6)
def fuse_relu_into_conv(graph: Graph, op: Op) -> bool:
    """Turn a ReLU or a ReLU6 into a flag of the convolution before it."""
    bounds = clip_range(op)
    if bounds not in ((0, np.inf), (0, 6)) or not op.inputIndexes:
        return False
    source, movers = path_before(graph, op, op.inputIndexes[0])
    layer = layer_of(graph, source)
    if layer is None:
        return False
    layer.common.relu6 = layer.common.relu6 or bounds == (0, 6)
    layer.common.relu = not layer.common.relu6
    take_over(graph, op, layer.op, movers)
    return True


@rule(*CONVOLUTIONS)
def fuse_padding_into_conv(graph: Graph, op: Op) -> bool:
    """Turn zero padding of the height and width into the padding of the convolution after it."""
    layer = layer_of(graph, op)
    if layer is None or layer.common.padMode == PadMode.SAME or (own := explicit_pads(layer.common)) is None:
        return False
    padding, movers = path_before(graph, op, inputs_of(op)[0])
    if padding is None or padding.type != OpType.Padding or any(mover.type != OpType.ConvertTensor for mover in movers):
        return False
    source, *operands = inputs_of(padding)
    x, values = graph.fact(source), [graph.constant(tensor) for tensor in operands]
    if isinstance(padding.main, PadParam) and padding.main.mode != PadValueMode.CONSTANT:
        return False
    if x.rank != 4 or x.layout is None or not values or values[0] is None or values[0].size != 8 or values[0].min() < 0:
        return False
    if any(fill is None or fill.any() for fill in values[1:]):
        return False
    batch, channels, rows, columns = (
        values[0].reshape(4, 2)[[0, 3, 1, 2] if x.layout == Layout.NHWC else slice(None)].tolist()
    )
    if any(batch + channels):
        return False
    pads = [a + b for a, b in zip(own, [rows[0], columns[0], rows[1], columns[1]], strict=True)]
    if op.type == OpType.Convolution and gpus_miss(layer.common, pads):
        return False
    layer.common.padMode = PadMode.CAFFE
    set_pads(layer.common, pads)
    for mover in movers:  # anew, since their shapes change
        source = graph.add_op(mover.type, [source], mover.main, near=mover)
    graph.set_inputs(op, [source])
    return True
