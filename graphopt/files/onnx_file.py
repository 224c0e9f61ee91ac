"""The reader of ONNX files. It walks them by field number, as onnx.proto gives them, and leaves tensors where they are.

`onnx.load` would hold every weight in memory twice, and importing that package takes longer than exporting weights.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from graphopt.errors import FormatError, WeightFileError, option
from graphopt.external.weight_files import WeightFiles, belongs_to
from graphopt.mnn.model_file import recognize, starts_as_onnx
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import Chunk, Computed, FileRange, Memory, Payload
from graphopt.storage.source import SourceFile
from graphopt.wire.protobuf import Message, delimited, mapped

MODEL_GRAPH, MODEL_OPSETS = 7, 8
GRAPH_NODES, GRAPH_INITIALIZERS, GRAPH_SPARSE = 1, 5, 15
NODE_INPUTS, NODE_OUTPUTS, NODE_NAME, NODE_TYPE, NODE_ATTRIBUTES = 1, 2, 3, 4, 5
ATTRIBUTE_NAME, ATTRIBUTE_INT, ATTRIBUTE_TENSOR, ATTRIBUTE_GRAPH = 1, 3, 5, 6
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME = 1, 2, 8
_FLOATS, _RAW, _EXTERNAL, _LOCATION = 4, 9, 13, 14
MAX_NESTING = 64

ELEMENT_TYPES = {
    1: "float32",
    10: "float16",
    11: "float64",
    16: "bfloat16",
    9: "bool",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    2: "uint8",
    4: "uint16",
    12: "uint32",
    13: "uint64",
}
_LARGE = 1 << 14
# For each message on the way to a tensor, the fields that lead on.
_PATHS = {
    "model": {MODEL_GRAPH: "graph"},
    "graph": {GRAPH_NODES: "node", GRAPH_INITIALIZERS: "tensor"},
    "node": {NODE_ATTRIBUTES: "attribute"},
    "attribute": {ATTRIBUTE_TENSOR: "tensor", ATTRIBUTE_GRAPH: "graph"},
}
_THIS_FILE = "\0"  # the `location` of data that `outline` left in the model file. It is never a path


class StoredTensor(NamedTuple):
    dtype: str
    dims: tuple[int, ...]
    data: Payload


def is_in_another_file(location: str) -> bool:
    return location != _THIS_FILE


class OnnxFile:
    def __init__(self, source: SourceFile | bytes | None, *, allow_outside_paths: bool = False) -> None:
        """Without a source, it serves the tensors of a model that is in memory."""
        self.source = source
        self.path = source.path if isinstance(source, SourceFile) else None
        self._whole = FileRange(source, 0, source.size) if isinstance(source, SourceFile) else Memory(source or b"")
        self._allow_outside_paths = allow_outside_paths
        self._data_files = WeightFiles(self.path, None, None, allow_outside_paths=True)  # `external` has judged them

    @property
    def nbytes(self) -> int:
        return self._whole.nbytes

    @property
    def data_files(self) -> list[SourceFile]:
        """Those that have been needed so far."""
        return self._data_files.sources

    @contextmanager
    def opened(self) -> Iterator[Message]:
        """The ModelProto."""
        if not self._whole.nbytes:
            raise FormatError("the file is empty")
        with mapped(self.source) if isinstance(self.source, SourceFile) else nullcontext(self._whole.read()) as buffer:
            model, head, name = Message(buffer), buffer[:512], self.path.name if self.path else ""
            try:
                if not model.spans(MODEL_GRAPH) or not model.spans(MODEL_OPSETS):
                    raise FormatError("it lacks a graph or an opset, as a file that is cut short does")
            except FormatError as error:
                kind = "an MNN model" if name.endswith(".mnn") else recognize(head, name)
                if kind and not starts_as_onnx(head):
                    raise FormatError(f"not an ONNX model: it is {kind}") from None
                raise FormatError(f"not an ONNX model, or not a whole one: {error}") from None
            yield model

    def outline(self) -> bytes:
        """The model, with a reference into the file itself in place of each large tensor's data."""
        with self.opened() as model:
            return _outline(model, "model", 0)

    def tensor(self, proto: Message, *, in_file: bool) -> StoredTensor:
        """`proto` is a TensorProto of one of the `ELEMENT_TYPES`: a part of `opened`, or else a copy."""
        name, dtype = proto.text(TENSOR_NAME), ELEMENT_TYPES[proto.integer(TENSOR_TYPE)]
        dims = checked_shape(name, proto.integers(TENSOR_DIMS))
        nbytes, spans = math.prod(dims) * ITEMSIZES[dtype], _data_spans(proto)

        def bytes_at(span: range) -> Payload:
            return self._whole.slice(span.start, len(span)) if in_file else Memory(proto.read(span))

        if proto.integer(_LOCATION):
            data = self.external(proto, nbytes)
        elif len(spans) == 1:
            data = bytes_at(spans[0])
        else:
            data = self._listed(name, bytes_at(proto.span), nbytes)
        if data.nbytes != nbytes:
            raise FormatError(f"'{name}' has {data.nbytes:,} bytes, but its shape {list(dims)} takes {nbytes:,}")
        return StoredTensor(dtype, dims, data)

    def _listed(self, name: str, proto: Payload, nbytes: int) -> Payload:
        """Values that are stored as a list, in a field that depends on their type."""
        fault = FormatError(f"the values of '{name}' do not fill its shape").naming(self.path or "the model")
        if nbytes > 8 * proto.nbytes:
            raise fault

        def chunks() -> Iterator[Chunk]:
            import onnx

            data = proto.read()
            try:
                values = onnx.numpy_helper.to_array(onnx.load_tensor_from_string(data))
            except Exception as error:  # protobuf's, numpy's or onnx's own
                raise fault from error
            yield values.tobytes()

        return Computed(nbytes, chunks)

    def whole_file(self, location: str) -> Payload:
        """Of a location that `external` has accepted."""
        if location == _THIS_FILE or self.path is None:
            return self._whole
        source = SourceFile(self.path.parent / location)
        return FileRange(source, 0, source.size)

    def external(self, proto: Message, nbytes: int = 0) -> Payload:
        user = f"the tensor '{proto.text(TENSOR_NAME)}'"
        entries = {pair.text(1): pair.text(2) for pair in proto.messages(_EXTERNAL)}
        location = entries.get("location", "")
        numbers = entries.get("offset", "0"), entries.get("length", str(nbytes))
        if not all(text.isdecimal() and len(text) < 20 for text in numbers):
            raise FormatError(f"{user} has an offset or a length that is not a number of bytes")
        offset, length = map(int, numbers)
        if location == _THIS_FILE and offset + length <= self._whole.nbytes:
            return self._whole.slice(offset, length)
        if not location or "\0" in location:
            raise FormatError(f"{user} has external data whose location is not a path")
        if self.path is None:
            raise WeightFileError(f"{user} is in external data; pass the model's path")
        path = self.path.parent / location
        if not self._allow_outside_paths and not belongs_to(self.path, path):
            raise WeightFileError(
                f"{user} reads {location}, which is outside the model's folder; "
                f"pass {option('allow_outside_paths', True)} if you trust the model"
            )
        if not os.path.exists(path):
            raise WeightFileError(f"its data file {path} is missing")
        return self._data_files.range(location, offset, length, user)


