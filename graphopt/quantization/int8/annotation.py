"""Mark the int8 regions for the runtime. In float, as GPUs run it, the model stays the same."""

from collections.abc import Mapping

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import cut
from graphopt.graph.ops.builder import Builder, binary, builder, constant, emit
from graphopt.mnn import tables as t
from graphopt.mnn.encodings import BitPacked, Encoded, ForInt8
from graphopt.mnn.int8 import Int8Params, breaks_i8mm, spreads_quant_info
from graphopt.mnn.records import segments
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array
from graphopt.mnn.weights import DEPTHWISE, Weights
from graphopt.quantization.int8.regions import LOOKUP_FUNCTIONS, Regions, arithmetic, lookup_function
from graphopt.storage.payload import Memory, Payload

# A depthwise kernel holds its bias and zero point in 32 bits, in units of the input's scale times the weights'.
_LARGEST_BIAS = 2.0**29
_SMALLEST_DEPTHWISE_SCALE = 1.01e-6  # the runtime raises one below 1e-6


def lowest_value(group: list[Tensor], regions: Regions) -> int:
    """A lookup table has no entry for -128."""
    return -127 if any(lookup_function(op) is not None and op in regions.ops for x in group for op in x.uses) else -128


def mark(graph: Graph, regions: Regions, params_of: Mapping[Tensor, Int8Params]) -> None:
    """`params_of` are for every tensor of the regions. The convolutions must have their 8-bit weights."""
    marks = dict(params_of)
    _keep_pools_in_float(graph, regions, marks)
    with Builder(graph):
        for op in regions.ops:
            _fit(graph, op, marks)
        _Fences(graph, marks).put_up([op for op in graph.ops_in_order() if op not in regions.ops])
        for op in regions.ops:
            if isinstance(op.main, t.BinaryOp) and op.main.activationType:
                _unfuse_relu(graph, op, op.main)
            elif breaks_i8mm(op, graph.output(op).shape):
                _add_spare_outputs(graph, op, marks)
    describes = {describe.index: describe for describe in graph.scope.describes}
    for x, params in marks.items():
        info = t.TensorQuantInfo(
            scale=params.scale, zero=params.zero, min=params.low, max=params.high, type=t.DataType.DT_INT8
        )
        describes.setdefault(x.index, t.TensorDescribe(index=x.index)).quantInfo = info
    graph.scope.table.extraTensorDescribe = [describes[index] for index in sorted(describes)] or None
    graph.find_grids()


def _keep_pools_in_float(graph: Graph, regions: Regions, marks: dict[Tensor, Int8Params]) -> None:
    """A pool runs in int8 if both its sides have one scale. Its last bit is enough to tell them apart."""
    groups = {x: group for group in regions.groups for x in group}
    for op in graph.ops_in_order():
        if op.type == OpType.Pooling and (x := graph.input(op)) in marks and (y := graph.output(op)) in marks:
            for each in groups[y] if marks[x][:2] == marks[y][:2] else ():
                scale = np.nextafter(np.float32(marks[each].scale), np.float32(np.inf))
                marks[each] = marks[each]._replace(scale=float(scale))


def _fit(graph: Graph, op: Op, marks: dict[Tensor, Int8Params]) -> None:
    y = graph.output(op)
    before, after = marks[graph.input(op)], marks[y]
    if weights := Weights.of(op):
        if weights.common.relu6:  # in int8 only the quantized range clips at 6
            after = marks[y] = after._replace(high=min(after.high, after.zero + round(6 / after.scale)))
        _fit_convolution(weights, before, after)
    elif (kind := lookup_function(op)) is not None:
        values = LOOKUP_FUNCTIONS[kind]((np.arange(-127, 128) - before.zero) * before.scale)
        entries = (np.rint(values / after.scale) + after.zero).clip(after.low, after.high)
        op.type, op.main = OpType.UnaryOp, t.UnaryOp(opType=kind, tableInt8=Payload.of(entries, "int8"))
    elif op.type == OpType.Eltwise and (operation := arithmetic(op)) is not None:
        op.type, op.main = OpType.BinaryOp, t.BinaryOp(opType=operation)


def _fit_convolution(weights: Weights, before: Int8Params, after: Int8Params) -> None:
    if weights.op.type in DEPTHWISE:
        _raise_tiny_scales(weights, before, after)
    quan = weights.table.quanParameter
    assert quan is not None
    quan.scaleIn, quan.scaleOut = before.scale, after.scale
    weights.table.symmetricQuan = t.QuantizedFloatParam(
        zeroPoint=before.zero, outputZeroPoint=after.zero, clampMin=after.low, clampMax=after.high
    )


def _raise_tiny_scales(weights: Weights, before: Int8Params, after: Int8Params) -> None:
    """Those of dead channels, whose weights hardly count beside their bias."""
    quan = weights.table.quanParameter
    assert quan is not None and quan.alpha is not None
    offsets = (np.abs(weights.bias) + 128 * after.scale) / before.scale
    least = np.maximum(offsets / _LARGEST_BIAS, _SMALLEST_DEPTHWISE_SCALE)
    if not ((scales := quan.alpha.array("float32")) >= least).all():
        store_depthwise(weights, np.maximum(scales, least))


