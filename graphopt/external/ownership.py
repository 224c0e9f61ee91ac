"""Whether an existing model or weight file may be replaced, judged by what it holds and by which models need it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from graphopt.errors import GraphoptError
from graphopt.external import fingerprint
from graphopt.external.fingerprint import Fingerprint
from graphopt.external.weight_files import default_weight_path, weight_path_of
from graphopt.mnn.model_file import read_net, read_outline
from graphopt.mnn.records import external_of, records
from graphopt.mnn.tables import Net
from graphopt.storage.overwrite import is_same_name, whole_file
from graphopt.storage.source import SourceFile

_MAX_LINKS = 40


class StoredModel:
    """A file that may be a model. No more of it is read than a question needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fingerprint: Fingerprint | None = None
        self.weight_path = default_weight_path(path)
        self.biz_code: str | None = None
        self._has_outline = False
        with suppress(GraphoptError):
            outline = read_outline(SourceFile(path))
            self._has_outline, self.biz_code = True, outline.bizCode
            if (shared := fingerprint.shared_file_of(outline)) and shared.endswith(".weight"):
                self.weight_path = weight_path_of(path, shared)
            if text := fingerprint.take_fingerprint(outline):
                self.fingerprint = fingerprint.parse(text)

    @cached_property
    def net(self) -> Net | None:
        with suppress(GraphoptError):
            return read_net(SourceFile(self.path)) if self._has_outline else None
        return None

    @property
    def is_model(self) -> bool:
        return bool(self.fingerprint or self.net)

    @cached_property
    def ends(self) -> dict[str | None, int]:
        """How far its records reach into each weight file, by `externalPath`."""
        ends: dict[str | None, int] = {}
        for record in records(self.net) if self.net else ():
            if external := external_of(record.table):
                ends[record.op.externalPath] = max(ends.get(record.op.externalPath, 0), sum(external))
        return ends


def model_objection(path: Path, *, is_loaded: bool = False, becomes_external: bool = False) -> str | None:
    """`is_loaded` means that the file is the input."""
    if not is_loaded and not StoredModel(path).is_model:
        return "it is not an MNN model"
    for link in _links_to(path) if becomes_external else ():
        if not _leads_to(default_weight_path(link), default_weight_path(path)):
            return f"{link} is a link to it, and MNN would not find the weights by that name"
    return None


class WeightFileOwnership:
    """A weight file goes only along with a model that owns it, and only if no other model in its folder needs it."""

    def __init__(self, replaced: Collection[str], loaded: Sequence[SourceFile], *, is_llm: bool = False) -> None:
        """`replaced` names the models that the write replaces, and `loaded` has the files of those that it read.

        `is_llm` means that an LLM folder's configuration has shown who owns the file.
        """
        self._replaced, self._loaded, self._is_llm = replaced, loaded, is_llm
        self._fingerprints: dict[tuple[int, int, int], Fingerprint] = {}

    def __call__(self, weights: Path) -> str | None:
        replaced = [StoredModel(weights.with_name(name)) for name in self._replaced]
        is_loaded = any(source.is_at(weights) for source in self._loaded)
        owners = [model for model in replaced if is_same_name(model.weight_path, weights)]
        # Only a model from another tool can use a file without saying so: a LoRA model, or one that was renamed.
        may_be_borrowed = self._is_llm or not any(model.fingerprint for model in owners)
        for path in self._others_beside(weights):
            if self._needs(model := StoredModel(path), weights, may_be_borrowed):
                own = default_weight_path(path)
                return f"{path} needs it" + ("" if model.weight_path.exists() else f", and should have it as {own}")
        if self._is_llm or any(is_loaded or self._owns(model, weights) for model in owners):
            return None
        return "it does not belong to a model that is being replaced, and may hold the only copy of another's weights"

    def _others_beside(self, weights: Path) -> Iterator[Path]:
        replaced = [weights.with_name(name) for name in self._replaced]
        for entry in sorted(os.scandir(weights.parent), key=lambda entry: entry.name):
            path = weights.with_name(entry.name)
            # A link to a model that is replaced leads to the new one.
            if entry.is_file() and not any(_leads_to(path, other) for other in (weights, *replaced)):
                yield path

    def _owns(self, model: StoredModel, weights: Path) -> bool:
        if model.fingerprint:
            return self._matches(weights, model.fingerprint)
        return 0 < model.ends.get(None, 0) <= weights.stat().st_size

    def _needs(self, model: StoredModel, weights: Path, may_be_borrowed: bool) -> bool:
        if _leads_to(model.weight_path, weights):
            return bool(model.fingerprint or model.ends)
        if model.fingerprint:
            return self._matches(weights, model.fingerprint) and not self._matches(model.weight_path, model.fingerprint)
        if not may_be_borrowed:
            return False
        if any(name and "\0" not in name and _leads_to(weights.parent / name, weights) for name in model.ends):
            return True
        return not model.weight_path.exists() and self._owns(model, weights)

    def _matches(self, weights: Path, expected: Fingerprint) -> bool:
        if not weights.is_file() or (status := weights.stat()).st_size != expected.size:
            return False
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if version not in self._fingerprints:
            self._fingerprints[version] = Fingerprint(status.st_size, whole_file(weights).digest().hex())
        return self._fingerprints[version] == expected


def _leads_to(path: Path, target: Path) -> bool:
    """Whether `path` is the name `target`, or a symbolic link that passes through it."""
    for _ in range(_MAX_LINKS):
        if is_same_name(path, target):
            return True
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    return False


def _links_to(path: Path) -> Iterator[Path]:
    links = (path.with_name(entry.name) for entry in os.scandir(path.parent) if entry.is_symlink())
    return (link for link in links if link.name != path.name and _leads_to(link, path))
