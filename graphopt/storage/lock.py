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


def _try_lock(path: Path, held: ExitStack) -> bool:
    path.parent.mkdir(exist_ok=True)
    # The file or its folder is gone if the last holder has just left.
    with suppress(FileNotFoundError), ExitStack() as attempt:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        attempt.callback(os.close, descriptor)
        with suppress(BlockingIOError, PermissionError):
            _take(descriptor)
            # A lock on a file that its last holder has unlinked keeps nobody out.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                held.push(attempt.pop_all())
                return True
    return False


@contextmanager
def locked_folder(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Create `folder` and have it to ourselves; yields False if it is taken and we may not wait.

    The folder is removed afterwards, unless something was left in it.
    """
    path = folder / "lock"
    with ExitStack() as held:
        while not _try_lock(path, held):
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
                folder.rmdir()
