"""The Hugging Face folder of a language model, with its adapter if it has one."""

from pathlib import Path

import numpy as np

from graphopt.errors import UnsupportedError, naming, option
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.frontends.huggingface.lora import ADAPTER_CONFIG, Adapter
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.llm.folder import read_json
from graphopt.mnn.values import stored_values

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
OLD_TOKENIZER_FILES = "tokenizer_config.json", "added_tokens.json", "tokenizer.model", "vocab.json", "vocab.txt"
GENERATION = "generation_config.json"


class Checkpoint(ModelFolder):
    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self._from_adapter: dict[str, Path] = {}  # files that stand in for the folder's
        self.config = read_json(folder / "config.json")
        with naming(folder / "config.json"):
            model = self.architecture = architecture_of(self.config)
        super().__init__(folder, model.leaves_out)
        model.find_root(self.tensors)
        self.unread = {name for name in self.tensors if not model.leaves_out(name)}
        self.notes = list(model.notes)
        if model.is_tied and model.own_head in self.tensors and not self._head_is_the_table():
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
        base = {name: tensor for name, tensor in self.tensors.items() if not (model.is_tied and name == head)}
        self.tensors = adapter.merged_into(base, table, head, model.is_tied)
        self.files.append(adapter.file)
        origin = f", which was trained on '{adapter.config.base_model!s:.100}'" if adapter.config.base_model else ""
        self.notes.append(f"the weights include the adapter {adapter.folder}{origin}")
        if table in base and self.tensors[table].shape != base[table].shape:  # the training added tokens
            model.vocabulary = self.tensors[table].shape[0]
        if model.is_tied and head in self.tensors and not self._head_is_the_table():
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

    def path(self, name: str) -> Path:
        """Of one of its small files, which an adapter may have brought."""
        return self._from_adapter.get(name, self.folder / name)

    def refuse_unused_tensors(self) -> None:
        if self.unread:
            what = f"'{min(self.unread)}', which a {self.architecture.class_names[0]} with this config.json lacks"
            raise UnsupportedError(f"{self.folder} holds the tensor {what}")
