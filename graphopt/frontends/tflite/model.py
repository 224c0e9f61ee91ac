"""A TFLite model's tables, with every index checked. Its weights stay in the file."""

import math
import mmap
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from graphopt.errors import FormatError, OptionError, Refusal, naming, option, path_of
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.sparsity import densified
from graphopt.frontends.tflite.tables import TensorType
from graphopt.options import PathOrBytes
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import FileRange, Memory, Payload
from graphopt.storage.source import SourceFile
from graphopt.text import some_names
from graphopt.wire.flatbuf.reader import read
from graphopt.wire.flatbuf.table import MAX_BYTES

_PLAIN_TYPES = "FLOAT32 FLOAT16 FLOAT64 BFLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
DTYPES = {TensorType[name]: name.lower() for name in _PLAIN_TYPES.split()}


class TfliteModel:
    def __init__(self, model: PathOrBytes) -> None:
        self.stored: SourceFile | bytes
        if isinstance(model, bytes | bytearray | memoryview):
            self.name, self.stored = "the model", bytes(model)
            self.whole: Payload = Memory(self.stored)
        else:
            path = path_of(model, "the path of the model")
            self.name, self.stored = str(path), SourceFile(path)
            self.whole = FileRange(self.stored, 0, self.stored.size)
        with naming(self.name):
            try:
                self.root = self._read()
                self.graphs = self.root.subgraphs or []
                self._buffers = [self._bytes_at(b.offset, b.size, b.data) for b in self.root.buffers or ()]
                self._check()
            except FormatError as error:
                raise FormatError(f"a TFLite model that is damaged or cut short: {error}") from None
        self.main = self.graphs[0]
        self.is_cut = False
        self.inputs, self.outputs = self._named_ports()  # the number of each tensor, by the name that users know

    def _read(self) -> t.Model:
        if isinstance(self.stored, bytes):
            return read(t.Model, self.stored[:MAX_BYTES], self.whole.slice)
        # A file may be longer than a flatbuffer can, since its buffers may follow that.
        length = min(self.stored.size, MAX_BYTES)
        with self.stored.opened() as file, mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as view:
            return read(t.Model, view, self.whole.slice)

    def _bytes_at(self, offset: int, size: int, inline: Payload | None) -> Payload:
        if offset <= 1:
            return inline or Memory(b"")
        if offset + size > self.whole.nbytes:
            raise FormatError(f"a buffer ends at byte {offset + size:,}, but the file has only {self.whole.nbytes:,}")
        return self.whole.slice(offset, size)

    def _check(self) -> None:
        if not self.graphs:
            raise FormatError("it has no graph")
        for graph in self.graphs:
            tensors = graph.tensors or []
            for number, tensor in enumerate(tensors):
                # Text that is not UTF-8 could not be written to a report or to the result.
                tensor.name = clean(tensor.name) or f"tensor_{number}"
                if tensor.buffer and tensor.buffer >= len(self._buffers):
                    raise FormatError(f"'{tensor.name}' names a buffer that the file lacks")
                checked_shape(tensor.name, tensor.shape or [])
            numbers = [*(graph.inputs or ()), *(graph.outputs or ())]
            for op in graph.operators or ():
                if op.opcode_index >= len(self.root.operator_codes or ()):
                    raise FormatError("an op is of a kind that the file does not list")
                numbers += [n for n in (*(op.inputs or ()), *(op.intermediates or ())) if n != -1]
                numbers += op.outputs or ()
                large = op.large_custom_options_offset, op.large_custom_options_size
                op.custom_options = self._bytes_at(*large, op.custom_options)
            if not all(0 <= number < len(tensors) for number in numbers):
                raise FormatError("it names a tensor that its graph lacks")

    def _named_ports(self) -> tuple[dict[str, int], dict[str, int]]:
        signatures = (each for each in self.root.signature_defs or () if each.subgraph_index == 0)
        signature = next(signatures, t.SignatureDef())
        inputs = self._named(self.main.inputs or [], signature.inputs or [], {})
        return inputs, self._named(self.main.outputs or [], signature.outputs or [], inputs)

    def _named(self, numbers: list[int], aliases: list[t.TensorMap], taken: dict[str, int]) -> dict[str, int]:
        names: dict[int, list[str]] = {}
        for alias in aliases:
            if alias.name:
                names.setdefault(alias.tensor_index, []).append(clean(alias.name))
        ports: dict[str, int] = {}
        for number in dict.fromkeys(numbers):
            for name in names.get(number) or [name_of(self.tensors[number])]:
                # A signature may use one name for an input and an output, but MNN finds a tensor by its name.
                while ports.get(name, taken.get(name, number)) != number:
                    name += f"_{number}"
                ports[name] = number
        return ports

    @property
    def tensors(self) -> list[t.TensorDef]:
        """Of the main graph."""
        return self.main.tensors or []

    def kind_of(self, op: t.Operator) -> str:
        """The name of a builtin op, such as CONV_2D, or of a custom one."""
        code = (self.root.operator_codes or [])[op.opcode_index]
        builtin = t.BuiltinOperator(max(code.builtin_code, code.deprecated_builtin_code))
        if builtin == t.BuiltinOperator.CUSTOM:
            return clean(code.custom_code) or builtin.name
        return builtin.name if builtin.is_known else f"builtin op {builtin.name}"

    def buffer(self, number: int) -> Payload:
        return self._buffers[number] if 0 < number < len(self._buffers) else Memory(b"")

    def is_constant(self, tensor: t.TensorDef) -> bool:
        has_bytes = self.buffer(tensor.buffer).nbytes or tensor.external_buffer or tensor.sparsity
        return bool(has_bytes) and not tensor.is_variable

    def elements(self, tensor: t.TensorDef) -> tuple[Payload, str]:
        """A constant's stored numbers in full, and their type. Those of four bits come as int8."""
        data, count = self.buffer(tensor.buffer), math.prod(tensor.shape or ())
        if tensor.external_buffer:
            raise Refusal(f"the bytes of '{tensor.name}' are in another file")
        if tensor.type == TensorType.INT4 and not tensor.sparsity and data.nbytes == (count + 1) // 2:
            return _from_nibbles(data, count), "int8"
        if tensor.type not in DTYPES:
            raise Refusal(f"MNN has no {tensor.type.name.lower()} tensors")
        dtype = DTYPES[tensor.type]
        if tensor.sparsity:
            return densified(tensor, data, ITEMSIZES[dtype]), dtype
        if data.nbytes != count * ITEMSIZES[dtype]:
            raise FormatError(f"'{tensor.name}' is {dtype}{tensor.shape or []}, but has {data.nbytes:,} bytes")
        return data, dtype

    def keep_only(self, outputs: Sequence[str]) -> None:
        """Make these tensors the outputs, and drop the ops and inputs that they do not need."""
        ops = self.main.operators or []
        computed = {name_of(self.tensors[n]): n for op in ops for n in op.outputs or ()} | self.outputs
        for name in outputs:
            if name not in computed:
                nearest = some_names(get_close_matches(name, computed, cutoff=0))
                raise OptionError(
                    f"{option('outputs')} names '{name}', which no op writes; the nearest names are {nearest}"
                )
        self.outputs, self.is_cut = {name: computed[name] for name in outputs}, True
        needed, kept, count = set(self.outputs.values()), set[t.Operator](), -1
        # An op without outputs sets a variable, which an earlier op may read in the next call.
        while count != len(kept):
            count = len(kept)
            for op in reversed(ops):
                if needed.intersection(op.outputs or (op.inputs or [])[:1]) or not (op.outputs or op.inputs):
                    kept.add(op)
                    needed.update(op.inputs or ())
        self.main.operators = [op for op in ops if op in kept]
        self.inputs = {name: number for name, number in self.inputs.items() if number in needed}


def name_of(tensor: t.TensorDef) -> str:
    return tensor.name or ""


def lengths_of(tensor: t.TensorDef) -> list[int]:
    """With -1 for each dynamic dimension."""
    shape, signature = tensor.shape or [], tensor.shape_signature or []
    if len(signature) != len(shape):
        return shape
    return [-1 if declared < 0 else size for size, declared in zip(shape, signature, strict=True)]


def clean(text: str | None) -> str:
    return (text or "").encode("utf-8", "replace").decode().replace("\0", "?")


def _from_nibbles(data: Payload, count: int) -> Payload:
    """The low half of each byte comes first."""
    pairs = data.array("uint8")
    return Payload.of(np.stack([pairs << 4, pairs], -1).ravel()[:count].view(np.int8) >> 4, "int8")
