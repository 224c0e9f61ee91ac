"""How a power of two on each tensor passes through each op, and the weights and constants that can take one up."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.compat.clip_bounds import finite_bounds
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import builder, constant, declare
from graphopt.graph.ops.compute import unary
from graphopt.inference.elementwise import COMPARISONS
from graphopt.mnn import tables as t
from graphopt.mnn.records import blob_of, segments
from graphopt.mnn.rescale import rescale
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array, Values, segment_values, stored_values
from graphopt.mnn.weights import Weights
from graphopt.passes.fuse.algebra import ELTWISE_OPERATIONS
from graphopt.passes.fuse.paths import MOVERS, weights_of
from graphopt.quantization.float16.exponents import Exponent, Unknowns, combined
from graphopt.quantization.weights.embeddings import FLOAT_BLOBS
from graphopt.quantization.weights.reencode import put_float32
from graphopt.storage.payload import Payload

REARRANGERS = {
    *(OpType.Identity, OpType.Slice, OpType.StridedSlice, OpType.SliceTf, OpType.Unpack, OpType.Tile, *MOVERS),
    *(OpType.Gather, OpType.GatherV2, OpType.GatherND, OpType.GatherElements, OpType.BroadcastTo, OpType.Cast),
    *(OpType.DepthToSpace, OpType.SpaceToDepth, OpType.Concat, OpType.Pack, OpType.Select, OpType.Padding, OpType.Fill),
}
_KEEP_THE_SCALE = {*REARRANGERS, OpType.ReLU, OpType.PReLU, OpType.Pooling, OpType.Pooling3D, OpType.ReLU6}
_SUMS = {Binary.ADD, Binary.SUB, Binary.MINIMUM, Binary.MAXIMUM}
_POWERS = {Unary.NEG: 1, Unary.ABS: 1, Unary.SQUARE: 2, Unary.SQRT: 0.5, Unary.RSQRT: -0.5, Unary.RECIPROCAL: -1}
_AVERAGES = {t.ReductionType.SUM, t.ReductionType.MEAN, t.ReductionType.MINIMUM, t.ReductionType.MAXIMUM}
_MOST_TERMS = 12


class Parameter(NamedTuple):
    """Numbers of an op's that will be multiplied by 2 to the `exponent`."""

    op: Op
    exponent: Exponent
    scale: Callable[[float], None]
    values: Values | None = None  # if float16 has to hold them
    multiplies: bool = False  # and so must not underflow; what is only added may


def float_values(x: Tensor) -> Values | None:
    """Of a constant of any size."""
    op = x.definition
    if op and op.type == OpType.Const and isinstance(op.main, t.Blob) and op.main.dataType in FLOAT_BLOBS:
        values = segment_values(segments(op.main)[0])
        return values if values.size == x.size and values.size else None
    return None


def changed_constant(x: Tensor, change: Callable[[Array], Array]) -> Tensor:
    """A new Const, in float32, of the same shape."""
    values, spill = float_values(x), x.graph.program.spill
    assert values is not None and x.producer is not None and isinstance(x.producer.main, t.Blob)
    data = spill.store(change(chunk.astype(np.float32)).astype(np.float32).tobytes() for chunk in values.chunks())
    blob = blob_of(data, "float32", x.fixed_dims(), x.producer.main.dataFormat)
    (made,) = declare(OpType.Const, [], blob, [x.fact._replace(value=None)])
    assert made.producer is not None
    made.producer.name = x.producer.name  # a table is a layer, and goes by that
    return made


