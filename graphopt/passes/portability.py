"""Respell what only some releases and back ends get right, so that it means the same on all."""

import math

from graphopt.graph.inference import UNKNOWN
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.graph.quirks import norm_is_portable
from graphopt.mnn import releases
from graphopt.mnn.clipping import LARGEST_FLOAT, finite_bounds
from graphopt.mnn.encodings import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.mnn.padding import stated_pads, states_both_forms
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import (
    BinaryOp,
    Convolution2D,
    Flatten,
    LayerNorm,
    Op,
    OpType,
    Pool,
    Relu6,
    Reshape,
    SqueezeParam,
    UnaryOp,
)
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.rules import rule


@rule(*CONVOLUTIONS, *DECONVOLUTIONS, OpType.Pooling, OpType.ReLU6, OpType.UnaryOp, OpType.LayerNorm)
def make_portable(graph: Graph, op: Op) -> bool:
    """Respell padding, infinite clips, norms and ops newer than --min-runtime, so that all runtimes agree."""
    match op.main:
        case (Pool() as window) | Convolution2D(common=window) if window and not states_both_forms(window):
            window.padY, window.padX = stated_pads(window)[:2]
        case Relu6(minValue=low, maxValue=high) as clip if math.isinf(low) or math.isinf(high):
            clip.minValue, clip.maxValue = finite_bounds(low, high)
        case UnaryOp(opType=Unary.SILU) if graph.program.floor < releases.SILU.first:
            x = inputs_of(op)[0]
            gate = graph.add_op(OpType.UnaryOp, [x], UnaryOp(opType=Unary.SIGMOID), near=op)
            graph.rewrite(op, OpType.BinaryOp, [x, gate], BinaryOp(opType=Binary.MUL))
        case LayerNorm(axis=[*axes], group=1) as norm if _is_awkward(graph, op, axes):
            x = inputs_of(op)[0]
            first = (graph.fact(x).rank or 0) - len(axes)
            rows = graph.add_op(OpType.Flatten, [x], Flatten(axis=first), near=op)
            rows = graph.add_op(OpType.Unsqueeze, [rows], SqueezeParam(squeezeDims=[0]), near=op)
            norm.axis = [-1]
            normal = graph.add_op(OpType.LayerNorm, [rows], norm, near=op)
            shape = graph.add_op(OpType.Shape, [x], near=op, defaultDimentionFormat=Layout.NCHW)
            graph.rewrite(op, OpType.Reshape, [normal, shape], Reshape(dimType=Layout.NCHW))
        case _:
            return False
    return True


def _is_awkward(graph: Graph, norm: Op, axes: list[int]) -> bool:
    """Whether a norm over the last axes has a rank that OpenCL gets wrong."""
    x = graph.fact(inputs_of(norm)[0]) if len(inputs_of(norm)) == 1 else UNKNOWN
    if not x.rank or x.layout not in (Layout.NCHW, Layout.NHWC) or norm.defaultDimentionFormat == Layout.NC4HW4:
        return False
    is_last = [axis % x.rank for axis in axes] == list(range(x.rank - len(axes), x.rank))
    return bool(axes) and is_last and not norm_is_portable(x.rank, len(axes))


def shield_deconvolutions(graph: Graph) -> None:
    """For the oldest releases, put a copy between an input and a deconvolution. Any pass would take it out again."""
    for op in graph.scope.input_ops() if graph.program.floor < releases.DECONVOLVED_INPUT.first else ():
        x = output_of(op)
        for reader in graph.readers(x):
            if reader.type in DECONVOLUTIONS and inputs_of(reader)[0] == x:
                unbounded = Relu6(minValue=-LARGEST_FLOAT, maxValue=LARGEST_FLOAT)
                copy = graph.add_op(OpType.ReLU6, [x], unbounded, near=reader)
                graph.set_inputs(reader, [copy, *inputs_of(reader)[1:]])
