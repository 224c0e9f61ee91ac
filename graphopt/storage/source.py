"""A file that payloads point into."""

import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import xxhash

from graphopt.errors import FileError, GraphoptError, file_errors

# Small enough to stay in the processor's cache between the read, the hash and the write.
CHUNK = 1 << 20


def _identity(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class SourceFile:
    """A file as it was when it was opened. Reading fails, rather than misleads, once it has changed.

    The file is held open, so its bytes outlive a rename over it. After `release` each read opens it anew.
    On Windows it is released at once, since holding it would keep everyone, us included, from replacing it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.absolute = path.absolute()
        self._successors: set[tuple[int, int, int, int]] = set()
        self._lock = threading.RLock()
        self._readers = 0
        self._expected: tuple[str, GraphoptError] | None = None
        self._checking_elsewhere = False
        with file_errors("read", path):
            # Opening a named pipe would wait for a writer.
            if not stat.S_ISREG(path.stat().st_mode):
                raise FileError(f"cannot read {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
            self._held = FileIO(path)
        self.release = weakref.finalize(self, self._held.close)
        self._identity = _identity(os.fstat(self._held.fileno()))
        self.size = self._identity[2]
        if sys.platform == "win32":
            self.release()

    def is_at(self, path: Path) -> bool:
        """Whether `path` leads to this very file, unchanged."""
        return path.exists() and _identity(path.stat()) == self._identity

    def add_successor(self, path: Path) -> None:
        """The file at `path` was made from this one, and is about to take its name."""
        self._successors.add(_identity(path.stat()))

    def was_changed_by_another(self) -> bool:
        """Whether its name now leads to a file that is neither this one nor a successor."""
        return self.absolute.exists() and _identity(self.absolute.stat()) not in {self._identity, *self._successors}

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        """Always the same object, so that one who keeps it, as a ZipFile does, can use it in a later block."""
        with file_errors("read", self.path):
            with self._lock:
                if self._held.closed:
                    FileIO.__init__(self._held, self.absolute)
                self._readers += 1
            try:
                yield self._held
                if _identity(os.fstat(self._held.fileno())) != self._identity:
                    raise self._changed()
            finally:
                with self._lock:
                    self._readers -= 1
                    if not self._readers and not self.release.alive:
                        self._held.close()

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if not self._checking_elsewhere:
            self.check_digest()
        return self._chunks(start, stop)

    def read(self, start: int, stop: int) -> bytes:
        """As `chunks`, but quicker for the many small ranges of a model."""
        if self._expected is None and self.release.alive and hasattr(os, "pread") and stop - start <= CHUNK:
            with suppress(OSError, ValueError):  # the slow way says what is wrong
                descriptor = self._held.fileno()
                data = os.pread(descriptor, stop - start, start)
                if len(data) == stop - start and _identity(os.fstat(descriptor)) == self._identity:
                    return data
        return b"".join(self.chunks(start, stop))

    def expect_digest(self, digest: str, otherwise: GraphoptError) -> None:
        """Make the first read hash the whole file, and raise `otherwise` unless it comes to `digest`."""
        self._expected = digest, otherwise

    def check_digest(self, canceled: threading.Event | None = None) -> None:
        if (expected := self._expected) is None:
            return
        hasher = xxhash.xxh3_128()
        for chunk in self._chunks(0, self.size):
            if canceled and canceled.is_set():
                return
            hasher.update(chunk)
        if hasher.hexdigest() != expected[0]:
            raise expected[1]
        self._expected = None

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        with self.opened() as file:
            while start < stop:
                if hasattr(os, "pread"):
                    chunk = os.pread(file.fileno(), min(CHUNK, stop - start), start)
                else:
                    with self._lock:
                        file.seek(start)
                        chunk = file.read(min(CHUNK, stop - start))
                if not chunk:
                    raise self._changed()
                start += len(chunk)
                yield chunk

    def _changed(self) -> FileError:
        return FileError(f"{self.path} has changed since it was loaded; load the model again")


@contextmanager
def checked_meanwhile(sources: Iterable[SourceFile]) -> Iterator[None]:
    """Check the sources' digests on another core while the block reads them. A mismatch is raised when it ends."""
    pending = [source for source in sources if source._expected]
    if not pending:
        yield
        return
    canceled = threading.Event()
    failures: list[Exception] = []

    def check() -> None:
        try:
            for source in pending:
                source.check_digest(canceled)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=check, daemon=True)
    for source in pending:
        source._checking_elsewhere = True
    thread.start()
    try:
        yield
        thread.join()
    finally:
        canceled.set()
        thread.join()
        for source in pending:
            source._checking_elsewhere = False
    if failures:
        raise failures[0]
