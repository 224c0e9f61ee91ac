"""Walk an ONNX graph and lower each node, collecting the reasons of those that cannot be."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import TensorProto

from graphopt.errors import FormatError, PassError, Refusal
from graphopt.frontends.common.assembly import Assembly, Names
from graphopt.frontends.common.control import Subgraphs, open_assembly
from graphopt.frontends.common.quantization import Quantization
from graphopt.frontends.common.refusals import Refused
from graphopt.frontends.onnx import functions
from graphopt.frontends.onnx import ops as ops  # fills LOWERINGS
from graphopt.frontends.onnx.empties import may_give_nothing
from graphopt.frontends.onnx.folding import Ambiguous, can_fold, folded
from graphopt.frontends.onnx.integers import magnitude_after, refuse_overflow, with_origin
from graphopt.frontends.onnx.model import OnnxModel
from graphopt.frontends.onnx.nans import keeping_nan, tested_for_nan
from graphopt.frontends.onnx.node import LOWERINGS, Lowered, Node, Value
from graphopt.frontends.onnx.protos import COMPUTED_TYPES, HELD_AS, RANDOM_OPS, fed_inputs, needed_nodes, opsets_of
from graphopt.frontends.onnx.validation import (
    ONLY_REARRANGE,
    SEQUENCE_OPS,
    output_types,
    refuse_other_types,
    refuse_sequences,
    shape_with,
)
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import declare
from graphopt.graph.ops.constants import Constant
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.mnn.tables import OpType, SubGraphProto
from graphopt.mnn.version import Release

_CALL_SUBGRAPHS = {"If", "Loop", "Scan"}
# ONNX's inference would copy the large attributes of these, and rejects the STFT that PyTorch exports.
_SKIP_ONNX_INFERENCE = {"Constant", "STFT", "QuantizeLinear", "DequantizeLinear", *_CALL_SUBGRAPHS}
_SKIP_ONNX_INFERENCE |= SEQUENCE_OPS  # we tell it only of tensors
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf"}
_NO_NOISE = "MNN draws the same numbers on every call, so its noise has to be an input of the model"
_ONNXRUNTIMES_WITHOUT_A_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization"}


class Blocked(Exception):
    """A tensor is unknown because an earlier node was refused. That node's reason is the one to give."""


@dataclass
class Conversion:
    """What all the graphs of one model share."""

    model: OnnxModel
    program: Program
    names: Names = field(default_factory=Names)
    subgraphs: list[SubGraphProto] = field(default_factory=list)
    quantizations: list[Quantization] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)
    lost: set[str] = field(default_factory=set)  # the outputs of the nodes that were refused, or that hold one that was

    def refuse(self, kind: str, name: str, reason: object) -> None:
        self.refused.append(Refused(kind, name, str(reason)))


