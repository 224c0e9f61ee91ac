"""Respell what only some releases and back ends get right, so that it means the same on all."""

import math

from graphopt.compat import releases
from graphopt.compat.clip_bounds import finite_bounds
from graphopt.compat.padding import stated_pads, states_both_forms
from graphopt.compat.shapes import lacks_a_width_scale, norm_is_portable, softmax_may_race, steps_backwards_wrongly
from graphopt.graph.inference.base import INT_MAX
from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.arrange import convert, squeeze, unsqueeze
from graphopt.graph.ops.builder import builder, constant
from graphopt.graph.ops.compute import layer_norm, packed, softmax, unary
from graphopt.graph.ops.slices import slice_axis
from graphopt.graph.tensor import Tensor
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import (
    Axis,
    Convolution2D,
    Interp,
    LayerNorm,
    Op,
    OpType,
    Pool,
    Relu6,
    StridedSliceParam,
    UnaryOp,
)
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.passes.fuse.norms import plain_norm
from graphopt.passes.rules import rule
from graphopt.passes.simplify.shapes import spans_of
from graphopt.quantization.weights.embeddings import keep_bytes_on_the_cpu


@rule(
    *CONVOLUTIONS,
    *DECONVOLUTIONS,
    OpType.Pooling,
    OpType.ReLU6,
    OpType.UnaryOp,
    OpType.LayerNorm,
    OpType.Softmax,
    OpType.StridedSlice,
    OpType.Interp,
    OpType.Gather,
    OpType.GatherV2,
)
def make_portable(graph: Graph, op: Op) -> bool:
    """Respell the forms that some back end gets wrong, and ops newer than --min-runtime."""
    if op.type in (OpType.Gather, OpType.GatherV2):
        return keep_bytes_on_the_cpu(graph, op)
    y = graph.output(op)
    match op.main:
        case (Pool() as window) | Convolution2D(common=window) if window and not states_both_forms(window):
            window.padY, window.padX = stated_pads(window)[:2]
        case Relu6(minValue=low, maxValue=high) as clip if math.isinf(low) or math.isinf(high):
            clip.minValue, clip.maxValue = finite_bounds(low, high)
        case UnaryOp(opType=Unary.SILU) if graph.program.floor < releases.SILU.first:
            builder().replace(op, graph.input(op) * unary("SIGMOID", graph.input(op)))
        case LayerNorm(axis=[*axes]) as norm if plain_norm(y) and not norm_is_portable(y.rank, len(axes)):
            builder().replace(op, layer_norm(graph.input(op), norm))
        case Axis(axis=axis) if y.shape and y.layout is not None and softmax_may_race(y.shape, axis):
            plain = Layout.NCHW if y.layout == Layout.NC4HW4 else y.layout
            builder().replace(op, convert(softmax(convert(graph.input(op), plain), axis), y.layout))
        case StridedSliceParam() if steps_backwards_wrongly(op, [x.fact for x in y.operands]):
            return _gather_backwards(op, y)
        case Interp() as main if lacks_a_width_scale([x.fact for x in y.operands]):
            return _resize_as_a_picture(op, main, y)
        case _:
            return False
    return True


def _resize_as_a_picture(op: Op, main: Interp, y: Tensor) -> bool:
    x, scales = y.operands[0], y.operands[1].fact.constant
    if scales is None or scales.size != 3 or x.layout not in (Layout.NCHW, Layout.NC4HW4):
        return False
    picture = unsqueeze(convert(x, Layout.NCHW), [3])
    result = squeeze(packed(OpType.Interp, [picture, constant([*scales.flat, 1.0])], main), [3])
    builder().replace(op, convert(result, x.layout))
    return True


def _gather_backwards(op: Op, y: Tensor) -> bool:
    x, spans = y.operands[0], spans_of(op, y.operands)
    slices = []
    for span in spans or ():
        first, last = (-1, -INT_MAX) if isinstance(span.step, int) and span.step < 0 else (0, INT_MAX)
        bounds = first if span.start is None else span.start, last if span.stop is None else span.stop, span.step
        if span.drops_axis or not all(isinstance(bound, int) for bound in bounds):
            return False
        slices.append([constant(max(bound, -INT_MAX)) for bound in bounds if isinstance(bound, int)])
    if not slices or x.layout is None:
        return False
    result = convert(x, Layout.NCHW) if x.layout == Layout.NC4HW4 else x
    for axis, numbers in enumerate(slices):
        result = slice_axis(result, axis, *numbers)
    builder().replace(op, convert(result, x.layout) if x.layout == Layout.NC4HW4 else result)
    return True
