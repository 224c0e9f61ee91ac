"""Find the files that a model's external records lie in."""

import os
from pathlib import Path

from graphopt.errors import FileError, WeightFileError, option
from graphopt.external.fingerprint import Fingerprint
from graphopt.mnn.document import Document, Source
from graphopt.storage.payload import FileRange, Memory, Payload, Unavailable
from graphopt.storage.source import SourceFile

# A model may have a file for each op, and macOS allows a process 256 open files.
_MAX_HELD_OPEN = 32


def default_weight_path(model: Path) -> Path:
    """Where the runtime looks: beside the path as given, without following links."""
    return model.with_name(model.name + ".weight")


def weight_path_of(model: Path, shared_file: str | None) -> Path:
    return model.with_name(shared_file) if shared_file else default_weight_path(model)


class MnnSource(Source):
    """A model that was loaded from a .mnn file, or from the bytes of one."""

    weights: Path | bytes | None = None  # the default weight file, needed or not
    fingerprint: Fingerprint | None = None
    shared_file: str | None = None  # the name of its weight file, if it is one of a set that share it

    @property
    def mnn_file(self) -> SourceFile | None:
        return self.model if isinstance(self.model, SourceFile) else None


def mnn_source_of(document: Document) -> MnnSource:
    """An empty one if the model was converted."""
    return document.source if isinstance(document.source, MnnSource) else MnnSource(document.name)


class WeightFiles:
    """Opens each weight file once, on first use."""

    def __init__(
        self,
        model: Path | None,
        default: Path | bytes | None,
        fingerprint: Fingerprint | None,
        *,
        allow_outside_paths: bool = False,
        unopened: bool = False,
    ) -> None:
        """With `unopened`, no file is touched, and ranges have a size but cannot be read."""
        self._model = model
        self.default = default
        self._fingerprint = fingerprint
        self._allow_outside_paths = allow_outside_paths
        self._unopened = unopened
        self._whole: dict[str | None, Payload] = {}
        self.sources: list[SourceFile] = []

    def has_default(self) -> bool:
        return isinstance(self.default, bytes) or (self.default is not None and self.default.is_file())

    def range(self, external_path: str | None, offset: int, nbytes: int, user: object) -> Payload:
        """Bytes of the file that `external_path` names, or of the default one. `user` is who needs them."""
        if self._unopened:
            return Unavailable(nbytes, WeightFileError("the weight file was not opened"))
        whole = self.whole(external_path, user)
        if offset + nbytes > whole.nbytes:
            name = whole.source.path if isinstance(whole, FileRange) else "given"
            raise WeightFileError(
                f"the weight file {name} is too short: it has {whole.nbytes:,} bytes, "
                f"and {user} ends at byte {offset + nbytes:,}"
            )
        return whole.slice(offset, nbytes)

    def whole(self, external_path: str | None, user: object) -> Payload:
        if external_path not in self._whole:
            where = self.default if external_path is None else self._resolve(external_path, user)
            if where is None:
                raise WeightFileError("its weights are external: pass `weights`, the weight file's path or bytes")
            whole = Memory(where) if isinstance(where, bytes) else self._open(where)
            if external_path is None and self._fingerprint:
                _expect(whole, self._fingerprint)
            self._whole[external_path] = whole
        return self._whole[external_path]

    def _open(self, path: Path) -> FileRange:
        if not os.path.exists(path):
            raise WeightFileError(f"its weight file {path} is missing")
        try:
            source = SourceFile(path)
        except FileError as error:
            raise WeightFileError(str(error)) from error
        if len(self.sources) >= _MAX_HELD_OPEN:
            source.release()
        self.sources.append(source)
        whole = FileRange(source, 0, source.size)
        if source.size < 1024 and whole.read().startswith(b"version https://git-lfs"):
            raise WeightFileError(f"its weight file {path} is a Git LFS pointer; run `git lfs pull`")
        return whole

    def _resolve(self, external_path: str, user: object) -> Path:
        if not external_path or "\0" in external_path:
            raise WeightFileError(f"{user} has an externalPath that is empty or not a path")
        # The runtime starts from the working directory. A model that travels means its own folder.
        path = self._model.parent / external_path if self._model else Path(external_path)
        if not os.path.exists(path) and os.path.exists(external_path):
            path = Path(external_path)
        if not self._allow_outside_paths and not (self._model and belongs_to(self._model, path)):
            raise WeightFileError(
                f"{user} reads {external_path}, which is outside the model's folder; "
                f"pass {option('allow_outside_paths', True)} if you trust the model"
            )
        return path


def belongs_to(model: Path, path: Path) -> bool:
    """Whether `path` stays in the model's folder once links are followed.

    In a Hugging Face cache every file is a link into one store, so a link may lead to where the model's own does.
    """
    folder, target = Path(os.path.realpath(model.parent)), Path(os.path.realpath(path))
    if target.is_relative_to(folder):
        return True
    named_inside = Path(os.path.realpath(path.parent)).is_relative_to(folder)
    return named_inside and target.parent == Path(os.path.realpath(model)).parent


def _expect(whole: Payload, fingerprint: Fingerprint) -> None:
    name = whole.source.path if isinstance(whole, FileRange) else "given"

    def mismatch(how: str) -> WeightFileError:
        return WeightFileError(
            f"the weight file {name} is not the one that its model was written with: {how}; "
            f"pass {option('ignore_fingerprint', True)} if you changed it on purpose"
        )

    if whole.nbytes < fingerprint.size:
        raise WeightFileError(
            f"the weight file {name} is too short: it has {whole.nbytes:,} bytes, "
            f"and its model was written with {fingerprint.size:,}"
        )
    if whole.nbytes != fingerprint.size:
        raise mismatch(f"it has {whole.nbytes:,} bytes, not {fingerprint.size:,}")
    if isinstance(whole, FileRange):
        whole.source.expect_digest(fingerprint.xxh3_128, mismatch("its contents differ"))
    elif whole.digest().hex() != fingerprint.xxh3_128:
        raise mismatch("its contents differ")
