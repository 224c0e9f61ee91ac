"""Tell a TFLite file by its content."""

import os
from pathlib import Path
from typing import TypeGuard

from graphopt.errors import FormatError
from graphopt.mnn.model_file import recognize, starts_as_onnx
from graphopt.options import PathOrBytes

_IDENTIFIER = b"TFL3"
_HEAD = 512


def _head(model: object) -> bytes:
    """Empty if it cannot be read. Whoever opens it next says why."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model[:_HEAD])
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):
        return b""
    try:
        with open(model, "rb") as file:
            return file.read(_HEAD)
    except OSError:
        return b""


def is_tflite(model: object) -> TypeGuard[PathOrBytes]:
    return _head(model)[4:8] == _IDENTIFIER


def refuse_false_tflite(model: object) -> None:
    """For a model that is not TFLite: if only its name says so, an error about ONNX would not help."""
    is_so_named = isinstance(model, str | os.PathLike) and Path(os.fsdecode(model)).suffix.lower() == ".tflite"
    if is_so_named and (head := _head(model)) and not starts_as_onnx(head):
        kind = recognize(head, "") or "damaged at its start, or in another format"
        raise FormatError(f"{model}: not a TFLite model: it is {kind}")
