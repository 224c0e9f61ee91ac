"""Lower the ops of one graph in order, and carry on past those that are refused."""

from collections.abc import Sequence

from graphopt.errors import FormatError, GraphoptError, LimitError, Refusal
from graphopt.frontends.common.assembly import Assembly
from graphopt.frontends.common.refusals import Refused
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.conversion import Conversion
from graphopt.frontends.tflite.model import name_of
from graphopt.frontends.tflite.node import LOWERINGS, Node
from graphopt.frontends.tflite.quantized import check_scales, is_quantized
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import builder
from graphopt.graph.ops.constants import Constant
from graphopt.storage.payload import Memory

_MAX_DEPTH = 32
_MAX_OPS = 200_000
_LONGEST_NAME = 120


class Blocked(Exception):
    """A value is missing because an earlier op was refused."""


class GraphLowering:
    """Adds its ops to the assembly that is open."""

    def __init__(self, conversion: Conversion, graph: t.SubGraph) -> None:
        self.conversion, self.graph, self.tensors = conversion, graph, graph.tensors or []
        self.values: dict[int, Value | None] = {}  # None where the op was refused

    def read(self, number: int) -> Value:
        if number not in self.values:
            self.values[number] = Value(self._constant(self.tensors[number]))
        if (value := self.values[number]) is None:
            raise Blocked
        return value

    def _constant(self, info: t.TensorDef) -> Tensor:
        model, dims, spill = self.conversion.model, tuple(info.shape or ()), self.conversion.program.spill
        if info.is_variable:
            raise Refusal(f"it reads the variable '{info.name}'")
        if not model.is_constant(info) and 0 not in dims:
            raise FormatError(f"'{info.name}' is read, but has no bytes, and no earlier op writes it")
        data, dtype = model.elements(info)
        if isinstance(data, Memory) and info.sparsity:
            data = spill.store(data.chunks())
        stored = Constant(data, dtype, dims, spill)
        return self.conversion.quantized.constant(info, stored) if is_quantized(info) else stored

    def lower_all(self) -> None:
        conversion, assembly = self.conversion, builder()
        assert isinstance(assembly, Assembly)
        for op in self.graph.operators or ():
            conversion.lowered += 1
            if conversion.lowered > _MAX_OPS:
                raise LimitError(f"it has more than {_MAX_OPS:,} ops, with each call of a subgraph written out")
            node = Node(conversion, self.graph, op, self.read)
            name = name_of(node.output_info()) if node.outputs else node.op
            # TensorFlow joins the names of all the ops that it fused.
            assembly.node = name.split(";")[0][:_LONGEST_NAME]
            results: Sequence[Value | None] = [None] * len(node.outputs)
            try:
                results = self._lower(node)
            except Refusal as refusal:
                conversion.refused.append(Refused(node.op, name, str(refusal)))
            except Blocked:
                pass
            self.values.update(zip(node.outputs, results, strict=True))

    def _lower(self, node: Node) -> list[Value]:
        if node.op not in LOWERINGS:
            raise Refusal("graphopt does not convert this op")
        try:
            check_scales(node.op, [self.tensors[number] for number in (*node.inputs, *node.outputs) if number != -1])
            given = LOWERINGS[node.op].lower(node)
            results = [given] if isinstance(given, Tensor | Value) else list(given)
            if len(results) != len(node.outputs):
                raise Refusal(f"it has {len(node.outputs)} outputs, and should have {len(results)}")
            values = [x if isinstance(x, Value) else Value(x, node.order) for x in results]
            for position, value in enumerate(values):
                if is_quantized(info := node.output_info(position)):
                    source = node.info(0) if node.has(0) else None
                    values[position] = self.conversion.quantized.result(info, value, node.op, source)
        except (ArithmeticError, LookupError, ValueError) as error:
            if isinstance(error, GraphoptError):
                raise
            # The format has no checker, so a lowering is the first to meet an axis or a shape that makes no sense.
            raise Refusal(f"its operands or options are not valid ({error})") from error
        return values


def subgraph(conversion: Conversion, number: int) -> t.SubGraph:
    if not 0 < number < len(conversion.model.graphs):
        raise FormatError(f"an op calls subgraph {number}, which the file lacks")
    return conversion.model.graphs[number]


def call(conversion: Conversion, number: int, arguments: Sequence[Value]) -> list[Value]:
    """Write out a subgraph in the assembly that is open, and return its outputs."""
    lowering = GraphLowering(conversion, subgraph(conversion, number))
    if len(arguments) != len(lowering.graph.inputs or ()):
        raise Refusal("its inputs do not fit those of its subgraph")
    if conversion.depth >= _MAX_DEPTH:
        raise LimitError(f"its subgraphs call each other more than {_MAX_DEPTH} deep")
    lowering.values.update(zip(lowering.graph.inputs or (), arguments, strict=True))
    conversion.depth += 1
    try:
        lowering.lower_all()
    finally:
        conversion.depth -= 1
    return [lowering.read(output) for output in lowering.graph.outputs or ()]
