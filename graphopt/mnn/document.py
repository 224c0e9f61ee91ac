"""A model in memory, with where it came from and what must be saved along with it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from graphopt.mnn.encodings import Encoded
from graphopt.mnn.records import Record
from graphopt.mnn.tables import Net
from graphopt.mnn.weights import Weights
from graphopt.storage.overwrite import is_same_name
from graphopt.storage.payload import Payload
from graphopt.storage.source import SourceFile
from graphopt.storage.spill import Spill
from graphopt.wire.flatbuf.table import Table


class Source:
    """Where a model came from. A subclass knows more: how it was stored, or how to run it as a reference."""

    def __init__(
        self, name: str, model: SourceFile | bytes | None = None, weight_files: list[SourceFile] | None = None
    ):
        self.name = name  # for messages
        self.model = model
        self.weight_files = [] if weight_files is None else weight_files
        self.notes: Sequence[str] = ()  # for the report

    @property
    def files(self) -> list[SourceFile]:
        """Those that its weights may still be read from."""
        return [self.model, *self.weight_files] if isinstance(self.model, SourceFile) else self.weight_files

    @property
    def model_bytes(self) -> int:
        return self.model.size if isinstance(self.model, SourceFile) else len(self.model or b"")

    @property
    def mnn_file(self) -> SourceFile | None:
        """The .mnn file, if it was loaded from one."""
        return None


class TokenTable(NamedTuple):
    """An embedding table that a program reads from the weight file by offset, without going through the model."""

    stream: Payload
    scales: Payload


class Companions(ABC):
    """Files beside a model that must stay in step with it, such as the configuration of an LLM folder."""

    token_table: TokenTable | None = None

    @abstractmethod
    def paths(self) -> list[Path]:
        """The files that were read along with the model."""

    @abstractmethod
    def is_token_table(self, weights: Weights) -> bool:
        """Whether these weights serve as the token table too."""

    @abstractmethod
    def replace_token_table(self, encoded: Encoded) -> None:
        """Those weights have been encoded anew."""

    @abstractmethod
    def features(self) -> dict[str, dict[str, Any]]:
        """By file name, the settings that decide which MNN releases can read it once it is saved."""


@dataclass(eq=False, repr=False)
class Document:
    """`net` is always in inline form: each weight is a payload in its own field, wherever its bytes are.

    So passes need not care how a model is stored. That is kept beside it, in `external`.
    """

    net: Net
    # For each record's table, whether it belongs in the weight file. Tables made since loading are not listed.
    external: dict[Table, bool] = field(default_factory=dict)
    # External records that we do not understand. Their tables keep `external`, and their bytes are copied whole.
    opaque: dict[Table, Payload] = field(default_factory=dict)
    source: Source = field(default_factory=lambda: Source("the model"))
    companions: Companions | None = None

    @cached_property
    def spill(self) -> Spill:
        """Where weights that were computed wait until the model is saved."""
        return Spill()

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def path(self) -> Path | None:
        """Of the .mnn file that it was loaded from."""
        return file.path if (file := self.source.mnn_file) else None

    def copy(self) -> "Document":
        """With tables of its own. The bytes of weights are shared, since those never change."""
        net, external, opaque = copy.deepcopy((self.net, self.external, self.opaque))
        return replace(self, net=net, external=external, opaque=opaque, companions=copy.copy(self.companions))

    def is_token_table(self, weights: Weights) -> bool:
        return self.companions is not None and self.companions.is_token_table(weights)

    def is_stored_at(self, path: Path) -> bool:
        """Whether `path` is the name that the model was loaded by. A link to it is another name."""
        file = self.source.mnn_file
        return file is not None and is_same_name(file.absolute, path)

    def is_external(self, record: Record) -> bool:
        return self.external.get(record.table, False)

    def size_of(self, record: Record) -> int:
        return self.opaque[record.table].nbytes if record.table in self.opaque else record.nbytes
