"""Respell what only some releases and back ends get right, so that it means the same on all."""

import math

from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.mnn import releases
from graphopt.mnn.clipping import LARGEST_FLOAT, finite_bounds
from graphopt.mnn.encodings import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.mnn.padding import stated_pads, states_both_forms
from graphopt.mnn.tables import BinaryOp, Convolution2D, Op, OpType, Pool, Relu6, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.rules import rule


@rule(*CONVOLUTIONS, *DECONVOLUTIONS, OpType.Pooling, OpType.ReLU6, OpType.UnaryOp)
def make_portable(graph: Graph, op: Op) -> bool:
    """Respell padding, infinite clips and ops newer than --min-runtime, so that every runtime reads them alike."""
    match op.main:
        case (Pool() as window) | Convolution2D(common=window) if window and not states_both_forms(window):
            window.padY, window.padX = stated_pads(window)[:2]
        case Relu6(minValue=low, maxValue=high) as clip if math.isinf(low) or math.isinf(high):
            clip.minValue, clip.maxValue = finite_bounds(low, high)
        case UnaryOp(opType=Unary.SILU) if graph.program.floor < releases.SILU.first:
            x = inputs_of(op)[0]
            gate = graph.add_op(OpType.UnaryOp, [x], UnaryOp(opType=Unary.SIGMOID), near=op)
            graph.rewrite(op, OpType.BinaryOp, [x, gate], BinaryOp(opType=Binary.MUL))
        case _:
            return False
    return True


def shield_deconvolutions(graph: Graph) -> None:
    """For the oldest releases, put a copy between an input and a deconvolution. Any pass would take it out again."""
    for op in graph.scope.input_ops() if graph.program.floor < releases.DECONVOLVED_INPUT.first else ():
        x = output_of(op)
        for reader in graph.readers(x):
            if reader.type in DECONVOLUTIONS and inputs_of(reader)[0] == x:
                unbounded = Relu6(minValue=-LARGEST_FLOAT, maxValue=LARGEST_FLOAT)
                copy = graph.add_op(OpType.ReLU6, [x], unbounded, near=reader)
                graph.set_inputs(reader, [copy, *inputs_of(reader)[1:]])
