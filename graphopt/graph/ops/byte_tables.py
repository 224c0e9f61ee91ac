"""Gather from a constant of bytes, such as a quantized embedding table."""

import math

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.select import gather_axis
from graphopt.mnn.records import BLOB_TYPES, segments
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Axis, Blob, Op, OpType
from graphopt.storage.payload import Payload


def stored_constant(x: Tensor | None) -> tuple[Blob, Payload] | None:
    """Of a Const that is not NC4HW4, and whose data fits its shape."""
    op = x.definition if x else None
    if op is None or op.type != OpType.Const or not isinstance(blob := op.main, Blob):
        return None
    data = segments(blob)[0].payload if blob.dataType in BLOB_TYPES and blob.dataFormat != Layout.NC4HW4 else None
    is_whole = data and data.nbytes == math.prod(blob.dims or ()) * BLOB_TYPES[blob.dataType].itemsize > 0
    return (blob, data) if data and is_whole else None


def keep_bytes_on_the_cpu(graph: Graph, gather: Op) -> bool:
    """The Module API moves constants to the GPU, and Vulkan garbles a table of bytes on the way.

    A constant that is given as an axis stays on the CPU, where Vulkan leaves a Gather anyway. So the table is made the
    third input too. The op's own Axis overrides that.
    """
    inputs = graph.inputs(gather)
    axis = gather_axis(gather.main, [x.fact for x in inputs])
    if axis is None or len(inputs) < 2 or inputs[0] in inputs[2:]:
        return False
    if inputs[0].dtype not in ("uint8", "int8") or not stored_constant(inputs[0]):
        return False
    graph.rewrite(gather, OpType.GatherV2, [*inputs[:2], inputs[0]], Axis(axis=axis))
    return True