def _data_spans(tensor: Message) -> list[range]:
    """Packed floats are laid out as raw data is."""
    return tensor.spans(_RAW) or (
        tensor.spans(_FLOATS) if ELEMENT_TYPES.get(tensor.integer(TENSOR_TYPE)) == "float32" else []
    )


def _outline(message: Message, kind: str, depth: int) -> bytes:
    if depth > 3 * MAX_NESTING:
        raise FormatError(f"its subgraphs nest more than {MAX_NESTING} deep")
    if kind == "tensor":
        return _referring_to_the_file(message)
    parts = []
    for number, value, span in message.fields():
        if isinstance(value, range) and len(value) >= _LARGE and number in _PATHS[kind]:
            parts.append(delimited(number, _outline(Message(message.buffer, value), _PATHS[kind][number], depth + 1)))
        else:
            parts.append(message.read(span))
    return b"".join(parts)


def _referring_to_the_file(tensor: Message) -> bytes:
    spans = _data_spans(tensor)
    if len(spans) != 1 or tensor.integer(_LOCATION):
        return tensor.read(tensor.span)
    # An explicit `data_location` of DEFAULT, as `onnx.load` leaves it, goes too.
    kept = [
        tensor.read(span) for number, _, span in tensor.fields() if number not in (_RAW, _FLOATS, _EXTERNAL, _LOCATION)
    ]
    for key, value in {"location": _THIS_FILE, "offset": spans[0].start, "length": len(spans[0])}.items():
        kept.append(delimited(_EXTERNAL, delimited(1, key.encode()) + delimited(2, str(value).encode())))
    return b"".join([*kept, bytes([_LOCATION << 3, 1])])
