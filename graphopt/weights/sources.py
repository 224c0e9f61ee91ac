"""Open a file of any format that can be read."""

import os
from pathlib import Path

from graphopt.errors import FormatError, OptionError, file_errors, naming, option, path_of
from graphopt.files.load import LoadOptions, load_document
from graphopt.llm.folder import model_in
from graphopt.mnn.model_file import Unrecognized, is_onnx
from graphopt.options import PathOrBytes
from graphopt.storage.journal import recover
from graphopt.storage.payload import FileRange
from graphopt.storage.source import SourceFile
from graphopt.weights.formats import mnn, onnx, paddle, raw, safetensors
from graphopt.weights.tensors import TensorSet

_ENDINGS = {".onnx": "onnx", ".safetensors": "safetensors", ".npz": "npz", ".pdiparams": "paddle"}
# For files without such an ending: a checkpoint is called after its epoch, and older Paddle files `__params__`.
_SIGNATURES = [
    (0, (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"(dp", b"}q"), "pickle"),
    (0, (b"PK\x03\x04",), "npz"),
    (8, (b'{"',), "safetensors"),
    (0, (bytes(4),), "paddle"),
]


def open_source(source: PathOrBytes, options: LoadOptions) -> TensorSet:
    """Find the tensors. Their values are not read until they are needed."""
    if isinstance(source, bytes | bytearray | memoryview) and is_onnx(source):
        with naming("the model"):
            return onnx.read(bytes(source), allow_outside_paths=False)
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() == ".mnn":
        return mnn.read(load_document(source, options))
    path = path_of(source, "the path of the source")
    if model_in(path) != path:
        return mnn.read(load_document(path, options))
    with naming(path), file_errors("read", path):
        if path.name == raw.MANIFEST and path.is_file():
            path = path.parent
        elif path.is_file() and (path.suffix in (".pdmodel", ".json") or path.name == "__model__"):
            path = paddle.parameters_beside(path)
        result = raw.read(path) if path.is_dir() else _read_file(path, options)
    if options.weights is not None and not result.document:
        raise OptionError(f"{option('weights')} names the weight file of an MNN model, and {path} is not one")
    return result


def _read_file(path: Path, options: LoadOptions) -> TensorSet:
    recover(path)
    file = SourceFile(path)
    head = FileRange(file, 0, min(file.size, 64)).read()
    if not head:
        raise FormatError("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer; run `git lfs pull` to get the file")
    by_content = (kind for offset, starts, kind in _SIGNATURES if head.startswith(starts, offset))
    match _ENDINGS.get(path.suffix.lower()) or next(by_content, None):
        case "safetensors":
            return safetensors.read(file)
        case "onnx":
            return onnx.read(file, allow_outside_paths=options.allow_outside_paths)
        case "paddle" if path.suffix != ".weight":
            return paddle.read(file)
        case "npz":
            from graphopt.weights.formats import npz

            return npz.read(file)
        case "pickle":
            from graphopt.weights.formats import convnet

            return convnet.read(file)
    try:
        return mnn.read(load_document(path, options))
    except Unrecognized as error:
        raise FormatError("it is in none of the formats that graphopt reads, or is cut short or damaged") from error
