"""Run the ops between two convolutions in the convolutions' own layout, so that the conversions around them go."""

from dataclasses import dataclass, field

import numpy as np

from graphopt.flatbuf.table import Table
from graphopt.graph.inference.reshaping import layout_order
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Axis, BinaryOp, Op, OpType, TensorConvertInfo, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.affine import affine_of, scale_table
from graphopt.passes.rules import sweep
from graphopt.passes.simplify.chains import ONE_ELEMENT_AT_A_TIME

# A packed tensor is padded to whole groups of channels, and ops run over the padding too. With fewer channels than
# this most of the work would be waste. And only ops that keep the padding finite may move: a convolution multiplies
# it by zero.
_MIN_CHANNELS = 4
_FINITE_UNARY = {Unary.ABS, Unary.NEG, Unary.SQUARE, Unary.SIGMOID, Unary.TANH, Unary.ERF, Unary.HARDSWISH}
_FINITE_UNARY |= {Unary.GELU, Unary.GELU_STANDARD, Unary.SILU}
_FINITE_BINARY = {Binary.ADD, Binary.SUB, Binary.MUL, Binary.MINIMUM, Binary.MAXIMUM, Binary.SquaredDifference}


@dataclass
class _Region:
    """Connected ops that could all run packed."""

    ops: dict[Op, list[int]] = field(default_factory=dict)  # with the inputs of each that are not constants
    tensors: dict[int, None] = field(default_factory=dict)


@sweep
def move_conversions(graph: Graph, ops: list[Op]) -> int:
    """Move ConvertTensor ops through elementwise ops and Concat, where more of them cancel than are added."""
    seen: set[Op] = set()
    place = {op: index for index, op in enumerate(ops)}
    changes = 0
    for conversion in ops:
        if conversion.type == OpType.ConvertTensor and conversion in graph and conversion.outputIndexes:
            for tensor in (*inputs_of(conversion), output_of(conversion)):
                region = _region_around(graph, tensor, seen)
                if region.ops and all(op in place for op in region.ops) and _gain(graph, region) > 0:
                    _pack(graph, region, sorted(region.ops, key=place.__getitem__))
                    changes += 1
    return changes


def _data_inputs(graph: Graph, op: Op) -> list[int] | None:
    """None if the op cannot run packed."""
    if not graph.is_editable(op) or len(op.outputIndexes or ()) != 1 or not op.inputIndexes:
        return None
    data, main = op.inputIndexes, op.main
    if isinstance(main, BinaryOp) and (affine := affine_of(graph, op)) and not (affine.is_per_channel and affine.relu):
        if affine.is_per_channel and main.opType == Binary.REALDIV and not affine.survives_float16:
            return None  # a Scale would hold the reciprocals
        data = [affine.source]
    elif isinstance(main, BinaryOp | UnaryOp):
        if main.opType not in (_FINITE_BINARY if isinstance(main, BinaryOp) else _FINITE_UNARY):
            return None
    elif (
        op.type not in ONE_ELEMENT_AT_A_TIME
        and op.type != OpType.Eltwise
        and not (op.type == OpType.Concat and isinstance(main, Axis))
    ):
        return None
    result = graph.fact(output_of(op))
    for fact in (result, *map(graph.fact, data)):
        if fact.dims is None or fact.dtype != "float32" or fact.layout not in (Layout.NCHW, Layout.NHWC):
            return None
        channels = (
            fact.dims[fact.channel_axis or 0]
            if len(fact.dims) in ((3, 4) if fact.layout == Layout.NCHW else (4,))
            else 0
        )
        if (
            (fact.rank, fact.layout) != (result.rank, result.layout)
            or not isinstance(channels, int)
            or channels < _MIN_CHANNELS
        ):
            return None
    return data


