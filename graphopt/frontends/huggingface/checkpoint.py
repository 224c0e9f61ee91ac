"""The Hugging Face folder of a language model, with its adapter if it has one."""

from pathlib import Path

import numpy as np

from graphopt.errors import UnsupportedError, naming
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.frontends.huggingface.lora import Adapter
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.llm.folder import read_json
from graphopt.mnn.values import stored_values


class Checkpoint(ModelFolder):
    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self.config = read_json(folder / "config.json")
        with naming(folder / "config.json"):
            model = self.architecture = architecture_of(self.config)
        super().__init__(folder, model.leaves_out)
        model.find_root(self.tensors)
        self.unread = {name for name in self.tensors if not model.leaves_out(name)}
        self.notes += model.notes
        if model.is_tied and model.own_head in self.tensors and not self._head_is_the_table():
            model.is_tied = False
            self.notes.append(
                f"config.json ties '{model.own_head}' to the embedding table, but they differ, so both are kept"
            )
        if adapter:
            self._merge(Adapter(adapter, model.leaves_out))
        self.note_unused_adapter(adapter)

    def _merge(self, adapter: Adapter) -> None:
        model = self.architecture
        table, head = model.table, model.own_head
        if model.is_tied:
            self.tensors.pop(head, None)  # a copy of the table
        model.vocabulary = self.merge(adapter, table, head, model.is_tied) or model.vocabulary
        if model.is_tied and head in self.tensors and not self._head_is_the_table():
            model.is_tied = False
            self.notes.append("the adapter makes the head differ from the embedding table, so both are kept")

    def _head_is_the_table(self) -> bool:
        model = self.architecture
        tensors = (self.stored(name, model.vocabulary, model.hidden) for name in (model.table, model.own_head))
        table, head = (stored_values(tensor.data, tensor.dtype) for tensor in tensors)
        return all(map(np.array_equal, table.chunks(), head.chunks()))

    def refuse_unused_tensors(self) -> None:
        if self.unread:
            what = f"'{min(self.unread)}', which a {self.architecture.class_names[0]} with this config.json lacks"
            raise UnsupportedError(f"{self.folder} holds the tensor {what}")
