"""A model in memory, with what is known of the files that it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from graphopt.flatbuf.table import Table
from graphopt.mnn.fingerprint import Fingerprint
from graphopt.mnn.interface import Interface
from graphopt.mnn.llm import LlmFolder
from graphopt.mnn.records import Record
from graphopt.mnn.tables import Net
from graphopt.storage.payload import Payload
from graphopt.storage.source import SourceFile


@dataclass(frozen=True)
class Original:
    """An ONNX model, which onnxruntime can run as the reference for a converted one."""

    file: SourceFile | None  # None if it was given as a ModelProto
    serialized: Callable[[], bytes]  # for when there is no file
    interface: Callable[[], Interface]

    @property
    def name(self) -> str:
        return str(self.file.path) if self.file else "the model"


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
    original: Original | None = None  # in place of `stored`, if the model was converted

    @property
    def path(self) -> Path | None:
        return self.stored.path if isinstance(self.stored, SourceFile) else None

    @property
    def name(self) -> str:
        return self.original.name if self.original else str(self.path or "the model")

    @property
    def sources(self) -> list[SourceFile]:
        model = self.original.file if self.original else self.stored
        return [model, *self.weight_sources] if isinstance(model, SourceFile) else self.weight_sources

    def is_external(self, record: Record) -> bool:
        return self.external.get(record.table, False)

    def size_of(self, record: Record) -> int:
        return self.opaque[record.table].nbytes if record.table in self.opaque else record.nbytes
