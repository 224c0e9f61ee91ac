"""The one place that decides whether an existing file may be replaced or removed."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphopt.errors import FileError, file_errors, option
from graphopt.storage.payload import FileRange, same_bytes
from graphopt.storage.source import SourceFile

Objection = Callable[[Path], str | None]
"""Reads an existing file, and says why it is not the writer's to replace. None means that it is.

Each format has one. It goes by what the file holds and by who needs it, never by the file's name.
"""


def no_objection(path: Path) -> None:
    """For a file that is already known to be the writer's own."""


class OverwritePolicy(NamedTuple):
    force: bool = False  # overrides an objection and a read-only file, and nothing else
    in_place: Sequence[SourceFile] = ()  # inputs that the result replaces, as long as nobody else has changed them
    inputs: Mapping[Path, str] = {}  # the other inputs, and what needs each

    def check(self, target: Path, objection: Objection, replacement: Path | None = None) -> None:
        """Raise FileError unless `target` may go. `replacement` holds the new content, once that is written."""
        with file_errors("write", target):
            reason = self._hard_refusal(target)
            if not reason and not self.force and (reason := _soft_refusal(target, objection, replacement)):
                reason += f". Choose another output, or pass {option('force', True)} to replace it"
        if reason:
            raise FileError(f"cannot write {target}: {reason}")

    def why_kept(self, target: Path, objection: Objection) -> str | None:
        """For a file that would do no harm if it stayed, so that `force` has no reason to remove it."""
        with file_errors("read", target):
            return self._hard_refusal(target) or _soft_refusal(target, objection, None)

    def loaded_as(self, target: Path) -> SourceFile | None:
        return next((source for source in self.in_place if is_same_name(source.absolute, target)), None)

    def _hard_refusal(self, target: Path) -> str | None:
        if not target.exists():
            return None
        if not target.is_file():
            return "it is a folder; name a file" if target.is_dir() else "it is not a regular file"
        if (source := self.loaded_as(target)) and source.was_changed_by_another():
            return "it has changed since it was loaded, and that change would be lost; run this again"
        for path, user in self.inputs.items():
            if path.exists() and target.samefile(path):
                return f"{user} still needs it; choose another output"
        return None


def _soft_refusal(target: Path, objection: Objection, replacement: Path | None) -> str | None:
    if not target.exists():
        return None
    if not target.lstat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        return "it is read-only"
    if not target.stat().st_size:  # as `mktemp` leaves it
        return None
    reason = objection(target)
    if reason and replacement and same_bytes(whole_file(target), whole_file(replacement)):
        return None
    return reason


def whole_file(path: Path) -> FileRange:
    source = SourceFile(path)
    return FileRange(source, 0, source.size)


def head_of(path: Path, nbytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(nbytes)


def is_same_name(a: Path, b: Path) -> bool:
    """Whether two paths spell one name in one folder. A link to a file is another name."""
    if a.name.casefold() != b.name.casefold() or not (a.parent.is_dir() and b.parent.is_dir()):
        return False
    if a.name != b.name:  # one name only where the file system ignores case
        return os.path.lexists(a) and os.path.lexists(b) and os.path.samestat(a.lstat(), b.lstat())
    return a.parent.samefile(b.parent)
