"""A lock between processes that the operating system drops when its holder dies."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            if error.errno:
                raise
            raise BlockingIOError from error  # Wine gives no reason when the lock is taken
else:
    import fcntl

    def _take(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _open(path: Path) -> int:
    no_links = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | no_links, 0o666)
    except PermissionError:
        if not os.access(path.parent, os.W_OK):
            raise
        return os.open(path, os.O_RDONLY | no_links)  # it is another user's, and can be locked all the same


def _try_lock(path: Path, held: ExitStack) -> bool:
    # The file or its folder is gone if the last holder has just left.
    with suppress(FileNotFoundError), ExitStack() as attempt:
        descriptor = _open(path)
        attempt.callback(os.close, descriptor)
        with suppress(BlockingIOError, PermissionError):
            _take(descriptor)
            # A lock on a file that its last holder has unlinked keeps nobody out.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                held.push(attempt.pop_all())
                return True
    return False


@contextmanager
def locked_file(path: Path, *, wait: bool) -> Iterator[bool]:
    """Create the file `path` and have it to ourselves; yields False if it is taken and we may not wait.

    Its folder is made if it is missing. The file is removed afterwards.
    """
    with ExitStack() as held:
        while True:
            if not path.parent.is_dir():
                with suppress(FileExistsError):
                    path.parent.mkdir()
            if _try_lock(path, held):
                break
            if not wait:
                yield False
                return
            time.sleep(0.02)
        try:
            yield True
        finally:
            # POSIX must unlink before it unlocks; Windows cannot unlink an open file.
            if sys.platform == "win32":
                held.close()
            with suppress(OSError):
                path.unlink()


@contextmanager
def locked_folder(folder: Path, *, wait: bool) -> Iterator[bool]:
    """The same for a folder. It is removed afterwards, unless something was left in it."""
    is_ours = False
    try:
        with locked_file(folder / "lock", wait=wait) as is_ours:
            yield is_ours
    finally:
        with suppress(OSError):
            if is_ours:
                folder.rmdir()
