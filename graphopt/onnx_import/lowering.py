"""Walk an ONNX graph and lower each node, collecting the reasons of those that cannot be."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx
from onnx import TensorProto

from graphopt.errors import FormatError, PassError
from graphopt.mnn.releases import Release
from graphopt.mnn.tables import OpType
from graphopt.onnx_import import functions, inference
from graphopt.onnx_import import ops as ops  # fills LOWERINGS
from graphopt.onnx_import.assembly import Names
from graphopt.onnx_import.inference import COMPUTED_TYPES, FLOAT_TYPES
from graphopt.onnx_import.node import LOWERINGS, Node
from graphopt.onnx_import.reading import OnnxModel, opsets_of, type_name
from graphopt.onnx_import.values import Constant, Refusal, Result, Step, Value, now, stored

# These pass a clamped integer on unchanged, or use it where clamping makes no difference.
_TAKE_CLAMPED = {"Concat": slice(None), "Identity": slice(None), "Slice": slice(1, 3)}
_GIVE_POSITIONS = {"Shape", "Size", "NonZero", "ArgMax", "ArgMin", "TopK"}


class Blocked(Exception):
    """A tensor is unknown because an earlier node was refused. That node's reason is the one to give."""


@dataclass
class Conversion:
    """What all the graphs of one model share."""

    model: OnnxModel
    floor: Release
    names: Names = field(default_factory=Names)
    refused: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # node names, by op and reason
    dim_names: Iterator[str] = field(default_factory=lambda: map("d{}".format, itertools.count()))

    def refuse(self, kind: str, name: str, reason: object) -> None:
        self.refused.setdefault((kind, str(reason)), []).append(name)


@dataclass
class Scope:
    """A graph, or the body of a function."""

    conversion: Conversion
    opsets: dict[str, int]
    # A Refusal stands for a tensor that cannot be held, and None for one whose node was refused.
    values: ChainMap[str, Value | Refusal | None] = field(default_factory=ChainMap)
    prefix: str = ""  # inside a function, the name of its caller; a refusal is then the caller's
    read_by: dict[str, set[str]] = field(default_factory=dict)

    @property
    def floor(self) -> Release:
        return self.conversion.floor

    def tensor(self, proto: TensorProto) -> Value:
        return replace(stored(self.conversion.model.constant(proto)), onnx_type=proto.data_type)

    def readers(self, name: str) -> set[str]:
        return self.read_by.get(name, set())

    def unique(self, name: str) -> str:
        return self.conversion.names.unique(name)

    def branch(self, graph: onnx.GraphProto) -> list[Value]:
        inner = replace(self, values=self.values.new_child())
        inner.add_initializers(graph)
        return inner.lower_all(graph.node, [output.name for output in graph.output])

    def add_initializers(self, graph: onnx.GraphProto) -> None:
        for sparse in graph.sparse_initializer:
            self.values[sparse.values.name] = Refusal("sparse tensors are not supported")
        for proto in graph.initializer:
            try:
                self._bind(proto.name, self.tensor(proto), -1)
            except Refusal as refusal:
                self.values[proto.name] = refusal

    def lower_all(self, nodes: Iterable[onnx.NodeProto], outputs: list[str]) -> list[Value]:
        self.read_by = {name: {""} for name in outputs}
        needed = []
        for proto in reversed(list(nodes)):
            if any(map(self.readers, proto.output)):
                for name in _names_read(proto):
                    self.read_by.setdefault(name, set()).add(proto.op_type)
                needed.append(proto)
        for proto in reversed(needed):
            self._lower(proto)
        return [self._value(name) for name in outputs]

    def expand(self, node: Node) -> list[Value | None]:
        function = functions.body_for(node, self._schema(node.proto))
        prefix = f"{self.prefix}{node.proto.name or node.proto.output[0]}/"
        inner = Scope(self.conversion, self.opsets | opsets_of(function), prefix=prefix)
        inner.values.update({name: value for name, value in zip(function.input, node.inputs, strict=False) if value})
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

    def _schema(self, proto: onnx.NodeProto) -> onnx.defs.OpSchema:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        if domain not in self.opsets or not onnx.defs.has(proto.op_type, self.opsets[domain], domain):
            raise Refusal(f"ONNX does not define it in {f'the domain {domain}' if domain else 'this opset'}")
        return onnx.defs.get_schema(proto.op_type, self.opsets[domain], domain)

    def _lower(self, proto: onnx.NodeProto) -> None:
        inferred: dict[str, onnx.TypeProto] = {}
        try:
            try:
                self._lower_or_refuse(proto, inferred)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise PassError(
                    f"graphopt failed on the {proto.op_type} '{proto.name or proto.output[0]}' with {error!r}; "
                    "unless onnxruntime rejects that node too, this is a bug in graphopt"
                ) from error
        except (Refusal, Blocked) as failure:
            if self.prefix:
                raise Refusal(f"in the {proto.op_type} that ONNX defines it by, {failure}") from None
            if isinstance(failure, Refusal):
                self.conversion.refuse(proto.op_type, proto.name or next(filter(None, proto.output)), failure)
            self.values.update({name: _stand_in(inferred.get(name)) for name in proto.output})

    def _lower_or_refuse(self, proto: onnx.NodeProto, inferred: dict[str, onnx.TypeProto]) -> None:
        """Fills `inferred` even if it refuses: with the types of this node's outputs, later nodes can be judged too."""
        schema = self._schema(proto)
        lowering = None if schema.domain else LOWERINGS.get(proto.op_type)
        if lowering is None and not functions.has_function(schema):
            with suppress(Refusal, Blocked):
                inferred.update(inference.infer(self._node(proto), schema, self.opsets))
            raise Refusal("the op is not supported")
        node, started = self._node(proto), now()
        if proto.op_type not in ("Constant", "If"):  # their attributes can be large, and their lowerings know better
            inferred.update(inference.infer(node, schema, self.opsets))
        _check_types(node, inferred)
        made = lowering.lower(node) if lowering else self.expand(node)
        if node.unread:
            raise Refusal(f"its attribute '{min(node.unread)}' is not supported")
        results = dict(enumerate([made] if isinstance(made, Value) else made))
        for position, name in enumerate(proto.output):
            if node.wants(position):
                if (value := results.get(position)) is None:
                    raise Refusal(f"its output '{schema.outputs[position].name}' is not supported")
                value = inference.described(value, inferred.get(name), self.conversion.dim_names)
                self._bind(name, replace(value, is_wide=_is_wide(value, node)), started)

    def _node(self, proto: onnx.NodeProto) -> Node:
        return Node(proto, self.opsets.get("", 0), [self._value(name) if name else None for name in proto.input], self)

    def _bind(self, name: str, value: Value, started: int) -> None:
        source = value.source
        if isinstance(source, Constant):
            source.name = source.name or self.prefix + name
        elif source.step.time > started:
            source.step.names[source.position] = self.prefix + name
            _name_helpers(source.step, self.prefix + name, started)
        self.values[name] = value


