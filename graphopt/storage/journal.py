"""The journal of a write, and recovery from one that was interrupted.

The new files wait in `.NAME.graphopt/staged/`, beside the main one, NAME. The appearance of `.NAME.graphopt/journal`
commits them; then they are renamed into place, one by one. So whoever finds that work folder later knows what to do:
with a journal, finish the renames; without one, delete the work folder.

What is replaced waits in `.NAME.graphopt/old/` until the last rename. If one fails, the others are undone in reverse.
That passes only through states from which the journal can still be finished, so a kill then does no harm.

There are two locks, always taken in this order. The one in a work folder guards its staged files. The commit lock
guards all the journals of a folder, so that writes which share a file, as a set and its members do, take turns.
"""

import errno
import json
import os
import stat
import sys
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from graphopt.errors import FileError, file_errors
from graphopt.storage.lock import locked_file, locked_folder
from graphopt.storage.sync import sync_folder

VERSION = 2  # which can remove a file, and can wait for another write
JOURNAL = "journal"
DRAFT = "journal.new"
PENDING = "pending"  # a journal that counts only if the write that it `follows` has happened
_WORK_SUFFIX = ".graphopt"
_COMMIT_LOCK = ".graphopt.lock"
_SIGNATURE_BYTES = 1 << 16
# On Windows, virus scanners and indexers open each new file for a moment.
_RETRY_PAUSES = (0.01, 0.05, 0.2, 0.5) if sys.platform == "win32" else ()


class Entry(NamedTuple):
    """A file's name, and the signatures of its contents. `old` is None for a new file, and `new` for a removal."""

    name: str
    old: str | None
    new: str | None


def work_folder(main: Path) -> Path:
    folder = main.parent / f".{main.name}{_WORK_SUFFIX}"
    if _holds_a_link(folder):
        raise FileError(f"{folder} holds a link where graphopt keeps its work in progress; remove it")
    return folder


def _holds_a_link(work: Path) -> bool:
    return any(os.path.islink(path) for path in (work, work / "staged", work / "old"))


def commit_lock(folder: Path) -> AbstractContextManager[bool]:
    return locked_file(folder / _COMMIT_LOCK, wait=True)


def cause_of(error: OSError) -> str:
    cause = str(error.strerror or error).rstrip(".")
    if sys.platform == "win32" and isinstance(error, PermissionError):
        cause += "; another program probably has it open, or it is read-only"
    elif error.errno in (errno.EBUSY, errno.ETXTBSY):
        cause += "; another program probably has it open, or it is a mount point"
    return cause


def rename(source: Path, target: Path) -> None:
    for pause in _RETRY_PAUSES:
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
    os.replace(source, target)


def discard(folder: Path) -> None:
    """A folder of the work folder, which holds only files."""
    with suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            if sys.platform == "win32" and not path.is_symlink():  # which does not delete a read-only file
                path.chmod(stat.S_IWRITE)
            path.unlink(missing_ok=True)
        folder.rmdir()


def signature(path: Path) -> str | None:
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


def write_draft(work: Path, entries: list[Entry], **more: Any) -> Path:
    journal = {"version": VERSION, "files": [entry._asdict() for entry in entries], **more}
    (work / DRAFT).write_text(json.dumps(journal), "utf-8")
    return work / DRAFT


def _read_entries(work: Path) -> list[Entry]:
    with suppress(ValueError, KeyError, TypeError):
        journal = json.loads((work / JOURNAL).read_bytes())
        entries = [Entry(file["name"], file["old"], file["new"]) for file in journal["files"]]
        if journal["version"] in (1, VERSION) and all(is_plain_name(entry.name) for entry in entries):
            return entries
    raise FileError(f"{work} holds an interrupted write whose journal this version of graphopt cannot read")


def _is_waiting(work: Path, entry: Entry) -> bool:
    if entry.new is None:
        return os.path.lexists(work.parent / entry.name) and not os.path.lexists(work / "old" / entry.name)
    return (work / "staged" / entry.name).exists()


def _keep(target: Path, kept: Path) -> None:
    """Give a file that is about to be replaced a second name. By a link if we can, so that the first never lapses."""
    if sys.platform != "win32":  # which would link a file that is in use, and then not let us delete the link
        with suppress(OSError, NotImplementedError):
            os.link(target, kept, follow_symlinks=False)
            return
    rename(target, kept)


def _apply(work: Path, entry: Entry, may_be_undone: bool) -> None:
    target, kept = work.parent / entry.name, work / "old" / entry.name
    if entry.new is None:
        kept.parent.mkdir(exist_ok=True)
        rename(target, kept)
        return
    if may_be_undone and os.path.lexists(target) and not os.path.lexists(kept):
        kept.parent.mkdir(exist_ok=True)
        _keep(target, kept)
    rename(work / "staged" / entry.name, target)