class Scaling:
    """Whatever values the unknowns are given, the outputs stay the same."""

    def __init__(self, graph: Graph, is_float: Callable[[Tensor], bool]) -> None:
        self._graph, self._is_float, self.unknowns = graph, is_float, Unknowns()
        self.of: dict[Tensor, Exponent] = {}
        self.parameters: list[Parameter] = []
        self.extra_ops: list[Exponent] = []  # ops that are put in if their exponent is not 0
        self.operands: dict[Op, Exponent] = {}  # each convolution's input, after any such
        for op in graph.ops_in_order():
            if op.type != OpType.Const:
                result = self._through(op) if op.inputs and graph.is_editable(op) else None
                for x in graph.inputs(op) if result is None and op.type not in READ_ONLY_SHAPES else ():
                    self.unknowns.equate(self.of.get(x, {}), {})
                self.of |= {y: result or {} for y in graph.outputs(op) if is_float(y)}
        for y in graph.results:
            self.unknowns.equate(self.of.get(y, {}), {})

    def _operand(self, op: Op, position: int, multiplies: bool = False) -> Exponent:
        x = self._graph.input(op, position)
        if (values := float_values(x)) is None:
            return self.of.get(x, {})

        def scale(factor: float) -> None:
            self._swap(op, position, changed_constant(x, lambda chunk: chunk * np.float64(factor)))

        self.parameters.append(Parameter(op, exponent := self.unknowns.new(), scale, values, multiplies))
        return exponent

    def _adjustable(self, op: Op) -> Exponent:
        """Its first operand, for an op inside which values grow."""
        given = self._operand(op, 0, multiplies=True)
        if self._graph.input(op) not in self.of:
            return given
        if len(given) < _MOST_TERMS:
            extra = self.unknowns.new(is_costly=True)
            adjusted = combined((1, given), (1, extra))
        else:  # the same equation in another unknown, or a chain of products would take the square of its length
            adjusted = self.unknowns.new()
            extra = combined((1, adjusted), (-1, given))
        self.extra_ops.append(extra)

        def multiply(factor: float) -> None:
            self._swap(op, 0, self._graph.input(op) * constant(factor))

        one = stored_values(Payload.of([1], "float32"), "float32")  # float16 has to hold that factor too
        self.parameters.append(Parameter(op, extra, multiply, one))
        return adjusted

    def _swap(self, op: Op, position: int, x: Tensor) -> None:
        self._graph.set_inputs(op, [x if at == position else old for at, old in enumerate(self._graph.inputs(op))])

    def _alike(self, op: Op) -> Exponent | None:
        """All the floats that it reads, and its result."""
        inputs = self._graph.inputs(op)
        floats = [self._operand(op, at) for at, x in enumerate(inputs) if x.is_float or self._is_float(x)]
        for other in floats[1:]:
            self.unknowns.equate(floats[0], other)
        return floats[0] if floats else None

    def _through(self, op: Op) -> Exponent | None:
        """None for an op that must get its inputs as they were."""
        main, y = op.main, self._graph.output(op)
        operation = ELTWISE_OPERATIONS.get(main.type) if isinstance(main, t.Eltwise) and not main.coeff else None
        operation = main.opType if isinstance(main, t.BinaryOp) and op.type == OpType.BinaryOp else operation
        if operation in COMPARISONS or op.type in (OpType.ArgMax, OpType.ArgMin):
            return None if self._alike(op) is None else {}
        if not self._is_float(y):
            return None
        is_average = isinstance(main, t.ReductionParam) and main.operation in _AVERAGES
        if op.type in _KEEP_THE_SCALE or operation in _SUMS or is_average:
            exponent = self._alike(op)
            if exponent and op.type == OpType.ReLU6:
                self.parameters.append(Parameter(op, exponent, partial(_scale_bounds, op)))
            return exponent
        if op.type == OpType.Interp:
            return self._operand(op, 0)
        is_product = operation in (Binary.MUL, Binary.REALDIV) or op.type in (OpType.MatMul, OpType.BatchMatMul)
        if is_product and len(op.inputs) == 2:
            sign = -1 if operation == Binary.REALDIV else 1
            return combined((1, self._adjustable(op)), (sign, self._operand(op, 1, multiplies=True)))
        if operation == Binary.POW and (power := self._graph.input(op, 1).number) is not None:
            return combined((power, self._adjustable(op)))
        if isinstance(main, t.UnaryOp) and main.opType in _POWERS:
            return combined((_POWERS[main.opType], self._adjustable(op)))
        if isinstance(main, t.UnaryOp) and main.opType == Unary.LOG:
            self.extra_ops.append(exponent := self._operand(op, 0))
            self.parameters.append(Parameter(op, exponent, partial(self._offset_logarithm, op)))
            return {}
        return self._layer(op)

    def _offset_logarithm(self, op: Op, factor: float) -> None:
        builder().replace(op, unary("LOG", self._graph.input(op)) - math.log(factor))

    def _layer(self, op: Op) -> Exponent | None:
        """One whose own numbers can take up any factor on either side."""
        main, after, weights = op.main, self.unknowns.new(), weights_of(self._graph, op)
        if weights and not self._graph.program.are_tied(weights):
            before = self.operands[op] = self._adjustable(op)
            after = {} if weights.common.relu6 else after
            ratio, scale = combined((1, after), (-1, before)), partial(self._scale_weights, weights)
            self.parameters.append(Parameter(op, ratio, scale, weights.values(), multiplies=True))
            self.parameters += _vectors(op, weights.table, after, "bias")
        elif isinstance(main, t.Scale):
            ratio = combined((1, after), (-1, self._operand(op, 0)))
            self.parameters += [*_vectors(op, main, ratio, "scaleData"), *_vectors(op, main, after, "biasData")]
        elif isinstance(main, t.LayerNorm) and len(op.inputs) == 1:
            after = after if main.gamma and main.beta else {}
            self.parameters += _vectors(op, main, after, "gamma", "beta")
            square = combined((2, self._operand(op, 0)))
            self.parameters.append(Parameter(op, square, lambda k: setattr(main, "epsilon", main.epsilon * k)))
        else:
            return None
        return after

    def _scale_weights(self, weights: Weights, factor: float) -> None:
        spill = self._graph.program.spill
        if not rescale(weights, np.full((1, 1), factor), spill, may_round_halves=False):
            put_float32(weights, weights.values().array().astype(np.float32) * np.float32(factor), spill)

    def apply(self) -> list[Op]:
        """Returns the ops that changed."""
        changed: dict[Op, None] = {}
        for op, exponent, scale, *_ in self.parameters:
            if power := self.unknowns.value(exponent):
                op.name = op.name or self._graph.output(op).name  # which it went by
                builder().move_to(op)
                scale(2.0**power)
                changed[op] = None
        return list(changed)


def _vectors(op: Op, table: object, exponent: Exponent, *fields: str) -> Iterator[Parameter]:
    def scale(field: str, factor: float) -> None:
        old = getattr(table, field)
        setattr(table, field, old.of(old.array("float32") * np.float64(factor), "float32"))

    for field in fields:
        if payload := getattr(table, field):
            values = stored_values(payload, "float32")
            yield Parameter(op, exponent, partial(scale, field), values, field in ("scaleData", "gamma"))


def _scale_bounds(op: Op, factor: float) -> None:
    old = op.main if isinstance(op.main, t.Relu6) else t.Relu6()
    low, high = finite_bounds(old.minValue * factor, old.maxValue * factor)
    op.main = t.Relu6(minValue=low, maxValue=high)