def _name_helpers(last: Step, name: str, started: int) -> None:
    """Name the steps that a node takes after its output, so that a message about one leads to the node."""
    waiting = list(last.inputs)
    while waiting:
        source = waiting.pop().source
        if isinstance(source, Result) and source.step.time > started and not source.step.names[source.position]:
            source.step.names[source.position] = f"{name}/{source.step.type.name}"
            waiting += source.step.inputs


def _is_wide(output: Value, node: Node) -> bool:
    if output.is_float or output.is_constant or output.onnx_type == TensorProto.BOOL or node.op in _GIVE_POSITIONS:
        return False
    return node.op == "If" or any(x.is_wide or (x.is_float and not x.is_constant) for x in node.operands)


def _check_types(node: Node, inferred: dict[str, onnx.TypeProto]) -> None:
    types = [found.tensor_type.elem_type for found in inferred.values() if found.HasField("tensor_type")]
    if node.op not in ("Cast", "CastLike"):  # which can widen 8-bit integers
        types += [value.onnx_type for value in node.operands]
    for onnx_type in types:
        if onnx_type and onnx_type not in COMPUTED_TYPES:
            raise Refusal(f"MNN does not compute on {type_name(onnx_type)}")
    harmless = range(len(node.inputs))[_TAKE_CLAMPED.get(node.op, slice(0))]
    if any(value and value.is_clamped and position not in harmless for position, value in enumerate(node.inputs)):
        raise Refusal("it reads an integer that does not fit MNN's int32")


def _stand_in(inferred: onnx.TypeProto | None) -> Value | None:
    if inferred is None or inferred.tensor_type.elem_type not in COMPUTED_TYPES:
        return None
    onnx_type, shape = inferred.tensor_type.elem_type, inference.shape_in(inferred)
    source = Result(Step(OpType.Extra, None, [], [None]), 0)
    return None if shape is None else Value(source, onnx_type in FLOAT_TYPES, shape, onnx_type=onnx_type)


def _names_read(proto: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, proto.input)
    for attribute in proto.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from (output.name for output in attribute.g.output)
            for inner in attribute.g.node:
                yield from _names_read(inner)
