"""An ONNX model's graph, as the `onnx` package's messages. Its weights stay in their files."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto

from graphopt.errors import FormatError, OptionError, Refusal, RunError, UnsupportedError, file_errors, path_of
from graphopt.mnn.document import Original
from graphopt.mnn.interface import Interface, Operation, Port, describe
from graphopt.mnn.loading import Source
from graphopt.onnx_import.reading import OnnxFile, StoredTensor
from graphopt.protobuf import Message
from graphopt.storage.payload import Computed, Memory
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import write_payloads

OnnxSource = Source | onnx.ModelProto

OLDEST_OPSET = 11
FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
COMPUTED_TYPES = {*FLOAT_TYPES, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
# The types that an input or a constant may have, and what MNN takes such an input as.
HELD_AS: dict[int, str] = {
    **dict.fromkeys(COMPUTED_TYPES, "int32"),
    **dict.fromkeys(FLOAT_TYPES, "float32"),
    TensorProto.UINT8: "uint8",
    TensorProto.INT8: "int8",
}


def type_name(onnx_type: int) -> str:
    known = onnx_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(onnx_type).lower() if known else f"type {onnx_type}"


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


def lengths_in(type_proto: onnx.TypeProto) -> list[int] | None:
    """-1 for each that is open."""
    if not type_proto.tensor_type.HasField("shape"):
        return None
    return [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in type_proto.tensor_type.shape.dim]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list every weight as an input too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in weights]


def name_of(model: OnnxSource) -> str:
    return str(Path(model)) if isinstance(model, str | os.PathLike) else "the model"


class OnnxModel:
    def __init__(self, model: OnnxSource, *, allow_outside_paths: bool = False) -> None:
        stored: SourceFile | bytes | None = None
        if isinstance(model, str | os.PathLike):
            stored = SourceFile(path_of(model, "the path of the model"))
        elif isinstance(model, bytes | bytearray | memoryview):
            stored = bytes(model)
        elif not isinstance(model, onnx.ModelProto):
            raise OptionError(f"an ONNX model is a path, bytes or a ModelProto, not {type(model).__name__}")
        self.file = OnnxFile(stored, allow_outside_paths=allow_outside_paths)
        self.proto = model if isinstance(model, onnx.ModelProto) else _parse(self.file.outline())
        if not self.proto.HasField("graph") or not self.proto.opset_import:
            raise FormatError("not an ONNX model, or one that is cut short: it lacks a graph or an opset")

    def check_opset(self) -> None:
        opset, newest = opsets_of(self.proto).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if opset < OLDEST_OPSET:
            raise UnsupportedError(
                f"its opset is {opset}, and the oldest that can be converted is {OLDEST_OPSET}; "
                "export it again, or use MNNConvert followed by `graphopt optimize`"
            )
        if opset > newest:
            raise UnsupportedError(f"its opset is {opset}, but the installed onnx knows only {newest}; upgrade onnx")

    def tensor(self, proto: TensorProto) -> StoredTensor:
        if proto.data_type not in HELD_AS:
            raise Refusal(f"MNN has no {type_name(proto.data_type)} tensors")
        stored = self.file.tensor(Message(proto.SerializeToString()), in_file=False)
        return stored._replace(data=Memory(stored.data.read())) if isinstance(stored.data, Computed) else stored

    def as_original(self) -> Original:
        """As something to run, the reference for its conversion."""
        return Original(self.file.source, self._on_disk, self._interface, self.file.data_files)

    def _on_disk(self, new_folder: Callable[[], Path]) -> Path:
        """onnxruntime follows no path or link out of a model's folder, so then it gets a copy with its data."""
        path, data_files = self.file.path, self.file.data_files
        if path and all(source.path.resolve().is_relative_to(path.parent.resolve()) for source in data_files):
            return path.absolute()
        folder, proto, names = new_folder(), copy.deepcopy(self.proto), dict[str, str]()
        for tensor in _tensors(proto):
            for entry in tensor.external_data if tensor.data_location == TensorProto.EXTERNAL else ():
                if entry.key == "location":
                    entry.value = names.setdefault(entry.value, f"data{len(names)}")
        with file_errors("write to", "the temporary folder"):
            (folder / "model.onnx").write_bytes(proto.SerializeToString())
            for location, name in names.items():
                write_payloads(folder / name, [self.file.whole_file(location)], None, None)
        return folder / "model.onnx"

    def _interface(self) -> Interface:
        graph, ports = self.proto.graph, []
        for tensor in _tensors(self.proto):  # onnxruntime is not to follow a path that we would not
            if tensor.data_location == TensorProto.EXTERNAL:
                self.file.external(Message(tensor.SerializeToString()))
        for entry in fed_inputs(graph):
            if (dtype := HELD_AS.get(entry.type.tensor_type.elem_type)) is None:
                raise RunError(f"its input '{entry.name}' has a type that MNN lacks")
            ports.append(Port(entry.name, tuple(lengths_in(entry.type) or ()), dtype))
        nodes = [Operation(node.op_type, list(node.input), list(filter(None, node.output))) for node in graph.node]
        rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
        return describe(ports, (entry.name for entry in graph.output), nodes, rows, _has_loop(graph))


def _tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _has_loop(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type == "Loop" or any(_has_loop(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
        for node in graph.node
    )


def _parse(outline: bytes) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(outline)
        _check_names(proto.graph)
    except (FormatError, DecodeError) as error:
        raise FormatError(f"not an ONNX model, or one that is cut short or damaged: {error}") from None
    return proto


def _check_names(graph: onnx.GraphProto) -> None:
    """The protobuf library hands over bytes where text is not UTF-8."""
    names = [entry.name for entry in (*graph.input, *graph.output, *graph.initializer)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        for attribute in node.attribute:
            names.append(attribute.name)
            if attribute.HasField("g"):
                _check_names(attribute.g)
    if not all(isinstance(name, str) for name in names):
        raise FormatError("a name in it is not UTF-8")
