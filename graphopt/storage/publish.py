"""Replace several files in one folder as a unit.

The files are written into `.NAME.graphopt/staged/` beside the main one, NAME. The appearance of
`.NAME.graphopt/journal` commits them; then they are renamed into place, one by one. So whoever finds that
folder later knows what to do: with a journal, finish the renames; without one, delete the folder.

What is replaced waits in `.NAME.graphopt/old/` until the last rename. If one fails, the others are undone in reverse.
That passes only through states from which the journal can still be finished, so a kill then needs no other cure.
"""

import errno
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from graphopt.errors import FileError, file_errors
from graphopt.storage.lock import locked_folder
from graphopt.storage.payload import Payload
from graphopt.storage.stream import Progress, write_payloads
from graphopt.storage.sync import sync_file, sync_folder

_JOURNAL_VERSION = 1
_WORK_SUFFIX = ".graphopt"
_SIGNATURE_BYTES = 1 << 16
# On Windows, virus scanners and indexers open each new file for a moment.
_RETRY_PAUSES = (0.01, 0.05, 0.2, 0.5) if sys.platform == "win32" else ()


def _work_folder(main: Path) -> Path:
    folder = main.parent / f".{main.name}{_WORK_SUFFIX}"
    if any(path.is_symlink() for path in (folder, folder / "staged", folder / "old")):
        raise FileError(f"{folder} holds a link where graphopt keeps its work in progress; remove it")
    return folder


def _cause(error: OSError) -> str:
    cause = str(error.strerror or error).rstrip(".")
    if sys.platform == "win32" and isinstance(error, PermissionError):
        cause += "; another program probably has it open, or it is read-only"
    elif error.errno in (errno.EBUSY, errno.ETXTBSY):
        cause += "; another program probably has it open, or it is a mount point"
    return cause


def _rename(source: Path, target: Path) -> None:
    for pause in _RETRY_PAUSES:
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
    os.replace(source, target)


def _discard(folder: Path) -> None:
    with suppress(FileNotFoundError):
        if sys.platform == "win32":  # which does not delete a read-only file
            for path in folder.iterdir():
                if not path.is_symlink():
                    path.chmod(stat.S_IWRITE)
        shutil.rmtree(folder)


def _signature(path: Path) -> str | None:
    """Tells versions of a file apart cheaply, and survives a copy of its folder, as times and inodes would not."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
        file.seek(max(0, size - _SIGNATURE_BYTES))
        return f"{size}:{xxhash.xxh3_128_hexdigest(head + file.read())}"


def is_plain_name(name: str) -> bool:
    return Path(name).name == name and name not in ("", "..") and "\0" not in name


def _read_journal(work: Path) -> list[tuple[str, str | None, str]]:
    """Each file's name, and the signatures of its old and new contents."""
    with suppress(ValueError, KeyError, TypeError):
        journal = json.loads((work / "journal").read_bytes())
        files = [(file["name"], file["old"], file["new"]) for file in journal["files"]]
        if journal["version"] == _JOURNAL_VERSION and all(is_plain_name(name) for name, _, _ in files):
            return files
    raise FileError(f"{work} holds an interrupted write whose journal this version of graphopt cannot read")


def _keep(target: Path, kept: Path) -> None:
    """Give a file that is about to be replaced a second name. By a link if we can, so that the first never lapses."""
    kept.parent.mkdir(exist_ok=True)
    if sys.platform != "win32":  # which would link a file that is in use, and then not let us delete the link
        with suppress(OSError, NotImplementedError):
            os.link(target, kept, follow_symlinks=False)
            return
    _rename(target, kept)


def _undo(work: Path, files: list[tuple[str, str | None, str]]) -> bool:
    """Put the old files back. False if that failed, and the journal must stay."""
    moved = [(name, old) for name, old, _ in files if not (work / "staged" / name).exists()]
    if any(old and not os.path.lexists(work / "old" / name) for name, old in moved):
        return False  # begun by an earlier graphopt, which kept nothing
    with suppress(OSError):
        for name, _, _ in reversed(files):
            target, staged, kept = work.parent / name, work / "staged" / name, work / "old" / name
            if not staged.exists():
                _rename(target, staged)
            if not os.path.lexists(target) and os.path.lexists(kept):
                _rename(kept, target)
        return True
    return False


def _finish(work: Path) -> FileError | None:
    """Do the journal's renames. If one fails, undo them all and return why."""
    files = _read_journal(work)
    waiting = [name for name, _, _ in files if (work / "staged" / name).exists()]
    for name, old, new in files:
        found = _signature(work.parent / name)
        set_aside = name in waiting and found is None and os.path.lexists(work / "old" / name)
        if found != (old if name in waiting else new) and not set_aside:
            raise FileError(
                f"{work.parent / name} changed after a write to it was interrupted. The rest of that write is in "
                f"{work / 'staged'}: take what you need from there, then delete {work}"
            )
    failure = None
    for name in waiting:
        target, kept = work.parent / name, work / "old" / name
        try:
            # Nothing can fail after the last rename, so it is never undone.
            if name != waiting[-1] and os.path.lexists(target) and not os.path.lexists(kept):
                _keep(target, kept)
            _rename(work / "staged" / name, target)
        except OSError as error:
            fault = f"cannot write {target}: {_cause(error)}"
            if not _undo(work, files):
                raise FileError(f"{fault}. The write is half done; the next graphopt command mends it") from error
            failure = FileError(f"{fault}. Nothing was changed")
            failure.__cause__ = error
            break
    if any(old for _, old, _ in files):
        sync_folder(work.parent)
    (work / "journal").unlink()
    if failure:
        sync_folder(work)  # or a power cut could bring the journal back without its files
    return failure


