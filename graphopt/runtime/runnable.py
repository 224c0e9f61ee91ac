"""A model on disk, with all that it takes to run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from graphopt.errors import RunError, file_errors, naming
from graphopt.external.externalize import mark_external
from graphopt.external.fingerprint import shared_file_of
from graphopt.external.weight_files import weight_path_of
from graphopt.external.writer import save_document
from graphopt.mnn.document import Document, Original
from graphopt.mnn.interface import Port, interface_of
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import external_of, records
from graphopt.mnn.tables import Net
from graphopt.runtime.target import Target
from graphopt.storage.scratch import scratch_folder
from graphopt.storage.source import SourceFile


@dataclass(frozen=True)
class Runnable:
    name: str  # for messages
    path: Path
    inputs: list[Port]
    outputs: list[str]  # any of its tensors
    operands: Mapping[str, Sequence[str]]  # each computed tensor, in order, and what it is made from
    has_loop: bool
    sources: Mapping[str, str]  # these three as in `Interface`
    rankings: Sequence[str]
    computes_in_float16: bool
    engine: str = "module"  # a key of `worker.ENGINES`
    weights: Path | None = None
    external_paths: Sequence[str] = ()  # the files that single ops name
    settings: str | None = None  # for the LLM engine, the file of its folder that it starts from
    unrounded: Path | None = None  # as in `Original`
    prepare: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # what to do to an input's samples first
    target: Target = field(default_factory=Target)

    @classmethod
    def of(cls, path: Path, name: str | None = None, *, net: Net | None = None, weights: Path | None = None) -> Self:
        """The .mnn file at `path`. Pass `net` if it is at hand, and no op in it names a file."""
        net, path = net or read_net(SourceFile(path)), path.absolute()
        named = {record.op.externalPath for record in records(net) if external_of(record.table)}
        weights = weights or weight_path_of(path, shared_file_of(net))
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

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self.weights) if path)

    def giving(self, outputs: Sequence[str]) -> Self:
        return replace(self, outputs=list(outputs))

    def on(self, target: Target) -> Self:
        return replace(self, target=target)


@contextmanager
def as_stored(model: Document | Original) -> Iterator[Runnable]:
    """The model as its files hold it, whatever has been done to it since. Bytes get a file for the time being."""
    for source in model.sources:
        if not source.is_at(source.path):
            raise RunError(f"{source.path} has been replaced since it was loaded, so it cannot be run")
        source.check_digest()
    model = model.original if isinstance(model, Document) and model.original else model
    with ExitStack() as stack:

        def new_folder() -> Path:
            return stack.enter_context(scratch_folder())

        def on_disk(content: SourceFile | Path | bytes) -> Path:
            if not isinstance(content, bytes):
                return (content if isinstance(content, Path) else content.path).absolute()
            path = new_folder() / "content"
            with file_errors("write to", "the temporary folder"):
                path.write_bytes(content)
            return path

        if isinstance(model, Original):
            with naming(model.name):
                interface = model.interface()
            unrounded = model.unrounded and model.unrounded(new_folder)
            yield Runnable(model.name, model.on_disk(new_folder), *interface, engine="onnx", unrounded=unrounded)
        else:
            assert model.stored is not None
            weights = None if model.weights is None else on_disk(model.weights)
            yield Runnable.of(on_disk(model.stored), model.name, weights=weights)


@contextmanager
def snapshot(document: Document, *, external: bool = True) -> Iterator[Runnable]:
    """The model as it now stands, written out for the time being."""
    copy = replace(document, external=dict.fromkeys(document.opaque, True), llm=None)
    if external:
        mark_external(copy)
    with scratch_folder() as folder:
        save_document(copy, folder / "model.mnn")
        yield Runnable.of(folder / "model.mnn", document.name, net=document.net)
