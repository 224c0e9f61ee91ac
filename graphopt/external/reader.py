"""Load a model: read its tables, and point its weights at the bytes that hold them."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TypedDict, Unpack

from graphopt.errors import (
    FileError,
    FormatError,
    GraphoptError,
    OptionError,
    UnsupportedError,
    file_errors,
    naming,
    path_of,
)
from graphopt.external import fingerprint
from graphopt.external.binding import bind, is_opaque, locate
from graphopt.external.weight_files import WeightFiles, default_weight_path
from graphopt.llm.folder import LLM_CONFIG, is_checkpoint, model_in, open_llm_folder
from graphopt.mnn.document import Document
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import Record, external_of, records
from graphopt.mnn.scope import scopes
from graphopt.mnn.structure import structural_faults
from graphopt.mnn.tables import Net
from graphopt.storage.journal import recover, unfinished_writes
from graphopt.storage.source import SourceFile

PathLike = str | os.PathLike[str]
Source = PathLike | bytes | bytearray | memoryview

_ATTEMPTS = 10


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of everything that loads a model."""

    weights: Source | None
    """The weight file, or its bytes, if it is not MODEL.weight."""
    ignore_fingerprint: bool
    """Accept a weight file that has been changed since the model was written."""
    allow_outside_paths: bool
    """Follow an `externalPath` that leaves the model's folder."""


class Loader:
    """`check` overrides the two hooks, to see each record as it is stored and to carry on past faults."""

    def __init__(self, *, open_weights: bool = True, **options: Unpack[LoadOptions]) -> None:
        if strangers := options.keys() - LoadOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(strangers)!r}")
        self._open_weights = open_weights
        self._options = options

    def on_fault(self, fault: GraphoptError) -> None:
        raise fault

    def before_binding(self, record: Record) -> None:
        pass

    def load(self, source: Source) -> Document:
        if isinstance(source, bytes | bytearray | memoryview):
            with naming("the model"):
                return self._load(bytes(source))
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"a model is a path, bytes or a Model, not {type(source).__name__}")
        given = path_of(source, "the path of the model")
        if is_checkpoint(given):
            raise FileError(f"{given} is a folder with no {LLM_CONFIG}; `graphopt convert` takes a checkpoint")
        path = model_in(given)
        # Another process may replace the model and its weights between our opening the one and the other.
        for _ in range(_ATTEMPTS):
            recover(path)
            with naming(path), file_errors("read", path):
                try:
                    file = SourceFile(path)
                except FileError:
                    # Where there are no hard links, a writer moves the old model away before the new one arrives.
                    recover(path)
                    file = SourceFile(path)
                try:
                    document = self._load(file)
                except GraphoptError:
                    if _undisturbed([file]):
                        raise
                else:
                    if _undisturbed(document.sources):
                        document.came_as_a_folder = path != given
                        return document
        raise FileError(f"{path} keeps changing while it is being read")

    def judge_structure(self, net: Net) -> None:
        for scope in scopes(net):
            for fault in structural_faults(scope):
                self.on_fault(FormatError(fault))
            if any(describe.blob and external_of(describe.blob) for describe in scope.describes):
                self.on_fault(UnsupportedError("a tensor description refers to the weight file, which MNN never reads"))

    def _load(self, stored: SourceFile | bytes) -> Document:
        document = Document(read_net(stored), stored=stored)
        self.judge_structure(document.net)
        document.shared_file = fingerprint.shared_file_of(document.net)
        text = fingerprint.take_fingerprint(document.net)
        if text is not None and not self._options.get("ignore_fingerprint"):
            try:
                document.fingerprint = fingerprint.parse(text)
            except GraphoptError as error:
                if self._open_weights:
                    self.on_fault(error)

        path = document.path
        if path:
            # The model file alone can be described whatever state its folder is in.
            with nullcontext() if self._open_weights else suppress(GraphoptError):
                document.llm = open_llm_folder(path, document.net)
        given = self._options.get("weights")
        if given is not None:
            document.weights = bytes(given) if isinstance(given, bytes | bytearray | memoryview) else Path(given)
        elif path and document.shared_file:
            document.weights = path.with_name(document.shared_file)
        elif path:
            document.weights = (
                document.llm.weight_path if document.llm and self._open_weights else default_weight_path(path)
            )
        files = WeightFiles(
            path,
            document.weights,
            document.fingerprint,
            allow_outside_paths=self._options.get("allow_outside_paths", False),
            unopened=not self._open_weights,
        )
        document.weight_sources = files.sources
        self._bind_all(document, files)
        return document

    def _bind_all(self, document: Document, files: WeightFiles) -> None:
        external = []
        for record in records(document.net):
            document.external[record.table] = external_of(record.table) is not None
            if document.is_external(record):
                external.append(record)
                self.before_binding(record)
                try:
                    if is_opaque(record):
                        document.opaque[record.table] = locate(record, files)
                    else:
                        bind(record, locate(record, files))
                except GraphoptError as error:
                    self.on_fault(error)
        for record in external:
            record.op.externalPath = None
        if document.llm:
            try:
                document.llm.bind_embeddings(files)
            except GraphoptError as error:
                if self._open_weights:
                    self.on_fault(error)


def _undisturbed(sources: list[SourceFile]) -> bool:
    return not unfinished_writes(sources[0].path) and all(source.is_at(source.path) for source in sources)


def load_document(source: Source, **options: Unpack[LoadOptions]) -> Document:
    return Loader(**options).load(source)
