"""A model in memory, with what is known of the files that it came from."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from graphopt.external.fingerprint import Fingerprint
from graphopt.llm.folder import LlmFolder
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.interface import Interface
from graphopt.mnn.records import Record
from graphopt.mnn.tables import Net
from graphopt.mnn.weights import Weights
from graphopt.storage.overwrite import is_same_name
from graphopt.storage.payload import Payload, same_bytes
from graphopt.storage.source import SourceFile
from graphopt.storage.spill import Spill
from graphopt.wire.flatbuf.table import Table


@dataclass(frozen=True)
class Original:
    """An ONNX model, which onnxruntime can run as the reference for a converted one."""

    stored: SourceFile | bytes | None  # None if it was given as a ModelProto
    on_disk: Callable[[Callable[[], Path]], Path]  # a file that onnxruntime will open, given a maker of folders
    interface: Callable[[], Interface]
    weight_sources: list[SourceFile]
    # Of a quantised model: the same for the one that has its weights, but does not round its activations.
    unrounded: Callable[[Callable[[], Path]], Path] | None = None

    @property
    def name(self) -> str:
        return str(self.stored.path) if isinstance(self.stored, SourceFile) else "the model"

    @property
    def sources(self) -> list[SourceFile]:
        return [self.stored, *self.weight_sources] if isinstance(self.stored, SourceFile) else []


@dataclass
class Document:
    """`net` is always in inline form: each weight is a payload in its own field, wherever its bytes are.

    So passes need not care how a model is stored. That is kept beside it, in `external`.
    """

    net: Net
    # For each record's table, whether it belongs in the weight file. Tables made since loading are not listed.
    external: dict[Table, bool] = field(default_factory=dict)
    # External records that we do not understand. Their tables keep `external`, and their bytes are copied whole.
    opaque: dict[Table, Payload] = field(default_factory=dict)
    llm: LlmFolder | None = None

    # As loaded:
    stored: SourceFile | bytes | None = None
    weights: Path | bytes | None = None  # the default weight file, needed or not
    weight_sources: list[SourceFile] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    shared_file: str | None = None  # the name of its weight file, if it is one of a set that share it
    original: Original | None = None  # in place of `stored`, if the model was converted
    checkpoint: Path | None = None  # likewise, if it was converted from a Hugging Face folder
    came_as_a_folder: bool = False  # and so is written as one
    notes: Sequence[str] = ()  # of that conversion, for the report

    @cached_property
    def spill(self) -> Spill:
        """Where weights that were computed wait until the model is saved."""
        return Spill()

    @property
    def path(self) -> Path | None:
        return self.stored.path if isinstance(self.stored, SourceFile) else None

    @property
    def name(self) -> str:
        return self.original.name if self.original else str(self.path or self.checkpoint or "the model")

    @property
    def sources(self) -> list[SourceFile]:
        model = self.original.stored if self.original else self.stored
        return [model, *self.weight_sources] if isinstance(model, SourceFile) else self.weight_sources

    def copy(self) -> "Document":
        """With tables of its own. The bytes of weights are shared, since those never change."""
        net, external, opaque = copy.deepcopy((self.net, self.external, self.opaque))
        return replace(self, net=net, external=external, opaque=opaque, llm=copy.copy(self.llm))

    def is_token_table(self, weights: Weights) -> bool:
        """Whether the LLM engine also reads these weights as its embeddings."""
        if self.llm and self.llm.tied_layer:
            return weights.op.name == self.llm.tied_layer
        table = self.llm.embeddings if self.llm else None
        stream = weights.stream if table and weights.encoding != FLOAT32 else None
        return table is not None and stream is not None and same_bytes(table.stream, stream)

    def is_stored_at(self, path: Path) -> bool:
        """Whether `path` is the name that the model was loaded by. A link to it is another name."""
        return isinstance(self.stored, SourceFile) and is_same_name(self.stored.absolute, path)

    def is_external(self, record: Record) -> bool:
        return self.external.get(record.table, False)

    def size_of(self, record: Record) -> int:
        return self.opaque[record.table].nbytes if record.table in self.opaque else record.nbytes
