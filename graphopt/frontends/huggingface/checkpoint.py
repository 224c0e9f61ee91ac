"""A Hugging Face folder. Its weights stay in their files."""

from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import FormatError, UnsupportedError, file_errors, naming
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.llm.folder import read_json
from graphopt.mnn.values import stored_values
from graphopt.storage.journal import is_plain_name
from graphopt.storage.payload import Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.formats import safetensors
from graphopt.weights.tensors import LazyTensor, Widened

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        with naming(folder / "config.json"):
            model = self.architecture = architecture_of(self.config)
        self.files = list(map(SourceFile, self._weight_files()))
        self._tensors: dict[str, LazyTensor] = {}
        for file in self.files:
            with naming(file.path):
                found = safetensors.read(file)
                if found.left_out:
                    raise UnsupportedError(f"it holds '{found.left_out[0].name}', and {found.left_out[0].reason}")
                self._tensors |= found.tensors
        model.find_root(self._tensors)
        self._unused = {name for name in self._tensors if not model.leaves_out(name)}
        self.notes = list(model.notes)
        if model.is_tied and model.own_head in self._tensors and not self._head_is_the_table():
            model.is_tied = False
            self.notes.append(
                f"config.json ties '{model.own_head}' to the embedding table, but they differ, so both are kept"
            )
        if any(folder.glob("adapter_config.json")) or any(folder.glob("adapter_model.*")):
            self.notes.append(
                "the LoRA adapter in its folder is left out, so this is the base model; "
                "to include it, first merge it with PEFT's `merge_and_unload`"
            )

    def _head_is_the_table(self) -> bool:
        model = self.architecture
        tensors = (self.stored(name, model.vocabulary, model.hidden) for name in (model.table, model.own_head))
        table, head = (stored_values(tensor.data, tensor.dtype) for tensor in tensors)
        return all(map(np.array_equal, table.chunks(), head.chunks()))

    def _weight_files(self) -> list[Path]:
        if (self.folder / _WHOLE).exists():
            return [self.folder / _WHOLE]
        if not (self.folder / _INDEX).exists():
            raise FormatError(f"{self.folder} has neither {_WHOLE} nor {_INDEX}; save the checkpoint as safetensors")
        places = read_json(self.folder / _INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(name, str) and name.isprintable() and is_plain_name(name) for name in places.values()
        ):
            raise FormatError(f"the `weight_map` of {self.folder / _INDEX} must name files in its own folder")
        return [self.folder / name for name in sorted(set(places.values()))]

    def settings(self, name: str) -> dict[str, Any]:
        """Of a JSON file that need not be there."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def text(self, name: str) -> str | None:
        """Likewise."""
        path = self.folder / name
        try:
            with file_errors("read", path):
                return path.read_text("utf-8-sig") if path.exists() else None
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is not text in UTF-8: {error}") from error

    def stored(self, name: str, *shape: int) -> LazyTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise FormatError(f"{self.folder} lacks the tensor '{name}'")
        if tensor.shape != shape:
            raise FormatError(f"{self.folder}: '{name}' is {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in ("float32", "float16", "bfloat16"):
            raise UnsupportedError(f"{self.folder}: '{name}' holds {tensor.dtype}, not float32, float16 or bfloat16")
        self._unused.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> Payload:
        """As float32."""
        tensor = self.stored(name, *shape)
        return tensor.data if tensor.dtype == "float32" else Widened(tensor.data, tensor.dtype)

    def refuse_unused_tensors(self) -> None:
        if self._unused:
            what = f"'{min(self._unused)}', which a {self.architecture.class_names[0]} with this config.json lacks"
            raise UnsupportedError(f"{self.folder} holds the tensor {what}")
