"""Load a model: read its tables, and point its weights at the bytes that hold them."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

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
from graphopt.external.weight_files import MnnSource, WeightFiles, weight_path_of
from graphopt.llm.folder import LLM_CONFIG, LlmFolder, is_checkpoint, llm_folder_of, model_in, open_llm_folder
from graphopt.mnn.document import Document
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import Record, external_of, records
from graphopt.mnn.scope import scopes
from graphopt.mnn.structure import structural_faults
from graphopt.mnn.tables import Net
from graphopt.options import FLAG, Kind, Options, PathOrBytes, declare, instance_of, option_group
from graphopt.storage.journal import recover, unfinished_writes
from graphopt.storage.source import SourceFile

_ATTEMPTS = 10
_PATH_OR_BYTES = Kind("a path or bytes", instance_of(str, os.PathLike, bytes, bytearray, memoryview), str, "FILE")


@option_group("Reading the model")
class LoadOptions(Options):
    weights: PathOrBytes | None = declare(_PATH_OR_BYTES, "The weight file to read, if it is not MODEL.weight.")
    ignore_fingerprint: bool = declare(FLAG, "Accept a weight file that was changed on purpose.", default=False)
    allow_outside_paths: bool = declare(
        FLAG, "Follow a path in the model that leaves the model's folder.", default=False
    )


class Loader:
    """`check` overrides the two hooks, to see each record as it is stored and to carry on past faults."""

    def __init__(self, options: LoadOptions | None = None, *, open_weights: bool = True) -> None:
        self._options = options or LoadOptions()
        self._open_weights = open_weights

    def on_fault(self, fault: GraphoptError) -> None:
        raise fault

    def before_binding(self, record: Record) -> None:
        pass

    def load(self, source: PathOrBytes) -> Document:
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
                    if _undisturbed(document.source.files):
                        if llm := llm_folder_of(document):
                            llm.is_named_as_a_folder = path != given
                        return document
        raise FileError(f"{path} keeps changing while it is being read")

    def judge_structure(self, net: Net) -> None:
        for scope in scopes(net):
            for fault in structural_faults(scope):
                self.on_fault(FormatError(fault))
            if any(describe.blob and external_of(describe.blob) for describe in scope.describes):
                self.on_fault(UnsupportedError("a tensor description refers to the weight file, which MNN never reads"))

    def _load(self, stored: SourceFile | bytes) -> Document:
        path = stored.path if isinstance(stored, SourceFile) else None
        source = MnnSource(str(path or "the model"), stored)
        document = Document(read_net(stored), source=source)
        self.judge_structure(document.net)
        self._take_fingerprint(document.net, source)
        # The model file alone can be described whatever state its folder is in.
        with nullcontext() if self._open_weights else suppress(GraphoptError):
            document.companions = open_llm_folder(path, document.net) if path else None
        llm = llm_folder_of(document)
        source.weights = self._default_weights(path, source.shared_file, llm if self._open_weights else None)
        files = WeightFiles(
            path,
            source.weights,
            source.fingerprint,
            allow_outside_paths=self._options.allow_outside_paths,
            unopened=not self._open_weights,
        )
        source.weight_files = files.sources
        self._bind_all(document, files)
        return document

    def _take_fingerprint(self, net: Net, source: MnnSource) -> None:
        source.shared_file = fingerprint.shared_file_of(net)
        text = fingerprint.take_fingerprint(net)
        if text is not None and not self._options.ignore_fingerprint:
            try:
                source.fingerprint = fingerprint.parse(text)
            except GraphoptError as error:
                if self._open_weights:
                    self.on_fault(error)

    def _default_weights(self, path: Path | None, shared: str | None, llm: LlmFolder | None) -> Path | bytes | None:
        if (given := self._options.weights) is not None:
            return bytes(given) if isinstance(given, bytes | bytearray | memoryview) else Path(given)
        if path is None:
            return None
        return llm.weight_path if llm and not shared else weight_path_of(path, shared)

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
        if llm := llm_folder_of(document):
            try:
                llm.bind_token_table(files)
            except GraphoptError as error:
                if self._open_weights:
                    self.on_fault(error)


def _undisturbed(sources: list[SourceFile]) -> bool:
    return not unfinished_writes(sources[0].path) and all(source.is_at(source.path) for source in sources)


def load_document(source: PathOrBytes, options: LoadOptions | None = None) -> Document:
    return Loader(options).load(source)
