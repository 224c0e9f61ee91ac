"""MNN computes a PReLU in int8, but not a leaky ReLU."""

import numpy as np

from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.arrange import convert
from graphopt.graph.ops.builder import emit
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType, PRelu, Relu
from graphopt.passes.fuse.paths import nc4hw4_source
from graphopt.passes.rules import rule
from graphopt.storage.payload import Payload


@rule(OpType.ReLU)
def give_each_channel_a_slope(graph: Graph, op: Op) -> bool:
    """Make a PReLU of a leaky ReLU, where its input is to be had as NC4HW4."""
    x = graph.input(op)
    image = x if x.layout == Layout.NC4HW4 else nc4hw4_source(x)
    if not isinstance(op.main, Relu) or not op.main.slope or image is None or x.layout is None:
        return False
    channels = image.fact.channels
    if image.fact.rank != 4 or not isinstance(channels, int) or channels == 1:  # one slope is a leaky ReLU again
        return False
    main = PRelu(slopeCount=channels, slope=Payload.of(np.full(channels, op.main.slope), np.float32))
    y = emit(OpType.PReLU, [image], main)
    graph.replace(op, y if image is x else convert(y, x.layout))
    return True