def store_depthwise(weights: Weights, scales: Array) -> None:
    """Round its weights to these scales, one for each channel, with no zero point."""
    encoding, rows, reach = ForInt8.with_rows_of(weights.area), weights.shape[0], (127 * scales).astype(np.float32)
    values, header = weights.values(), encoding.header(rows, rows * weights.area)
    piece = encoding.encode(values.read(0, values.size), encoding.spanning(-reach, reach))
    weights.replace(Encoded(encoding, Memory(header + piece.data), len(header), Memory(piece.scales), 0.0))


def _add_spare_outputs(graph: Graph, op: Op, marks: dict[Tensor, Int8Params]) -> None:
    """Up to a multiple of 8. They have weights of zero, and are cut off again."""
    weights, y = Weights.of(op), graph.output(op)
    assert weights and isinstance(weights.encoding, BitPacked) and weights.stream
    encoding = weights.encoding
    scales, (rows, *_), spill = segments(weights.table)[1].payload, weights.shape, graph.program.spill
    assert scales is not None
    spare, row = -rows % 8, encoding.group
    header = encoding.header(rows + spare, (rows + spare) * row)
    data = spill.store([header, weights.stream.read(), bytes([encoding.middle]) * (spare * row)])
    scales = spill.store([scales.read(), bytes(scales.nbytes // rows * spare)])
    weights.bias, weights.common.outputCount = np.pad(weights.bias, (0, spare)), rows + spare
    weights.replace(Encoded(encoding, data, len(header), scales, 0.0))
    builder().move_to(op)
    wide = graph.divert(y, OpType.Identity, None)
    marks[wide.assume(dims=y.shape and (y.shape[0], rows + spare, *y.shape[2:]))] = marks[y]
    assert y.producer is not None
    builder().replace(y.producer, cut(wide, 1, 0, rows))


def _unfuse_relu(graph: Graph, op: Op, main: t.BinaryOp) -> None:
    """In int8 the flag clamps at the quantized value 0, not at the zero point.

    The sum inherits the ReLU's `quantInfo`, since a ReLU runs in int8 only if both sides have the very same object.
    """
    builder().move_to(op)
    total = emit(OpType.BinaryOp, graph.inputs(op), t.BinaryOp(opType=main.opType, T=main.T))
    graph.rewrite(op, OpType.ReLU, [total], t.Relu())


class _Fences:
    """The runtime spreads `quantInfo` through copies, and runs most ops between int8 tensors in int8.

    A multiplication by 1 stops both, since its constant has no `quantInfo`. No pass removes it.
    """

    def __init__(self, graph: Graph, marks: dict[Tensor, Int8Params]) -> None:
        self._graph, self._marks = graph, marks
        self._floats: dict[Tensor, Tensor] = {}

    def put_up(self, float_ops: list[Op]) -> None:
        graph, marks = self._graph, self._marks
        for op in float_ops:
            inputs, outputs = graph.inputs(op), [y for y in graph.outputs(op) if y in marks]
            is_enclosed = bool(inputs and outputs) and all(x in marks or x.dtype == "int32" for x in inputs)
            if op.type == OpType.Input or (is_enclosed and self._stays_float(op)):
                continue
            if spreads_quant_info(op) and any(x in marks for x in inputs):
                graph.set_inputs(op, [self._in_float(x, op) if x in marks else x for x in inputs])
            for y in outputs if spreads_quant_info(op) or is_enclosed else ():
                self._split(op, y, marks_inner=False)
        for y in graph.results:  # an app should read floats
            if y in marks and y.producer and y.producer.type != OpType.Input:
                self._split(y.producer, y, marks_inner=True)

    def _stays_float(self, op: Op) -> bool:
        """Between two int8 tensors."""
        if op.type == OpType.Pooling:
            return self._marks[self._graph.input(op)][:2] != self._marks[self._graph.output(op)][:2]
        is_unary = isinstance(op.main, t.UnaryOp) and op.main.opType.name not in ("NEG", "ABS", "SIGN")
        return is_unary or op.type in (OpType.ReLU, OpType.ReLU6, OpType.Sigmoid, OpType.TanH)

    def _in_float(self, x: Tensor, reader: Op) -> Tensor:
        if x not in self._floats:
            builder().move_to(reader)
            self._floats[x] = binary("MUL", x, 1.0)
        return self._floats[x]

    def _split(self, op: Op, y: Tensor, *, marks_inner: bool) -> None:
        """Have `op` write a new tensor, which a fence copies to `y`. Only one of the two is int8."""
        graph, readers = self._graph, y.readers
        builder().move_to(op)
        inner = graph.divert(y, OpType.BinaryOp, t.BinaryOp(opType=t.BinaryOpOperation.MUL))
        assert y.producer is not None
        graph.set_inputs(y.producer, [inner, builder().place(constant(1.0))])
        if marks_inner:
            self._marks[inner] = self._marks.pop(y)
            for reader in readers:
                graph.set_inputs(reader, [inner if x is y else x for x in graph.inputs(reader)])
