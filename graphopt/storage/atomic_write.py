"""Write, replace and remove several files in one folder as a unit. `journal` says how that survives a kill."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from graphopt.errors import FileError, file_errors
from graphopt.storage import journal
from graphopt.storage.journal import Entry
from graphopt.storage.lock import locked_folder
from graphopt.storage.overwrite import Objection, OverwritePolicy, no_objection
from graphopt.storage.payload import Payload
from graphopt.storage.stream import Progress, write_payloads
from graphopt.storage.sync import sync_file, sync_folder


class AtomicWrite:
    """Files on their way into the main file's folder. They wait in `staged`, under their final names."""

    def __init__(self, main: Path, policy: OverwritePolicy, progress: Progress | None) -> None:
        self._main, self._folder = main, main.parent
        self._policy = policy
        self._progress = progress
        self._work = journal.work_folder(main)
        self._written: dict[str, Objection] = {}
        self._harmful: dict[str, Objection] = {}
        self._unused: dict[str, Objection] = {}
        self._caches: list[Path] = []
        self.staged = self._work / "staged"
        # After the commit:
        self.removed: list[Path] = []
        self.kept: dict[Path, str] = {}  # the unused files that had to stay, and why

    def write(
        self, name: str, payloads: Sequence[Payload], objection: Objection, hasher: xxhash.xxh3_128 | None = None
    ) -> None:
        """Stage a file. `objection` judges the one that has its name now."""
        self._written[name] = objection
        with file_errors("write", self._folder / name):
            write_payloads(self.staged / name, payloads, self._progress, hasher)

    def remove(self, name: str, objection: Objection) -> None:
        """A file that would mislead after this write. If it may not go, the write is refused."""
        self._harmful[name] = objection

    def remove_if_possible(self, name: str, objection: Objection) -> None:
        """A file that this write leaves unused. If it may not go, it stays."""
        self._unused[name] = objection

    def remove_cache(self, path: Path) -> None:
        """A file, in any folder, that its owner makes again. So it can go first, and need not come back on failure."""
        self._caches.append(path)

    def check(self) -> None:
        """Raise FileError if a file may not be replaced. The commit checks this too, where nothing can change."""
        for name, objection in self._written.items():
            self._policy.check(self._folder / name, objection, self.staged / name)
        for name, objection in self._harmful.items():
            self._policy.check(self._folder / name, objection)

    def commit(self, *, main_first: bool) -> None:
        """Put the staged files in place: all of them, or none.

        New files go first, since nothing can depend on them yet, and removals last. `main_first` orders the main
        file among the rest.
        """
        is_synced = self._sync_staged_files()  # slow, so before other writers have to wait
        with journal.commit_lock(self._folder):
            names = [self._main.name, *self._written, *self._harmful, *self._unused]
            for work in journal.unfinished_writes(*(self._folder / name for name in names)):
                journal.finish(work)
            self.check()
            entries = self._entries(main_first)
            for cache in self._caches:
                with file_errors("delete the stale cache", cache):
                    cache.unlink(missing_ok=True)
            self._write_journal(journal.JOURNAL, entries, is_synced)
            if failure := journal.finish(self._work):
                raise failure
        self.removed = [*(self._folder / entry.name for entry in entries if entry.new is None), *self._caches]

    def follow(self, leader: Path, staged_leader: Path) -> None:
        """In place of `commit`: these files arrive if, and only if, another write brings that file to `leader`."""
        self.check()
        is_beside = leader.parent.samefile(self._folder)  # then a copy of the folder can be recovered by itself
        follows = {
            "path": leader.name if is_beside else str(leader.absolute()),
            "new": journal.signature(staged_leader),
        }
        self._write_journal(journal.PENDING, self._entries(main_first=True), self._sync_staged_files(), follows=follows)

    def _sync_staged_files(self) -> bool:
        """Fresh files risk nothing in a power cut, so they are spared the wait for the disk."""
        if not any(os.path.lexists(self._folder / name) for name in (*self._written, *self._harmful, *self._unused)):
            return False
        for name in self._written:
            sync_file(self.staged / name)
        sync_folder(self.staged)
        return True

    def _entries(self, main_first: bool) -> list[Entry]:
        removals = list(self._harmful)
        for name, objection in self._unused.items():
            if reason := self._policy.why_kept(self._folder / name, objection):
                self.kept[self._folder / name] = reason
            else:
                removals.append(name)
        entries = [
            Entry(name, self._old_signature(name), journal.signature(self.staged / name)) for name in self._written
        ]
        entries.sort(key=lambda entry: (entry.old is not None, (entry.name == self._main.name) != main_first))
        return entries + [Entry(name, old, None) for name in removals if (old := self._old_signature(name))]

    def _old_signature(self, name: str) -> str | None:
        try:
            return journal.signature(self._folder / name)
        except OSError as error:
            cause = journal.cause_of(error)
            raise FileError(f"cannot write {self._folder / name}: {cause}. Nothing was changed") from error

    def _write_journal(self, name: str, entries: list[Entry], sync: bool, **more: object) -> None:
        for written in self._written:
            self._inherit_permissions(written)
            if source := self._policy.loaded_as(self._folder / written):
                source.add_successor(self.staged / written)
        draft = journal.write_draft(self._work, entries, **more)
        if sync:
            sync_file(draft)
        journal.rename(draft, self._work / name)
        if sync:
            sync_folder(self._work)
            sync_folder(self._folder)

    def _inherit_permissions(self, name: str) -> None:
        """The weights of a private model are as private as the model."""
        template, staged = next(filter(Path.exists, (self._folder / name, self._main)), None), self.staged / name
        if template is None:
            return
        status = template.stat()
        if sys.platform != "win32":
            for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):  # only root may give a file away
                    os.chown(staged, user, group)
        # A store that links lead into is often read-only, and this file is not in it.
        staged.chmod(stat.S_IMODE(status.st_mode) | (stat.S_IWUSR if template.is_symlink() else 0))


def refuse_unwritable(main: Path) -> None:
    """As far as that can be told without trying."""
    OverwritePolicy(force=True).check(main, no_objection)
    with file_errors("write", main):
        if not main.parent.is_dir():
            raise FileError(f"cannot write {main}: the folder {main.parent} does not exist")


@contextmanager
def atomic_write(main: Path, policy: OverwritePolicy, progress: Progress | None = None) -> Iterator[AtomicWrite]:
    """Stage `main` and its companions. Without a call to `commit` or `follow`, nothing changes and nothing is left."""
    with file_errors("write", main):
        refuse_unwritable(main)
        work = journal.work_folder(main)
        try:
            journal.recover(main)
            with locked_folder(work, wait=True):
                journal.finish_writes_of(main)  # the writer that we waited for may have been killed
                journal.settle(work)
                journal.discard(work / "old")  # what lingers there must not pass for this write's
                write = AtomicWrite(main, policy, progress)
                write.staged.mkdir()
                yield write
                journal.settle(work)
        except BaseException:
            # Wherever we were stopped, even while tidying up, recovery does the right thing.
            with suppress(FileError):
                journal.recover(main)
            with suppress(OSError):
                work.rmdir()
            raise


@contextmanager
def folder_for(path: Path) -> Iterator[None]:
    """Make the folder that `path` is in. If that is new and stays empty, as after a failure, it goes again."""
    is_new = not path.parent.exists()
    with file_errors("make the folder", path.parent):
        path.parent.mkdir(exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            if is_new:
                path.parent.rmdir()
