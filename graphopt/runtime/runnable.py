"""A model on disk, with all that it takes to run it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from graphopt.errors import RunError, file_errors
from graphopt.mnn.document import Document
from graphopt.mnn.interface import Port, interface_of
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import external_of, records
from graphopt.mnn.tables import Net
from graphopt.mnn.weight_files import default_weight_path
from graphopt.runtime.target import Target
from graphopt.storage.source import SourceFile


@dataclass(frozen=True)
class Runnable:
    name: str  # for messages
    path: Path
    inputs: list[Port]
    outputs: list[str]  # any of its tensors
    operands: Mapping[str, Sequence[str]]  # each computed tensor, in order, and what it is made from
    has_loop: bool
    engine: str = "module"  # a key of `worker.ENGINES`
    weights: Path | None = None
    external_paths: Sequence[str] = ()  # the files that single ops name
    target: Target = field(default_factory=Target)

    @classmethod
    def of(cls, path: Path, name: str | None = None, *, net: Net | None = None, weights: Path | None = None) -> Self:
        """The .mnn file at `path`. Pass `net` if it is at hand, and no op in it names a file."""
        net, path = net or read_net(SourceFile(path)), path.absolute()
        named = {record.op.externalPath for record in records(net) if external_of(record.table)}
        weights = weights or default_weight_path(path)
        return cls(
            name or str(path),
            path,
            *interface_of(net),
            weights=weights.absolute() if weights.is_file() else None,
            external_paths=sorted(filter(None, named)),
        )

    @property
    def is_onnx(self) -> bool:
        return self.engine == "onnx"

    def giving(self, outputs: Sequence[str]) -> Self:
        return replace(self, outputs=list(outputs))

    def on(self, target: Target) -> Self:
        return replace(self, target=target)


@contextmanager
def as_stored(document: Document) -> Iterator[Runnable]:
    """The model as its files hold it, whatever has been done to it since. Bytes get a file for the time being."""
    for source in document.sources:
        if not source.is_at(source.path):
            raise RunError(f"{source.path} has been replaced since it was loaded, so it cannot be run")
        source.check_digest()
    original = document.original
    stored = (original.file or original.serialized()) if original else document.stored
    if stored is None:
        raise RunError("the model was not loaded from a file, so there is nothing to compare it with")
    with ExitStack() as stack:

        def on_disk(content: Path | bytes) -> Path:
            if isinstance(content, Path):
                return content.absolute()
            with file_errors("write to", "the temporary folder"):
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="graphopt-")), "content")
                path.write_bytes(content)
            return path

        path = on_disk(stored if isinstance(stored, bytes) else stored.path)
        if original:
            yield Runnable(document.name, path, *original.interface(), engine="onnx")
        else:
            weights = None if document.weights is None else on_disk(document.weights)
            yield Runnable.of(path, document.name, weights=weights)
