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
            stack.callback(shutil.rmtree, folder, ignore_errors=True)  # on Windows the runtime may still hold a file
            stack.enter_context(locked_folder(folder, wait=True))
        yield folder


def clear_abandoned_folders() -> None:
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            if folder.is_symlink() or (sys.platform != "win32" and folder.stat().st_uid != os.getuid()):
                continue
            with suppress(OSError), locked_folder(folder, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(folder, ignore_errors=True)
