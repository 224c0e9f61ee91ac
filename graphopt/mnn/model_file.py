"""Read the tables of a .mnn file, or say what the file is instead."""

import mmap
import os
from pathlib import Path

from graphopt.errors import FormatError, GraphoptError
from graphopt.mnn.tables import Net
from graphopt.storage.payload import FileRange, Payload
from graphopt.storage.source import SourceFile
from graphopt.wire.flatbuf.reader import BulkMaker, read
from graphopt.wire.flatbuf.table import Table, present

_SIGNATURES = [
    (0, b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the model"),
    (4, b"TFL3", "a TFLite model; convert it with `graphopt convert` first"),
    (0, b"PK\x03\x04", "a zip archive (as PyTorch checkpoints and .npz files are)"),
    (0, b"\x1f\x8b\x08", "a gzip archive"),
    (0, b"GGUF", "a GGUF model"),
    (8, b'{"', "a safetensors file"),
]
# Touching one page maps its neighbors, so we hand pages back each time we have passed over this many bytes.
_RELEASE_EVERY = 4 << 20


class Unrecognized(FormatError):
    """The file does not read as a model, nor is it anything else that we know."""


class _Outline(Table):
    FIELDS = tuple(field for field in Net.FIELDS if field.name in ("bizCode", "extraInfo"))


def read_outline(source: SourceFile) -> Net:
    """Only `bizCode` and `extraInfo`, which costs next to nothing. A file that is not a model may pass."""
    if not source.size:
        raise FormatError("the file is empty")
    with source.opened() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        outline = read(_Outline, view, lambda offset, nbytes: FileRange(source, offset, nbytes))
    return Net(**{field.name: value for field, value in present(outline)})


def read_net(source: SourceFile | bytes) -> Net:
    """The model's tables. Large vectors stay in `source`."""
    if isinstance(source, bytes):
        return _decode(source, None, "")
    if not source.size:
        return _decode(b"", None, source.path.name)
    with source.opened() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        passed = 0

        def leave_in_file(offset: int, nbytes: int) -> Payload:
            nonlocal passed
            passed += nbytes
            if passed > _RELEASE_EVERY and hasattr(mmap, "MADV_DONTNEED"):
                view.madvise(mmap.MADV_DONTNEED)
                passed = 0
            return FileRange(source, offset, nbytes)

        return _decode(view, leave_in_file, source.path.name)


def _decode(buffer: bytes | mmap.mmap, bulk: BulkMaker | None, name: str) -> Net:
    if not len(buffer):
        raise FormatError("the file is empty")
    try:
        net = read(Net, buffer, bulk)
        if net.oplists is None or net.tensorName is None:
            raise FormatError("it has no list of " + ("ops" if net.oplists is None else "tensor names"))
    except GraphoptError as error:
        if kind := recognize(buffer[:512], name):
            raise FormatError(f"not an MNN model: it is {kind}") from None
        if isinstance(error, FormatError):
            raise Unrecognized(f"not an MNN model, or one that is cut short or damaged: {error}") from None
        raise
    return net


def recognize(head: bytes, name: str) -> str | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if name.endswith(".weight"):
        return f"a weight file; name the model, {name.removesuffix('.weight')}"
    for offset, signature, kind in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "an HTML or XML page, probably from a failed download"
    if text.startswith((b'{"', b"{\n", b"{\r", b"{ ")):
        return "JSON text"
    return "an ONNX model; run `graphopt convert` on it first" if starts_as_onnx(head) else None


def starts_as_onnx(head: bytes) -> bool:
    """A ModelProto opens with a small IR version, then one of the fields that follow it."""
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42"


def is_onnx(model: object) -> bool:
    """A file by its name, and bytes by their start."""
    if isinstance(model, bytes | bytearray | memoryview):
        return starts_as_onnx(bytes(model[:3]))
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx"