@dataclass
class GraphLowering:
    """Of a graph, or of the body of a function."""

    conversion: Conversion
    assembly: Assembly
    opsets: dict[str, int]
    # A Refusal stands for a tensor that cannot be held, and None for one whose node was refused.
    values: ChainMap[str, Value | Refusal | None] = field(default_factory=ChainMap)
    prefix: str = ""  # inside a function, the name of its caller; a refusal is then the caller's
    read_by: dict[str, set[str]] = field(default_factory=dict)
    tested: set[str] = field(default_factory=set)  # for NaN
    rounded: set[str] = field(default_factory=set)  # see `shows_rounding`

    @property
    def min_runtime(self) -> Release:
        return self.conversion.program.min_runtime

    def tensor(self, proto: TensorProto) -> Value:
        dtype, dims, data = self.conversion.model.tensor(proto)
        return Value(Constant(data, dtype, dims, self.conversion.program.spill), proto.data_type)

    def remember(self, quantization: Quantization) -> None:
        self.conversion.quantizations.append(quantization)

    def readers(self, name: str) -> set[str]:
        return self.read_by.get(name, set())

    def shows_rounding(self, name: str) -> bool:
        return name in self.rounded

    def branch(self, graph: onnx.GraphProto, arguments: Sequence[Value] = ()) -> list[Value]:
        inner, parameters = replace(self, values=self.values.new_child()), fed_inputs(graph)
        if len(parameters) != len(arguments):
            raise Refusal(f"its subgraph takes {len(parameters)} inputs, but is given {len(arguments)}")
        inner.add_initializers(graph)
        inner.values.update(zip((entry.name for entry in parameters), arguments, strict=True))
        return inner.lower_all(graph.node, [output.name for output in graph.output])

    @property
    def subgraphs(self) -> Subgraphs:
        return Subgraphs(self.conversion.names.unique, self.conversion.subgraphs)

    def inside(self) -> GraphLowering:
        return replace(self, assembly=open_assembly())

    def add_initializers(self, graph: onnx.GraphProto) -> None:
        for sparse in graph.sparse_initializer:
            self.values[sparse.values.name] = Refusal("sparse tensors are not supported")
        for proto in graph.initializer:
            try:
                self._bind(proto.name, self.tensor(proto), is_new=False)
            except Refusal as refusal:
                self.values[proto.name] = refusal

    def lower_all(self, nodes: Iterable[onnx.NodeProto], outputs: list[str]) -> list[Value]:
        needed, self.read_by = needed_nodes(nodes, outputs)
        self.tested, self.rounded = tested_for_nan(needed), _cast_or_compared(needed)
        outer_node = self.assembly.node
        for proto in needed:
            self.assembly.node = self.prefix + next(filter(self.readers, proto.output))
            self.assembly.module = _module_of(proto) or (self.assembly.module if self.prefix else None)
            refusals = len(self.conversion.refused)
            self._lower(proto)
            if len(self.conversion.refused) > refusals:
                self.conversion.lost.update(proto.output)
        self.assembly.node = outer_node
        return [self._value(name) for name in outputs]

    def expand(self, node: Node) -> list[Value | None]:
        return self._call(functions.body_for(node, self._schema(node.proto)), node)

    def _call(self, function: onnx.FunctionProto, node: Node) -> list[Value | None]:
        prefix = f"{self.prefix}{node.proto.name or node.proto.output[0]}/"
        inner = GraphLowering(self.conversion, self.assembly, self.opsets | opsets_of(function), prefix=prefix)
        inner.values.update({name: value for name, value in zip(function.input, node.values, strict=False) if value})
        wanted = [name for position, name in enumerate(function.output) if node.wants(position)]
        results = dict(zip(wanted, inner.lower_all(function.node, wanted), strict=True))
        node.unread.clear()
        return [results.get(name) for name in function.output]

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise FormatError(f"the tensor '{name}' is read before anything writes it")
        value = self.values[name]
        if isinstance(value, Value):
            return value
        raise value or Blocked

    def _schema(self, proto: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        """None for onnxruntime's own ops."""
        domain = _domain_of(proto)
        if domain in self.opsets and onnx.defs.has(proto.op_type, self.opsets[domain], domain):
            return onnx.defs.get_schema(proto.op_type, self.opsets[domain], domain)
        if _key_of(proto) in LOWERINGS and (domain or proto.op_type in _ONNXRUNTIMES_WITHOUT_A_DOMAIN):
            return None
        raise Refusal(f"ONNX does not define it in {f'the domain {domain}' if domain else 'this opset'}")

    def _lower(self, proto: onnx.NodeProto) -> None:
        types: dict[str, onnx.TypeProto] = {}
        name = proto.name or next(filter(None, proto.output))
        try:
            self._lower_or_refuse(proto, types)
        except (Refusal, Blocked) as failure:
            if self.prefix:
                raise Refusal(f"ONNX defines it with a {proto.op_type}, which is refused: {failure}") from None
            if isinstance(failure, Refusal):
                self.conversion.refuse(proto.op_type, name, failure)
            self.values.update({output: _stand_in(types.get(output)) for output in proto.output})
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise PassError(
                f"graphopt failed on the {proto.op_type} '{name}' with {error!r}; "
                "unless onnxruntime rejects that node too, this is a bug in graphopt"
            ) from error

    def _lower_or_refuse(self, proto: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> None:
        """Fills `types` even if it refuses: with those of this node's outputs, later nodes can be judged too."""
        schema, graph = self._schema(proto), self.assembly.graph
        first_new, unsupported = len(graph.scope.tensor_names), _unsupported(proto, schema)
        try:
            node = self._node(proto)
            refuse_sequences(node)
            if proto.op_type == "Identity" and any(value and value.items for value in node.values):
                self.values[proto.output[0]] = node.value(0)
                return
            if schema and proto.op_type not in _SKIP_ONNX_INFERENCE and not _is_old_group_norm(schema):
                types.update(output_types(node, schema, self.opsets))
        except (Refusal, Blocked) as failure:
            raise unsupported or failure from None
        try:
            if unsupported:
                raise unsupported
            made = self._apply_lowering(node, types)
        except Refusal as refusal:
            if isinstance(refusal, Ambiguous) or not can_fold(node, types):
                raise
            made = folded(node, types, self.opsets, refusal)
        results = dict(enumerate([made] if isinstance(made, Tensor) else made))
        for position, name in enumerate(proto.output):
            if node.wants(position):
                if (result := results.get(position)) is None:
                    raise Refusal(f"its output '{schema.outputs[position].name if schema else name}' is not supported")
                value = _described(result, types.get(name, onnx.TypeProto()), node)
                x, shape = value.tensor, shape_with(value.tensor, types.get(name, onnx.TypeProto()))
                is_new = not isinstance(x, Constant) and x.graph is graph and x.index >= first_new
                self._bind(name, value._replace(tensor=x.assume(dims=shape) if is_new else x), is_new)

    def _apply_lowering(self, node: Node, types: dict[str, onnx.TypeProto]) -> Tensor | Lowered:
        if functions.computes_on_bytes(node) and (result := types.get(node.proto.output[0])):
            return self._call(functions.body_in_int32(node, result.tensor_type.elem_type), node)
        refuse_other_types(node, types)
        refuse_overflow(node)
        lowering = LOWERINGS.get(_key_of(node.proto))
        made = lowering.lower(node) if lowering else self.expand(node)
        if isinstance(made, Tensor):
            made = keeping_nan(node, made, node.proto.output[0] in self.tested)
        if node.unread:
            raise Refusal(f"its attribute '{min(node.unread)}' is not supported")
        return made

    def _node(self, proto: onnx.NodeProto) -> Node:
        return Node(proto, self.opsets.get("", 0), [self._value(name) if name else None for name in proto.input], self)

    def _bind(self, name: str, value: Value, is_new: bool) -> None:
        if isinstance(x := value.tensor, Constant):
            x.label = x.label or self.prefix + name
        elif is_new:
            x.graph.rename(x, self.prefix + name)
        self.values[name] = value


def _unsupported(proto: onnx.NodeProto, schema: onnx.defs.OpSchema | None) -> Refusal | None:
    if schema is None or _key_of(proto) in LOWERINGS or functions.has_function(schema):
        return None
    return Refusal(_NO_NOISE if proto.op_type in RANDOM_OPS else "the op is not supported")


def _is_old_group_norm(schema: onnx.defs.OpSchema) -> bool:
    """ONNX's checker rejects it as deprecated, but it is the only one in opsets 18 to 20."""
    return schema.name == "GroupNormalization" and schema.deprecated


def _described(result: Tensor | Value, inferred: onnx.TypeProto, node: Node) -> Value:
    value = result if isinstance(result, Value) else Value(result)
    x = value.tensor
    float_type = next((given.onnx_type for given in node.values if given and given.tensor.is_float), TensorProto.FLOAT)
    onnx_type = inferred.tensor_type.elem_type or value.onnx_type or (float_type if x.is_float else TensorProto.INT64)
    value = with_origin(node, value._replace(onnx_type=onnx_type))
    is_dynamic = not x.is_constant and (x.size is None or x.elements is not None)
    may_be_empty = is_dynamic and (value.may_be_empty or may_give_nothing(node))
    return value._replace(magnitude=value.magnitude or magnitude_after(node, value), may_be_empty=may_be_empty)


def _cast_or_compared(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The tensors that are, perhaps after they are rearranged."""
    found = set[str]()
    for proto in reversed(nodes):
        to = next((attribute.i for attribute in proto.attribute if attribute.name == "to"), None)
        keeps_values = proto.op_type in ONLY_REARRANGE - {"Shape", "Size"} or to == TensorProto.FLOAT16
        if proto.op_type in _COMPARISONS or (keeps_values and not found.isdisjoint(proto.output)):
            found.update(proto.input)
        elif proto.op_type in ("Cast", "CastLike") and not keeps_values:
            found.update(proto.input[:1])
    return found


def _stand_in(inferred: onnx.TypeProto | None) -> Value | None:
    if inferred is None or inferred.tensor_type.elem_type not in COMPUTED_TYPES:
        return None
    onnx_type, shape = inferred.tensor_type.elem_type, shape_with(None, inferred)
    if shape is None:
        return None
    return Value(declare(OpType.Extra, [], None, [Fact(shape, HELD_AS[onnx_type])])[0], onnx_type)


def _domain_of(proto: onnx.NodeProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def _key_of(proto: onnx.NodeProto) -> str:
    return f"{_domain_of(proto)}.{proto.op_type}".removeprefix(".")


def _module_of(proto: onnx.NodeProto) -> str | None:
    """torch.onnx's dynamo exporter numbers its nodes, and keeps the path of each one's module in its metadata."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # as in "['', 'layer1', 'layer1.0.conv1', 'conv2d_1']"
            scopes = str(entry.value).split("'")[1::2]
            return scopes[-2] if len(scopes) > 1 else None
    return None
