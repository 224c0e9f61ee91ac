"""Tell a TFLite file by its content."""

import os
from typing import TypeGuard

from graphopt.options import PathOrBytes

IDENTIFIER = b"TFL3"


def is_tflite(model: object) -> TypeGuard[PathOrBytes]:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model[4:8]) == IDENTIFIER
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):
        return False
    try:
        with open(model, "rb") as file:
            return file.read(8)[4:] == IDENTIFIER
    except OSError:
        return False  # whoever opens it next says why it cannot be read
