"""A quantized tensor ends where its grid does. A GPU computes in float, so there something has to clip it.

A clip op costs the CPU two casts, since MNN has none in int8. So it stays only where nothing else does its work.
"""

import math
from collections.abc import Collection, Mapping, MutableMapping

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.rescale import rescale
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.weights import Weights
from graphopt.passes.fuse.affine import affine_of
from graphopt.passes.fuse.algebra import clip_range
from graphopt.passes.fuse.paths import MOVERS, mark_changed, path_to
from graphopt.quantization.int8.regions import LOOKUP_FUNCTIONS, lookup_function

Interval = tuple[float, float]

_ANY: Interval = -math.inf, math.inf
_RELU6 = 6.0
_LARGEST_FACTOR = 64  # beyond it, a layer's scales could become too small for the int8 kernels, or for float16
_CUBIC = 3  # Interp's resizeType that overshoots
# Each result lies between some values of the first input, so a factor passes through too.
_BLENDERS = {*MOVERS, OpType.Slice, OpType.StridedSlice, OpType.Pooling, OpType.Interp, OpType.DepthToSpace}
_FAR = 1e4  # where each function that has a lookup table is constant or linear


def drop_covered_clips(graph: Graph, clips: Mapping[Op, Int8Params], convolutions: Collection[Op]) -> None:
    """Remove a layer's own clip, such as one to ±1, if its grid ends there too. It would keep the layer in float."""
    for op, params in clips.items():
        y = path_to(graph.input(op))[0]
        if (own := y.sole_producer) is None or own in clips or (bounds := clip_range(y)) is None:
            continue
        (low, high), half_a_step = ends_of(params), 0.51 * params.scale
        is_covered = bounds[0] - half_a_step <= low and high <= bounds[1] + half_a_step
        if is_covered and path_to(graph.input(own))[0].producer in convolutions:
            graph.bypass(own, graph.inputs(own))


def clip_in_convolutions(graph: Graph, clips: MutableMapping[Op, Int8Params], convolutions: Collection[Op]) -> None:
    """Between convolutions, stretch a grid that starts at 0 so that it ends at 6. The ReLU6 flag then clips it.

    The quantized values stay the same. Only their scale changes, along with those of the weights on both sides.
    """
    for op in [op for op in graph.ops_in_order() if op in clips and clips[op].zero == clips[op].low]:
        path, end = path_to(graph.input(op)), ends_of(clips[op])[1]
        writer, factor = Weights.of(path[0].sole_producer), _RELU6 / end
        if writer is None or writer.op not in convolutions or not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR:
            continue
        if is_within(_after_activation(writer), clips[op]):
            continue
        if (found := _up_to_convolutions(graph.output(op), clips, convolutions)) is None:
            continue
        tensors, readers = found
        writer.common.relu, writer.common.relu6, writer.bias = False, True, writer.bias * factor
        for weights, own in [(writer, factor), *((reader, 1 / factor) for reader in readers)]:
            is_scaled = rescale(weights, np.full((1, 1), own), graph.program.spill, may_round_halves=False)
            assert is_scaled  # 8-bit weights have float32 scales
        for clip in (x.producer for x in tensors if x.producer and x.producer in clips):
            assert isinstance(clip.main, t.Relu6)
            clips[clip] = clips[clip]._replace(scale=clips[clip].scale * factor)
            clip.main = t.Relu6(minValue=clip.main.minValue * factor, maxValue=clip.main.maxValue * factor)
        writer.op.name = graph.scope.op_name(writer.op)  # which may be that of its tensor
        mark_changed([*path, *tensors])


def _up_to_convolutions(
    start: Tensor, clips: Collection[Op], convolutions: Collection[Op]
) -> tuple[list[Tensor], list[Weights]] | None:
    """The tensors that a factor on `start` would reach, and the layers that read them. None if other ops do too."""
    tensors, readers = [start], []
    for x in tensors:
        if x.is_exposed:
            return None
        for op in x.uses:
            if op in convolutions and (weights := Weights.of(op)) and not x.graph.program.are_tied(weights):
                readers.append(weights)
            elif op in clips or blends(op) or pads_with_zeros(x.graph, op):
                tensors += x.graph.outputs(op)
            elif op.type not in READ_ONLY_SHAPES:
                return None
    return tensors, readers


def needed_clips(graph: Graph, clips: Mapping[Op, Int8Params]) -> set[Op]:
    """Those whose input can pass an end of their grid by more than a step."""
    intervals: dict[Tensor, Interval] = {}
    needed = set()
    for op in graph.ops_in_order():
        given = [intervals.get(x, _ANY) for x in graph.inputs(op)]
        if op in clips and not is_within(given[0], clips[op]):
            needed.add(op)
        intervals |= {y: _interval_of(y, op, given) for y in graph.outputs(op)}
    return needed


def _interval_of(y: Tensor, op: Op, given: list[Interval]) -> Interval:
    if y.dtype == "uint8":
        return 0, 255
    if weights := Weights.of(op):
        return _after_activation(weights)
    if op.type == OpType.Softmax:
        return 0, 1
    if not given:
        return _ANY
    low, high = given[0]
    if bounds := clip_range(y):
        return min(max(low, bounds[0]), bounds[1]), min(max(high, bounds[0]), bounds[1])
    if blends(op) or op.type == OpType.Cast:
        return low, high
    if op.type == OpType.Concat or pads_with_zeros(y.graph, op):
        parts = given if op.type == OpType.Concat else [given[0], (0, 0)]
        return min(part[0] for part in parts), max(part[1] for part in parts)
    if (kind := lookup_function(op)) is not None:
        values = LOOKUP_FUNCTIONS[kind](
            np.r_[max(low, -_FAR), np.linspace(-4, 4, 801).clip(low, high), min(high, _FAR)]
        )
        return float(values.min()), float(values.max())
    if (affine := affine_of(y)) and affine.is_scalar and affine.source is y.operands[0] and affine.scale[0] > 0:
        return low * affine.scale[0] + affine.shift[0], high * affine.scale[0] + affine.shift[0]
    return _ANY


def _after_activation(weights: Weights) -> Interval:
    return (0, _RELU6) if weights.common.relu6 else (0, math.inf) if weights.common.relu else _ANY


def blends(op: Op) -> bool:
    if isinstance(op.main, t.ReductionParam):
        return op.main.operation == t.ReductionType.MEAN
    return op.type in _BLENDERS and not (isinstance(op.main, t.Interp) and op.main.resizeType == _CUBIC)


def pads_with_zeros(graph: Graph, op: Op) -> bool:
    return op.type == OpType.Padding and all(x.number == 0 for x in graph.inputs(op)[2:])


def ends_of(params: Int8Params) -> Interval:
    return (params.low - params.zero) * params.scale, (params.high - params.zero) * params.scale


def is_within(interval: Interval, params: Int8Params) -> bool:
    """To a step, and a clip that marks a grid is a little wider than that grid."""
    low, high = ends_of(params)
    return low - 1.5 * params.scale <= interval[0] and interval[1] <= high + 1.5 * params.scale
