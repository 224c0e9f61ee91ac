"""The files of a model that transformers has saved, whatever its architecture. Its weights stay in their files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphopt.errors import FormatError, UnsupportedError, file_errors, naming, option
from graphopt.frontends.huggingface.lora import ADAPTER_CONFIG, Adapter
from graphopt.llm.folder import read_json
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
        self.notes: list[str] = []
        self._from_adapter: dict[str, Path] = {}  # files that stand in for the folder's

    def _weight_files(self, leaves_out: Callable[[str], bool]) -> list[Path]:
        if (self.folder / WHOLE).exists():
            return [self.folder / WHOLE]
        if not (self.folder / INDEX).exists():
            raise FormatError(f"{self.folder} has neither {WHOLE} nor {INDEX}; save the checkpoint as safetensors")
        return [self.folder / name for name in shards_of(self.folder / INDEX, leaves_out)]

    def merge(self, adapter: Adapter, table: str, head: str = "", is_tied: bool = False) -> int | None:
        """Returns the new size of the vocabulary, if the training added tokens."""
        base, self.tensors = self.tensors, adapter.merged_into(self.tensors, table, head, is_tied)
        self.files.append(adapter.file)
        origin = f", which was trained on '{adapter.config.base_model!s:.100}'" if adapter.config.base_model else ""
        self.notes.append(f"the weights include the adapter {adapter.folder}{origin}")
        if not adapter.folder.samefile(self.folder):
            self._take_files_of(adapter.folder)
        is_resized = table in base and self.tensors[table].shape != base[table].shape
        return self.tensors[table].shape[0] if is_resized else None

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

    def note_unused_adapter(self, merged: Path | None) -> None:
        has_adapter = (self.folder / ADAPTER_CONFIG).exists() or any(self.folder.glob("adapter_model.*"))
        if has_adapter and not (merged and merged.samefile(self.folder)):
            self.notes.append(
                "the LoRA adapter in the checkpoint's folder is left out; "
                f"to merge it, give that folder to {option('lora')} too"
            )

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
