"""A Hugging Face folder. Its weights stay in their files."""

from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import FormatError, UnsupportedError, file_errors, naming, option
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.frontends.huggingface.lora import ADAPTER_CONFIG, Adapter
from graphopt.llm.folder import read_json
from graphopt.mnn.values import stored_values
from graphopt.storage.journal import is_plain_name
from graphopt.storage.payload import Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.formats import safetensors
from graphopt.weights.tensors import LazyTensor, Widened

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
OLD_TOKENIZER_FILES = "tokenizer_config.json", "added_tokens.json", "tokenizer.model", "vocab.json", "vocab.txt"
GENERATION = "generation_config.json"


class Checkpoint:
    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self.folder = folder
        self._from_adapter: dict[str, Path] = {}  # files that stand in for the folder's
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
        if adapter:
            self._merge(Adapter(adapter, model.leaves_out))
        has_adapter = (folder / ADAPTER_CONFIG).exists() or any(folder.glob("adapter_model.*"))
        if has_adapter and not (adapter and adapter.samefile(folder)):
            self.notes.append(
                "the LoRA adapter in the checkpoint's folder is left out; "
                f"to merge it, give that folder to {option('lora')} too"
            )

    def _merge(self, adapter: Adapter) -> None:
        model = self.architecture
        table, head = model.table, model.own_head
        base = {name: tensor for name, tensor in self._tensors.items() if not (model.is_tied and name == head)}
        self._tensors = adapter.merged_into(base, table, head, model.is_tied)
        self.files.append(adapter.file)
        origin = f", which was trained on '{adapter.config.base_model!s:.100}'" if adapter.config.base_model else ""
        self.notes.append(f"the weights include the adapter {adapter.folder}{origin}")
        if table in base and self._tensors[table].shape != base[table].shape:  # the training added tokens
            model.vocabulary = self._tensors[table].shape[0]
        if model.is_tied and head in self._tensors and not self._head_is_the_table():
            model.is_tied = False
            self.notes.append("the adapter makes the head differ from the embedding table, so both are kept")
        if not adapter.folder.samefile(self.folder):
            self._take_files_of(adapter.folder)

    def _take_files_of(self, adapter: Path) -> None:
        """A trainer saves the tokenizer and the template that it used, and the adapter fits only those."""
        names = [name for name in (*TOKENIZER_FILES, GENERATION) if (adapter / name).exists()]
        if names:
            self.notes.append(f"these files come from the adapter, not from the checkpoint: {', '.join(names)}")
        if "tokenizer.json" in names:
            names += TOKENIZER_FILES  # what it lacks must not come from the other tokenizer
        elif old := next((name for name in OLD_TOKENIZER_FILES if (adapter / name).exists()), None):
            raise UnsupportedError(
                f"{adapter} has a {old} of its own but no tokenizer.json; save its tokenizer again with "
                "transformers, or remove the tokenizer's files from it to use the checkpoint's"
            )
        self._from_adapter = {name: adapter / name for name in names}

    def _head_is_the_table(self) -> bool:
        model = self.architecture
        tensors = (self.stored(name, model.vocabulary, model.hidden) for name in (model.table, model.own_head))
        table, head = (stored_values(tensor.data, tensor.dtype) for tensor in tensors)
        return all(map(np.array_equal, table.chunks(), head.chunks()))

    def _weight_files(self) -> list[Path]:
        if (self.folder / WHOLE).exists():
            return [self.folder / WHOLE]
        if not (self.folder / INDEX).exists():
            raise FormatError(f"{self.folder} has neither {WHOLE} nor {INDEX}; save the checkpoint as safetensors")
        places = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(
            isinstance(name, str) and name.isprintable() and is_plain_name(name) for name in places.values()
        ):
            raise FormatError(f"the `weight_map` of {self.folder / INDEX} must name files in its own folder")
        return [self.folder / name for name in sorted(set(places.values()))]

    def path(self, name: str) -> Path:
        """Of one of its small files, which an adapter may have brought."""
        return self._from_adapter.get(name, self.folder / name)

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
