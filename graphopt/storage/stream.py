"""Write payloads to a file, a chunk at a time."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from graphopt.storage.payload import Payload
from graphopt.storage.source import CHUNK

Progress = Callable[[str, int, int], None]
"""Called during long work with what is being done, how much of it is done, and how much there is."""


class Announcement(str):
    """A label that is a whole sentence, and is to be shown at once and left standing."""


def announce(progress: Progress | None, sentence: str) -> None:
    """A callback that knows nothing of announcements sees a step that has just begun."""
    if progress:
        progress(Announcement(sentence), 0, 1)


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space first: a full disk then fails at once, and ext4 takes the bytes a quarter faster."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise


def write_payloads(
    path: Path, payloads: Sequence[Payload], progress: Progress | None = None, hasher: xxhash.xxh3_128 | None = None
) -> None:
    """Create `path` from the payloads in order. `hasher` is fed the same bytes."""
    total, label = sum(payload.nbytes for payload in payloads), f"Writing {path.name}"
    done = 0
    with open(path, "xb", buffering=CHUNK // 4) as file:
        _reserve(file.fileno(), total)
        for payload in payloads:
            for chunk in payload.chunks():
                if hasher:
                    hasher.update(chunk)
                done += file.write(chunk)
                if progress:
                    progress(label, done, total)