def _settle(work: Path) -> FileError | None:
    """Finish a committed write, or discard one that was not. The caller holds the lock.

    Returns why a committed write was undone instead. That matters only to its writer: the files are whole either way.
    """
    failure = _finish(work) if (work / "journal").exists() else None
    (work / "journal.new").unlink(missing_ok=True)
    _discard(work / "staged")
    with suppress(OSError):  # Windows may let a file that is in use be moved, but not deleted
        _discard(work / "old")
    return failure


def is_mid_publication(main: Path) -> bool:
    return (_work_folder(main) / "journal").exists()


def recover(main: Path) -> None:
    """Finish or clear away whatever an interrupted write of `main` left. Waits for a live writer's renames."""
    with file_errors("finish the interrupted write of", main):
        work = _work_folder(main)
        if is_mid_publication(main):
            with locked_folder(work, wait=True):
                _settle(work)
        elif work.is_dir():
            # Only litter is at stake, and reading must work in a folder that we may not change.
            with suppress(OSError), locked_folder(work, wait=False) as ours:
                if ours:
                    _settle(work)


def recover_missing(path: Path) -> None:
    """If `path` is missing because it waits in an interrupted write, finish that write, whichever file it goes by."""
    if os.path.lexists(path):
        return
    with file_errors("finish the interrupted write of", path):
        for work in path.parent.glob(f".*{_WORK_SUFFIX}"):
            if os.path.exists(work / "journal") and os.path.exists(work / "staged" / path.name):
                recover(work.with_name(work.name[1:].removesuffix(_WORK_SUFFIX)))


class Publication:
    """Files on their way into the main file's folder. They wait in `staged`, under their final names."""

    def __init__(self, main: Path, progress: Progress | None) -> None:
        self._main = main
        self._work = _work_folder(main)
        self._progress = progress
        self._names: list[str] = []
        self.staged = self._work / "staged"

    def write(self, name: str, payloads: Sequence[Payload], hasher: xxhash.xxh3_128 | None = None) -> None:
        """Stage a file."""
        target = self._main.parent / name
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {target}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        self._names.append(name)
        with file_errors("write", target):
            write_payloads(self.staged / name, payloads, self._progress, hasher)

    def commit(self, *, main_first: bool) -> None:
        """Put the staged files in place: all of them, or none.

        New files go first, since nothing can depend on them yet. `main_first` orders the main file among the rest.
        """
        folder = self._main.parent
        old = {}
        for name in self._names:
            try:
                old[name] = _signature(folder / name)
            except OSError as error:
                raise FileError(f"cannot write {folder / name}: {_cause(error)}. Nothing was changed") from error
        names = sorted(self._names, key=lambda name: (old[name] is not None, (name == self._main.name) != main_first))
        files = [{"name": name, "old": old[name], "new": _signature(self.staged / name)} for name in names]
        journal = self._work / "journal.new"
        journal.write_text(json.dumps({"version": _JOURNAL_VERSION, "files": files}), "utf-8")

        # Fresh files risk nothing in a power cut, so they are spared the wait for the disk.
        replacing = any(old.values())
        for name in names:
            if replacing:
                sync_file(self.staged / name)
            self._inherit_permissions(name)
        if replacing:
            sync_folder(self.staged)
            sync_file(journal)
        _rename(journal, self._work / "journal")
        if replacing:
            sync_folder(self._work)
            sync_folder(folder)
        if failure := _settle(self._work):
            raise failure

    def _inherit_permissions(self, name: str) -> None:
        # The weights of a private model are as private as the model.
        for template in (self._main.parent / name, self._main):
            if template.exists():
                if sys.platform != "win32":
                    status = template.stat()
                    for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
                        with suppress(OSError):  # only root may give a file away
                            os.chown(self.staged / name, user, group)
                shutil.copymode(template, self.staged / name)
                return


def refuse_unwritable(main: Path) -> None:
    """As far as that can be told without trying."""
    with file_errors("write", main):
        if main.is_dir():
            raise FileError(f"cannot write {main}: it is a folder; name a file")
        if not main.parent.is_dir():
            raise FileError(f"cannot write {main}: the folder {main.parent} does not exist")


@contextmanager
def publishing(main: Path, progress: Progress | None = None) -> Iterator[Publication]:
    """Stage `main` and its companions. Without a call to `commit`, nothing changes and nothing is left."""
    with file_errors("write", main):
        refuse_unwritable(main)
        work = _work_folder(main)
        try:
            with locked_folder(work, wait=True):
                _settle(work)
                _discard(work / "old")  # what lingers there must not pass for this write's
                publication = Publication(main, progress)
                publication.staged.mkdir()
                yield publication
                _settle(work)
        except BaseException:
            # Wherever we were stopped, even while tidying up, the next command's cure is the right one.
            with suppress(FileError):
                recover(main)
            with suppress(OSError):
                work.rmdir()
            raise
