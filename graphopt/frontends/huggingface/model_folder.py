"""The files of a model that transformers has saved, whatever its architecture. Its weights stay in their files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphopt.errors import FormatError, UnsupportedError, file_errors, naming
from graphopt.llm.folder import read_json
from graphopt.storage.journal import is_plain_name
from graphopt.storage.payload import Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.formats import safetensors
from graphopt.weights.tensors import LazyTensor, Widened

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def shards_of(index: Path, leaves_out: Callable[[str], bool]) -> list[str]:
    """The files that hold some tensor that is needed."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and name.isprintable() and is_plain_name(name) for name in places.values()
    ):
        raise FormatError(f"the `weight_map` of {index} must name files in its own folder")
    return sorted({file for tensor, file in places.items() if not leaves_out(tensor)})


class ModelFolder:
    """`unread` are the names of the tensors that nothing has asked for yet."""

    def __init__(self, folder: Path, leaves_out: Callable[[str], bool] = lambda name: False) -> None:
        self.folder = folder
        self.files = list(map(SourceFile, self._weight_files(leaves_out)))
        self.tensors: dict[str, LazyTensor] = {}
        for file in self.files:
            with naming(file.path):
                found = safetensors.read(file)
                if found.left_out:
                    raise UnsupportedError(f"it holds '{found.left_out[0].name}', and {found.left_out[0].reason}")
                self.tensors |= found.tensors
        self.unread = set(self.tensors)

    def _weight_files(self, leaves_out: Callable[[str], bool]) -> list[Path]:
        if (self.folder / WHOLE).exists():
            return [self.folder / WHOLE]
        if not (self.folder / INDEX).exists():
            raise FormatError(f"{self.folder} has neither {WHOLE} nor {INDEX}; save the checkpoint as safetensors")
        return [self.folder / name for name in shards_of(self.folder / INDEX, leaves_out)]

    def path(self, name: str) -> Path:
        """Of one of its small files."""
        return self.folder / name

    def settings(self, name: str) -> dict[str, Any]:
        """Of a JSON file that need not be there."""
        return read_json(self.path(name)) if self.path(name).exists() else {}

    def text(self, name: str) -> str | None:
        """Likewise."""
        path = self.path(name)
        try:
            with file_errors("read", path):
                return path.read_text("utf-8-sig") if path.exists() else None
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is not text in UTF-8: {error}") from error

    def stored(self, name: str, *shape: int) -> LazyTensor:
        if (tensor := self.tensors.get(name)) is None:
            raise FormatError(f"{self.folder} lacks the tensor '{name}'")
        if tensor.shape != shape:
            raise FormatError(f"{self.folder}: '{name}' is {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in ("float32", "float16", "bfloat16"):
            raise UnsupportedError(f"{self.folder}: '{name}' holds {tensor.dtype}, not float32, float16 or bfloat16")
        self.unread.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> Payload:
        """As float32."""
        tensor = self.stored(name, *shape)
        return tensor.data if tensor.dtype == "float32" else Widened(tensor.data, tensor.dtype)
