"""Temporary folders. Each is locked while in use, so the next run can tell those that a killed one left."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphopt.errors import file_errors
from graphopt.storage.lock import locked_folder

_PREFIX = "graphopt-work-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    clear_abandoned_folders()
    with ExitStack() as stack:
        with file_errors("write to", "the temporary folder"):
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            # Until it is locked, another process may take it for abandoned and remove it. Locking makes it anew.
            stack.enter_context(locked_folder(folder, wait=True))
            folder.chmod(0o700)
        stack.callback(_empty, folder)
        yield folder


def clear_abandoned_folders() -> None:
    with suppress(OSError):
        for folder in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
            with suppress(OSError):
                if folder.is_symlink() or (sys.platform != "win32" and folder.stat().st_uid != os.getuid()):
                    continue
                with locked_folder(folder, wait=False) as is_abandoned:
                    if is_abandoned:
                        _empty(folder)


def _empty(folder: Path) -> None:
    """Of all but the lock, which goes with the folder when it is released. Without its file it keeps nobody out."""
    with suppress(OSError):
        for entry in list(folder.iterdir()):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != "lock":
                with suppress(OSError):  # on Windows the runtime may still hold a file
                    entry.unlink()
