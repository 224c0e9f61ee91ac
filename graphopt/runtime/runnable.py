"""A model on disk, with all that it takes to run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from graphopt.errors import OptionError, RunError, file_errors, option
from graphopt.external.externalize import externalize
from graphopt.external.fingerprint import shared_file_of
from graphopt.external.weight_files import MnnSource, weight_path_of
from graphopt.external.writer import write_copy
from graphopt.mnn.document import Document, Source
from graphopt.mnn.interface import Port, interface_of
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import external_of, records
from graphopt.mnn.tables import Net
from graphopt.runtime.target import Target
from graphopt.storage.scratch import scratch_folder
from graphopt.storage.source import SourceFile

CALLS_WITH_STATE = 3


@dataclass(frozen=True)
class Runnable:
    name: str  # for messages
    path: Path
    inputs: list[Port]
    outputs: list[str]  # any of its tensors
    operands: Mapping[str, Sequence[str]]  # each computed tensor, in order, and what it is made from
    op_types: Mapping[str, str]  # for each of those, the type of the op that computes it
    has_loop: bool
    sources: Mapping[str, str]  # these three as in `Interface`
    rankings: Sequence[str]
    computes_in_float16: bool
    engine: str = "module"  # a key of `worker.ENGINES`
    weights: Path | None = None
    external_paths: Sequence[str] = ()  # the files that single ops name
    settings: str | None = None  # for the LLM engine, the file of its folder that it starts from
    unrounded: Path | None = None  # of a quantized source: one with its weights that does not round activations
    is_dynamic_range: bool = False  # only its weights are quantized, so its conversion computes just as that one does
    input_ranges: Mapping[str, tuple[float, float]] | None = None  # of its quantized inputs, if the format tells
    details: Mapping[str, Any] = field(default_factory=dict)  # what only its engine needs to know, as JSON
    prepare: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # what to do to an input's samples first
    state: Sequence[Port] = ()  # more inputs, which a run feeds from the model's own outputs over several calls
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
    def runtime(self) -> str:
        """The name of the library that runs it."""
        return {"onnx": "onnxruntime", "tflite": "LiteRT"}.get(self.engine, "MNN")

    @property
    def is_mnn(self) -> bool:
        return self.runtime == "MNN"

    @property
    def files(self) -> list[Path]:
        """The model file, and then those of its weights."""
        named = (self.path.parent / name for name in self.external_paths)
        return [path for path in (self.path, self.weights, *named) if path]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self.weights) if path)

    def refuse_mnn_settings(self, target: Target) -> None:
        """Another runtime would ignore them."""
        if not self.is_mnn and (target.low_memory or not target.is_here):
            names = f"{option('python')}, {option('precision')}, {option('backend')} and {option('low_memory')}"
            kind = "an ONNX" if self.engine == "onnx" else "a TFLite"
            raise OptionError(f"{names} are for MNN, and {self.name} is {kind} model")

    def giving(self, outputs: Sequence[str]) -> Self:
        return replace(self, outputs=list(outputs))

    def on(self, target: Target) -> Self:
        return replace(self, target=target)


class ConvertedSource(Source):
    """A model of another format. `reference` makes it ready to run, to judge the conversion by."""

    def __init__(
        self,
        name: str,
        model: SourceFile | bytes | None,
        weight_files: list[SourceFile],
        reference: Callable[[], AbstractContextManager[Runnable]],
    ) -> None:
        super().__init__(name, model, weight_files)
        self.reference = reference


@contextmanager
def as_stored(source: Source) -> Iterator[Runnable]:
    """The model as its files hold it, whatever has been done to it since. Bytes get a file for the time being."""
    for file in source.files:
        if not file.is_at(file.path):
            raise RunError(f"{file.path} has been replaced since it was loaded, so it cannot be run")
        file.check_digest()
    with ExitStack() as stack:

        def on_disk(content: SourceFile | Path | bytes) -> Path:
            if not isinstance(content, bytes):
                return (content if isinstance(content, Path) else content.path).absolute()
            path = stack.enter_context(scratch_folder()) / "content"
            with file_errors("write to", "the temporary folder"):
                path.write_bytes(content)
            return path

        if isinstance(source, ConvertedSource):
            yield stack.enter_context(source.reference())
        else:
            assert isinstance(source, MnnSource) and source.model is not None
            weights = None if source.weights is None else on_disk(source.weights)
            yield Runnable.of(on_disk(source.model), source.name, weights=weights)


@contextmanager
def snapshot(document: Document, *, external: bool = True) -> Iterator[Runnable]:
    """The model as it now stands, written out for the time being."""
    copy = replace(document, external=dict.fromkeys(document.opaque, True), companions=None)
    if external:
        externalize(copy)
    with scratch_folder() as folder:
        write_copy(copy, folder / "model.mnn")
        yield Runnable.of(folder / "model.mnn", document.name, net=document.net)
