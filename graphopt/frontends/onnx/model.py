"""An ONNX model's graph, as the `onnx` package's messages. Its weights stay in their files."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto

from graphopt.errors import (
    FormatError,
    OptionError,
    Refusal,
    RunError,
    UnsupportedError,
    file_errors,
    naming,
    option,
    path_of,
)
from graphopt.files.onnx_file import ELEMENT_TYPES, OnnxFile, StoredTensor
from graphopt.frontends.onnx.protos import (
    HELD_AS,
    QUANTIZED_RANGES,
    fed_inputs,
    graphs_in,
    lengths_in,
    needed_nodes,
    opsets_of,
    type_name,
)
from graphopt.frontends.onnx.quantized.dequantize import is_quantized, unrounded
from graphopt.frontends.onnx.repairs import with_int64_indices
from graphopt.mnn.interface import Interface, Operation, Port, describe
from graphopt.options import PathOrBytes
from graphopt.runtime.runnable import ConvertedSource, Runnable
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import Computed, Memory
from graphopt.storage.scratch import scratch_folder
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import write_payloads
from graphopt.text import some_names
from graphopt.wire.protobuf import Message

OnnxSource = PathOrBytes | onnx.ModelProto

OLDEST_OPSET = 7


def name_of(model: OnnxSource) -> str:
    return str(Path(os.fsdecode(model))) if isinstance(model, str | os.PathLike) else "the model"


class OnnxModel:
    def __init__(self, model: OnnxSource, *, allow_outside_paths: bool = False) -> None:
        stored: SourceFile | bytes | None = None
        if isinstance(model, str | os.PathLike):
            stored = SourceFile(path_of(model, "the path of the model"))
        elif isinstance(model, bytes | bytearray | memoryview):
            stored = bytes(model)
        elif not isinstance(model, onnx.ModelProto):
            raise OptionError(f"the model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
        self.file = OnnxFile(stored, allow_outside_paths=allow_outside_paths)
        self.proto = model if isinstance(model, onnx.ModelProto) else _parse(self.file.outline())
        self._is_cut = False
        if not self.proto.HasField("graph") or not self.proto.opset_import:
            raise FormatError("not an ONNX model, or one that is cut short: it lacks a graph or an opset")

    def check_opset(self) -> None:
        opset, newest = opsets_of(self.proto).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if opset < OLDEST_OPSET:
            raise UnsupportedError(
                f"its opset is {opset}, and the oldest that can be converted is {OLDEST_OPSET}; "
                "export it again, or raise it with onnx.version_converter"
            )
        if opset > newest:
            raise UnsupportedError(f"its opset is {opset}, but the installed onnx knows only {newest}; upgrade onnx")

    def keep_only(self, outputs: Sequence[str]) -> None:
        """Make these tensors the outputs, and drop the nodes, weights and inputs that they do not need."""
        self.proto, self._is_cut = copy.deepcopy(self.proto), True
        graph = self.proto.graph
        computed = [name for node in graph.node for name in node.output if name]
        for name in outputs:
            if name not in computed:
                nearest = some_names(get_close_matches(name, computed, cutoff=0))
                raise OptionError(
                    f"{option('outputs')} names '{name}', which no node writes; the nearest names are {nearest}"
                )
        nodes, read_by = needed_nodes(graph.node, outputs)
        kept: dict[str, list[Any]] = {
            "node": nodes,
            "output": [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
        }
        for field in ("input", "initializer", "value_info"):
            kept[field] = [entry for entry in getattr(graph, field) if entry.name in read_by]
        for field, entries in kept.items():
            graph.ClearField(field)
            getattr(graph, field).extend(entries)

    @property
    def has_float16(self) -> bool:
        """As the type of a weight, an input or a cast."""
        return any(map(_has_float16, graphs_in(self.proto.graph)))

    def tensor(self, proto: TensorProto) -> StoredTensor:
        if proto.data_type in (TensorProto.UINT4, TensorProto.INT4):
            return self._nibbles(proto)
        if proto.data_type not in HELD_AS and proto.data_type not in QUANTIZED_RANGES:
            raise Refusal(f"MNN has no {type_name(proto.data_type)} tensors")
        dtype, dims, raw = ELEMENT_TYPES[proto.data_type], checked_shape(proto.name, list(proto.dims)), proto.raw_data
        if not proto.data_location and len(raw) == math.prod(dims) * ITEMSIZES[dtype] > 0:  # the usual small tensor
            return StoredTensor(dtype, dims, Memory(raw))
        stored = self.file.tensor(Message(proto.SerializeToString()), in_file=False)
        return stored._replace(data=Memory(stored.data.read())) if isinstance(stored.data, Computed) else stored

    def _nibbles(self, proto: TensorProto) -> StoredTensor:
        """As bytes. The low half of each stored one comes first."""
        pairs, count = copy.deepcopy(proto), math.prod(proto.dims)
        pairs.data_type, pairs.dims[:] = TensorProto.UINT8, [(count + 1) // 2]
        stored = self.tensor(pairs).data.array("uint8")
        upper = np.stack([stored << 4, stored], -1).ravel()[:count]
        values = (upper.view(np.int8) if proto.data_type == TensorProto.INT4 else upper) >> 4
        return StoredTensor("int8", tuple(proto.dims), Memory(values.tobytes()))

    def as_source(self) -> ConvertedSource:
        file = self.file.source
        name = str(file.path) if isinstance(file, SourceFile) else "the model"
        return ConvertedSource(name, file, self.file.data_files, partial(self._reference, name))

    @contextmanager
    def _reference(self, name: str) -> Iterator[Runnable]:
        """The model, ready for onnxruntime."""
        with ExitStack() as stack:

            def new_folder() -> Path:
                return stack.enter_context(scratch_folder())

            with naming(name):
                interface = self._interface()
            exact = (
                self._on_disk(new_folder, unrounded(self.proto, self.tensor).proto)
                if is_quantized(self.proto)
                else None
            )
            yield Runnable(name, self._on_disk(new_folder), *interface, engine="onnx", unrounded=exact)

    def _on_disk(self, new_folder: Callable[[], Path], rewritten: onnx.ModelProto | None = None) -> Path:
        """onnxruntime follows no path or link out of a model's folder, so then it gets a copy with its data."""
        path, data_files = self.file.path, self.file.data_files
        is_whole = path and all(source.path.resolve().is_relative_to(path.parent.resolve()) for source in data_files)
        proto = with_int64_indices(rewritten or self.proto)
        if path and is_whole and not self._is_cut and proto is self.proto:
            return path.absolute()
        folder, proto, names = new_folder(), copy.deepcopy(proto) if proto is self.proto else proto, dict[str, str]()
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
        has_loop = any(node.op_type == "Loop" for each in graphs_in(graph) for node in each.node)
        interface = describe(ports, (entry.name for entry in graph.output), nodes, rows, has_loop)
        return interface._replace(computes_in_float16=self.has_float16)


def _tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _has_float16(graph: onnx.GraphProto) -> bool:
    types = {entry.type.tensor_type.elem_type for entry in graph.input}
    types.update(tensor.data_type for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type in ("Cast", "Constant"):
            types.update(each.i if each.name == "to" else each.t.data_type for each in node.attribute)
    return TensorProto.FLOAT16 in types


def _parse(outline: bytes) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(outline)
        _check_names(proto.graph)
    except (FormatError, DecodeError) as error:
        raise FormatError(f"not an ONNX model, or not a whole one: {error}") from None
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
