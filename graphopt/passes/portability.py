"""Respell what only some releases and back ends get right, so that it means the same on all."""

import math

from graphopt.graph.build.builder import builder
from graphopt.graph.build.compute import layer_norm, unary
from graphopt.graph.op_graph import Graph
from graphopt.graph.quirks import norm_is_portable
from graphopt.mnn import releases
from graphopt.mnn.clipping import finite_bounds
from graphopt.mnn.padding import stated_pads, states_both_forms
from graphopt.mnn.tables import (
    Convolution2D,
    LayerNorm,
    Op,
    OpType,
    Pool,
    Relu6,
    UnaryOp,
)
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.passes.fuse.norms import plain_norm
from graphopt.passes.rules import rule


@rule(*CONVOLUTIONS, *DECONVOLUTIONS, OpType.Pooling, OpType.ReLU6, OpType.UnaryOp, OpType.LayerNorm)
def make_portable(graph: Graph, op: Op) -> bool:
    """Respell padding, infinite clips, norms and ops newer than --min-runtime, so that all runtimes agree."""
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
        case _:
            return False
    return True
