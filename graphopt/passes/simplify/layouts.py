"""Run the ops between two convolutions in the convolutions' own layout, so that the conversions around them go."""

import functools
from dataclasses import dataclass, field

from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.compat.shapes import WIDEST_PACK
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import convert
from graphopt.graph.ops.builder import builder, constant, emit
from graphopt.inference.reshape import layout_order
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Axis, BinaryOp, Op, OpType, PadParam, TensorConvertInfo, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.affine import affine_of, scale_table
from graphopt.passes.fuse.paths import MOVERS, nc4hw4_source
from graphopt.passes.rules import sweep
from graphopt.passes.simplify.chains import ONE_ELEMENT_AT_A_TIME, reshaped_from

# An NC4HW4 tensor is padded to whole groups of channels, and ops run over the padding too. With fewer channels than
# this most of the work would be waste. And only ops that keep the padding finite may move: a convolution multiplies
# it by zero.
_MIN_CHANNELS = 4
_FINITE_UNARY = {Unary.ABS, Unary.NEG, Unary.SQUARE, Unary.SIGMOID, Unary.TANH, Unary.ERF, Unary.HARDSWISH}
_FINITE_UNARY |= {Unary.GELU, Unary.GELU_STANDARD, Unary.SILU}
_FINITE_BINARY = {Binary.ADD, Binary.SUB, Binary.MUL, Binary.MINIMUM, Binary.MAXIMUM, Binary.SquaredDifference}


@dataclass
class _Region:
    """Connected ops that could all run in NC4HW4."""

    ops: dict[Op, list[Tensor]] = field(default_factory=dict)  # with the inputs of each that are not constants
    tensors: dict[Tensor, None] = field(default_factory=dict)


@sweep
def move_conversions(graph: Graph, ops: list[Op]) -> int:
    """Move ConvertTensor ops through elementwise ops, Concat and padding of channels, where fewer are then left."""
    unseen = _Unseen(graph)
    place = {op: index for index, op in enumerate(ops)}
    changes = 0
    for conversion in ops:
        if conversion.type == OpType.ConvertTensor and conversion in graph:
            for x in (*graph.inputs(conversion), *graph.outputs(conversion)):
                region = unseen.region_around(x)
                if region.ops and all(op in place for op in region.ops) and _gain(graph, region) > 0:
                    _pack(graph, region, sorted(region.ops, key=place.__getitem__))
                    changes += 1
    return changes


class _Unseen:
    """Hands out each region once, and judges each op once."""

    def __init__(self, graph: Graph) -> None:
        self._data_inputs = functools.cache(lambda op: dict.fromkeys(_data_inputs(graph, op)))
        self._seen: set[Op | Tensor] = set()

    def region_around(self, start: Tensor) -> _Region:
        region, waiting = _Region(), [start]
        while waiting:
            x = waiting.pop()
            if x in self._seen or x.layout == Layout.NC4HW4:
                continue
            self._seen.add(x)
            region.tensors[x] = None
            for op in (x.producer, *x.uses):
                if op and op not in self._seen and (data := self._data_inputs(op)) and (x in data or op is x.producer):
                    self._seen.add(op)
                    region.ops[op] = _data_inputs(x.graph, op)
                    waiting += [*region.ops[op], x.graph.output(op)]
        return region


def _data_inputs(graph: Graph, op: Op) -> list[Tensor]:
    """Empty if the op cannot run in NC4HW4."""
    if not graph.is_editable(op) or len(op.outputs) != 1:
        return []
    data, y, main = graph.inputs(op), graph.output(op), op.main
    if isinstance(main, BinaryOp) and (affine := affine_of(y)) and not (affine.is_per_channel and affine.relu):
        if affine.is_per_channel and main.opType == Binary.REALDIV and not affine.survives_float16:
            return []  # a Scale would hold the reciprocals
        data = [affine.source]
    elif _adds_zero_channels(op, y, data) or _bound_of(y) is not None:
        data = data[:1]
    elif isinstance(main, BinaryOp | UnaryOp):
        if main.opType not in (_FINITE_BINARY if isinstance(main, BinaryOp) else _FINITE_UNARY):
            return []
    elif op.type not in (*ONE_ELEMENT_AT_A_TIME, OpType.Eltwise) and not (
        op.type == OpType.Concat and isinstance(main, Axis)
    ):
        return []
    return data if all(_is_packable(x) and (x.rank, x.layout) == (y.rank, y.layout) for x in (y, *data)) else []