def _region_around(graph: Graph, tensor: int, seen: set[Op]) -> _Region:
    region, waiting = _Region(), [tensor]
    while waiting:
        tensor = waiting.pop()
        if tensor in region.tensors or graph.fact(tensor).layout == Layout.NC4HW4:
            continue
        region.tensors[tensor] = None
        for op in (graph.producer(tensor), *graph.readers(tensor)):
            if op and op not in seen and (data := _data_inputs(graph, op)) and tensor in (*data, output_of(op)):
                seen.add(op)
                region.ops[op] = data
                waiting += [*data, output_of(op)]
    return region


def _packed_source(graph: Graph, tensor: int) -> int | None:
    op = graph.producer(tensor)
    if op and op.type == OpType.ConvertTensor and op.inputIndexes and graph.is_editable(op):
        return op.inputIndexes[0] if graph.fact(op.inputIndexes[0]).layout == Layout.NC4HW4 else None
    return None


def _packs(graph: Graph, op: Op) -> bool:
    is_conversion = op.type == OpType.ConvertTensor and graph.is_editable(op)
    return is_conversion and graph.fact(output_of(op)).layout == Layout.NC4HW4 and not graph.is_exposed(output_of(op))


def _gain(graph: Graph, region: _Region) -> int:
    """How many conversions fewer there would be."""
    gain = 0
    for tensor in region.tensors:
        outside = [reader for reader in graph.readers(tensor) if reader not in region.ops]
        packers = sum(_packs(graph, reader) for reader in outside)
        still_needed = graph.is_exposed(tensor) or len(outside) > packers
        if graph.producer(tensor) in region.ops:
            gain += packers - still_needed
        elif _packed_source(graph, tensor) is not None:
            gain += not still_needed
        else:
            gain -= not packers
    return gain


def _pack(graph: Graph, region: _Region, in_order: list[Op]) -> None:
    packed: dict[int, int] = {}

    def conversion(tensor: int, dest: Layout) -> TensorConvertInfo:
        return TensorConvertInfo(source=graph.fact(tensor).layout or Layout.NCHW, dest=dest)

    for op in in_order:
        for tensor in region.ops[op]:
            if tensor not in packed:
                source = _packed_source(graph, tensor)
                packed[tensor] = (
                    source
                    if source is not None
                    else graph.add_op(OpType.ConvertTensor, [tensor], conversion(tensor, Layout.NC4HW4), near=op)
                )
        kind, inputs, main = _packed_form(graph, op, packed)
        packed[output_of(op)] = graph.add_op(kind, inputs, main, near=op)
    # Each old op becomes a conversion of its new twin. Those that nothing else reads then fall away.
    for op in reversed(in_order):
        if op in graph:
            tensor = output_of(op)
            graph.rewrite(
                op,
                OpType.ConvertTensor,
                [packed[tensor]],
                conversion(packed[tensor], graph.fact(tensor).layout or Layout.NCHW),
            )
    for op in in_order:
        for reader in graph.readers(output_of(op)) if op in graph else ():
            if _packs(graph, reader):
                graph.bypass(reader, [packed[output_of(op)]])


def _packed_form(graph: Graph, op: Op, packed: dict[int, int]) -> tuple[OpType, list[int], Table | None]:
    result, main = graph.fact(output_of(op)), op.main
    inputs = inputs_of(op)
    if isinstance(main, BinaryOp) and (affine := affine_of(graph, op)):
        if affine.is_per_channel:
            return OpType.Scale, [packed[affine.source]], scale_table(affine)
        # As a true scalar, the constant cannot lend the result its layout.
        scalars = {
            t: graph.add_constant(np.reshape(value, ()), near=op)
            for t in inputs
            if t != affine.source and (value := graph.constant(t)) is not None
        }
        return op.type, [scalars[t] if t in scalars else packed[t] for t in inputs], main
    if op.type == OpType.Concat and isinstance(main, Axis) and result.rank and result.layout is not None:
        main = Axis(axis=layout_order(result.rank, result.layout, Layout.NC4HW4).index(main.axis % result.rank))
    return op.type, [packed[tensor] for tensor in inputs], main