def _undo(work: Path, entries: list[Entry]) -> bool:
    """Put the old files back. False if that failed, and the journal must stay."""
    done = [entry for entry in entries if not _is_waiting(work, entry)]
    if any(entry.old and not os.path.lexists(work / "old" / entry.name) for entry in done):
        return False  # a journal of version 1 may have kept nothing
    with suppress(OSError):
        for name, _, new in reversed(entries):
            target, staged, kept = work.parent / name, work / "staged" / name, work / "old" / name
            if new and not staged.exists():
                rename(target, staged)
            if not os.path.lexists(target) and os.path.lexists(kept):
                rename(kept, target)
        return True
    return False


def _refuse_if_changed(work: Path, entry: Entry, is_waiting: bool) -> None:
    found = signature(work.parent / entry.name)
    set_aside = is_waiting and found is None and os.path.lexists(work / "old" / entry.name)
    if found != (entry.old if is_waiting else entry.new) and not set_aside:
        raise FileError(
            f"{work.parent / entry.name} changed after a write to it was interrupted. The rest of that write is in "
            f"{work / 'staged'}: take what you need from there, then delete {work}"
        )


def finish(work: Path) -> FileError | None:
    """Do the journal's renames. If one fails, undo them all and return why. The caller holds the commit lock.

    That failure matters only to the writer: the files are whole either way.
    """
    entries = _read_entries(work)
    waiting = [entry for entry in entries if _is_waiting(work, entry)]
    for entry in entries:
        _refuse_if_changed(work, entry, entry in waiting)
    failure = None
    for entry in waiting:
        try:
            _apply(work, entry, may_be_undone=entry != waiting[-1])  # nothing can fail after the last
        except OSError as error:
            fault = f"cannot write {work.parent / entry.name}: {cause_of(error)}"
            if not _undo(work, entries):
                raise FileError(f"{fault}. The write is half done; the next graphopt command finishes it") from error
            failure = FileError(f"{fault}. Nothing was changed")
            failure.__cause__ = error
            break
    if any(entry.old for entry in entries):
        sync_folder(work.parent)
    (work / JOURNAL).unlink()
    if failure:
        with suppress(FileNotFoundError):
            sync_folder(work)  # or a power cut could bring the journal back without its files
    return failure


def _work_folders(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder)
    except OSError:  # the caller will meet the cause, and can say more of it
        return []
    found = (folder / name for name in names if name.endswith(_WORK_SUFFIX) and name.startswith("."))
    return [work for work in found if work.name != _WORK_SUFFIX and not _holds_a_link(work)]


def unfinished_writes(*paths: Path) -> list[Path]:
    """The work folders whose journals name one of these files, which are all in one folder."""
    names, own = {path.name for path in paths}, work_folder(paths[0])

    def concerns_them(work: Path) -> bool:
        with suppress(FileError, OSError):  # another write's damaged journal is no reason to stop this one
            return work == own or any(entry.name in names for entry in _read_entries(work))
        return False

    return [work for work in _work_folders(own.parent) if os.path.exists(work / JOURNAL) and concerns_them(work)]


def finish_writes_of(path: Path) -> None:
    """Waits for a live writer's renames."""
    if unfinished_writes(path):
        with commit_lock(path.parent):
            for work in unfinished_writes(path):
                finish(work)


def _followed_write_happened(work: Path) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        follows = json.loads((work / PENDING).read_bytes())["follows"]
        leader = work.parent / follows["path"]
        finish_writes_of(leader)
        return bool(signature(leader) == follows["new"])
    return False


def settle(work: Path) -> None:
    """Decide a pending write, and clear away what no journal needs. The caller holds the work folder's lock."""
    if (work / PENDING).exists() and _followed_write_happened(work):
        with commit_lock(work.parent):
            rename(work / PENDING, work / JOURNAL)
            if failure := finish(work):
                raise failure
    if not (work / JOURNAL).exists():
        for name in (DRAFT, PENDING):
            (work / name).unlink(missing_ok=True)
        discard(work / "staged")
        with suppress(OSError):  # Windows may let a file that is in use be moved, but not deleted
            discard(work / "old")


def recover(path: Path) -> None:
    """Finish any interrupted write that includes `path`, and clear away what killed writers left in its folder."""
    with file_errors("finish the interrupted write of", path):
        finish_writes_of(path)
    # Only litter is at stake, and reading must work in a folder that we may not change.
    for work in _work_folders(path.parent):
        with suppress(OSError, FileError), locked_folder(work, wait=False) as is_abandoned:
            if is_abandoned:
                settle(work)
    if os.path.lexists(path.parent / _COMMIT_LOCK):
        with suppress(OSError), locked_file(path.parent / _COMMIT_LOCK, wait=False):
            pass  # letting go of the lock removes its file
