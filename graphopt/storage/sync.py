"""Wait until a file, or a folder's list of names, would survive a power cut."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# How file systems say that they do not offer a call. A failure of the disk is none of these.
_REFUSALS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOSYS, errno.EBADF}
_REFUSALS |= {errno.EACCES, errno.EPERM}


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # where fsync stops at the drive's own cache
            import fcntl

            with _unless_refused():
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    if sys.platform != "win32":  # which cannot open a folder, and journals renames by itself
        with _unless_refused():
            sync_file(path)
