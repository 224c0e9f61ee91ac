"""safetensors: the length of a JSON header, the header, then the tensors back to back."""

import json
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphopt.errors import FormatError, UnsupportedError
from graphopt.storage.elements import ITEMSIZES
from graphopt.storage.overwrite import head_of
from graphopt.storage.payload import FileRange, Memory, Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.destination import Destination
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import (
    LazyTensor,
    TensorSet,
    layers_by_name,
    natural_order,
    parse_json,
    plain_tensor,
    unique_name,
)

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
# In the metadata of our own files: a JSON list of the tensors whose channels were moved last.
_NHWC = "graphopt.nhwc"
_OUR_HEADER = f'{{"{_METADATA}":{{"{_NHWC}":'.encode()
_MAX_HEADER = 100_000_000  # the format's own limit


def read(source: SourceFile) -> TensorSet:
    whole = FileRange(source, 0, source.size)
    length = int.from_bytes(whole.slice(0, min(8, source.size)).read(), "little")
    if length > min(source.size - 8, _MAX_HEADER):
        raise FormatError("not a safetensors file, or one that is cut short: its header does not fit in it")
    header = parse_json(whole.slice(8, length).read(), "its header")
    if not isinstance(header, dict):
        raise FormatError("its header is not a JSON object")
    metadata = header.pop(_METADATA, None)
    ours = metadata.get(_NHWC) if isinstance(metadata, dict) else None
    moved = parse_json(ours.encode("utf-8", "replace"), _NHWC) if isinstance(ours, str) else []
    nhwc = set(map(str, moved)) if isinstance(moved, list) else set()
    ranges = _ranges(header, whole.slice(8 + length, source.size - 8 - length))
    tensors: dict[str, LazyTensor] = {}
    left_out = []
    # The safetensors library sorts names as text, which puts layer 10 before layer 2.
    for name in header if ours else sorted(header, key=natural_order):
        code = str(header[name].get("dtype"))
        if code in _DTYPES:
            tensor = plain_tensor(name, header[name].get("shape"), _DTYPES[code], ranges[name])
            tensors[unique_name(name, tensors)] = replace(tensor, layout="nhwc") if name in nhwc else tensor
        else:
            left_out.append(LeftOut(name, f"its type, {code}, is not supported"))
    return TensorSet(str(source.path), "safetensors", tensors, layers_by_name(tensors), [source], left_out=left_out)


def _ranges(header: dict[str, Any], data: Payload) -> dict[str, Payload]:
    spans = []
    for name, entry in header.items():
        match entry:
            case {"data_offsets": [int(start), int(stop)]} if start <= stop:
                spans.append((start, stop, name))
            case _:
                raise FormatError(f"its header does not say where '{name}' lies")
    at = 0
    for start, stop, name in sorted(spans):
        if start != at:
            raise FormatError(f"'{name}' starts at byte {start:,} of its data, but what comes before ends at {at:,}")
        if stop > data.nbytes:
            raise FormatError(f"it is cut short: '{name}' ends at byte {stop:,} of {data.nbytes:,} bytes of data")
        at = stop
    if at != data.nbytes:
        raise FormatError(f"it has {data.nbytes - at:,} bytes after its last tensor")
    return {name: data.slice(start, stop - start) for start, stop, name in spans}


def _objection(path: Path) -> str | None:
    is_ours = head_of(path, 8 + len(_OUR_HEADER)).endswith(_OUR_HEADER)
    return None if is_ours else "it is not a safetensors file that graphopt exported"


def write(source: TensorSet, destination: Destination) -> list[Path]:
    tensors = source.tensors
    if _METADATA in tensors:
        raise UnsupportedError(f"{source.name} has a tensor called {_METADATA}, a name that safetensors reserves")
    # The widest types go first, so that each tensor is aligned for readers that map the file.
    stored = sorted(tensors, key=lambda name: -ITEMSIZES[tensors[name].dtype])
    offsets, at = {}, 0
    for name in stored:
        offsets[name] = [at, at + tensors[name].data.nbytes]
        at = offsets[name][1]
    nhwc = [name for name, tensor in tensors.items() if tensor.layout == "nhwc"]
    header: dict[str, Any] = {_METADATA: {_NHWC: json.dumps(nhwc)}}
    for name, tensor in tensors.items():
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[name]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path, head = destination.path, Memory(struct.pack("<Q", len(text)) + text)
    with destination.files(source, path, _objection) as write:
        write.write(path.name, [head, *(tensors[name].data for name in stored)], _objection)
    return [path]