def _bound_of(y: Tensor) -> float | None:
    """The number, if `y` is the larger or the smaller of a tensor and a finite number."""
    main = y.producer.main if y.producer else None
    if not isinstance(main, BinaryOp) or main.opType not in (Binary.MINIMUM, Binary.MAXIMUM) or len(y.operands) != 2:
        return None
    bound = y.operands[1].number
    return bound if bound is not None and abs(bound) <= FLOAT16_MAX else None


def _adds_zero_channels(op: Op, y: Tensor, inputs: list[Tensor]) -> bool:
    """After whole groups of them. Any other padding stays where a convolution may yet absorb it."""
    is_zeros = op.type == OpType.Padding and len(inputs) == 2 and isinstance(op.main, PadParam) and not op.main.mode
    amounts = inputs[1].constant if is_zeros and (y.layout, y.fact.rank) == (Layout.NCHW, 4) else None
    if amounts is None or not isinstance(channels := inputs[0].fact.channels, int):
        return False
    added = y.fact.channels - channels if isinstance(y.fact.channels, int) else 0
    return added > 0 and channels % WIDEST_PACK == 0 and amounts.ravel().tolist() == [0, 0, 0, added, 0, 0, 0, 0]


def _is_packable(x: Tensor) -> bool:
    is_image = (x.layout, x.fact.rank) in ((Layout.NCHW, 3), (Layout.NCHW, 4), (Layout.NHWC, 4))
    return is_image and x.is_float and isinstance(channels := x.fact.channels, int) and channels >= _MIN_CHANNELS


def _packs(graph: Graph, op: Op) -> bool:
    y = graph.output(op) if op.type == OpType.ConvertTensor and graph.is_editable(op) else None
    return y is not None and y.layout == Layout.NC4HW4 and not y.is_exposed


def _gain(graph: Graph, region: _Region) -> int:
    """How many conversions fewer there would be."""
    gain = 0
    for x in region.tensors:
        outside = [reader for reader in x.uses if reader not in region.ops]
        packers = sum(_packs(graph, reader) for reader in outside)
        still_needed = x.is_exposed or len(outside) > packers
        if x.producer in region.ops:
            gain += packers - still_needed
        elif nc4hw4_source(x):
            gain += not still_needed
        else:
            gain -= not packers and not _is_copied_anyway(x, outside)
    return gain


def _is_copied_anyway(x: Tensor, other_readers: list[Op]) -> bool:
    """The runtime makes one copy of a reshape and a conversion, as after a group norm."""
    if other_readers or x.is_exposed or (source := reshaped_from(x)) is None:
        return False
    return source.producer is None or source.producer.type not in MOVERS


def _pack(graph: Graph, region: _Region, in_order: list[Op]) -> None:
    twins: dict[Tensor, Tensor] = {}
    for op in in_order:
        builder().move_to(op)
        for x in region.ops[op]:
            if x not in twins:
                twins[x] = nc4hw4_source(x) or convert(x, Layout.NC4HW4)
        twins[graph.output(op)] = _nc4hw4_twin(op, graph.output(op), twins)
    # Each old op becomes a conversion of its new twin. Those that nothing else reads then fall away.
    for op in reversed(in_order):
        if op in graph:
            y = graph.output(op)
            back = TensorConvertInfo(source=twins[y].layout or Layout.NCHW, dest=y.layout or Layout.NCHW)
            graph.rewrite(op, OpType.ConvertTensor, [twins[y]], back)
    for op in in_order:
        for reader in graph.readers(op.outputs[0]) if op in graph else ():
            if _packs(graph, reader):
                graph.bypass(reader, [twins[graph.output(op)]])


def _nc4hw4_twin(op: Op, y: Tensor, twins: dict[Tensor, Tensor]) -> Tensor:
    main = op.main
    if isinstance(main, BinaryOp) and (affine := affine_of(y)):
        if affine.is_per_channel:
            return emit(OpType.Scale, [twins[affine.source]], scale_table(affine))
        # As a true scalar, the constant cannot lend the result its layout.
        return emit(op.type, [twins[x] if x is affine.source else constant(x.number) for x in y.operands], main)
    if op.type == OpType.Concat and isinstance(main, Axis) and y.layout is not None:
        main = Axis(axis=layout_order(y.rank, y.layout, Layout.NC4HW4).index(main.axis % y.rank))
    if (bound := _bound_of(y)) is not None:
        return emit(op.type, [twins[y.operands[0]], constant(bound, is_float=True)], main)
    if op.type == OpType.Padding:
        return emit(op.type, [twins[y.operands[0]], y.operands[1]], main)
    return emit(op.type, [twins[x] for x in y.operands], main)
