"""Find the samples in a folder, and count the files that are not used."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from graphopt.errors import file_errors

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".jxl", ".png", ".apng", ".bmp", ".gif", ".webp", ".tga"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
}
_KINDS_NAMED = 5


class SampleFiles(NamedTuple):
    used: list[Path]
    are_images: bool
    unused: Sequence[Path] = ()

    def describe_unused(self) -> str:
        """Such as "3 file(s) that were not read: 2 .heic, 1 .txt"."""
        kinds = Counter(file.suffix.lower() or "without a suffix" for file in self.unused)
        counts = [f"{count:,} {kind}" for kind, count in kinds.most_common(_KINDS_NAMED)]
        counts += ["and others"] * (len(kinds) > _KINDS_NAMED)
        advice = "; save HEIC images as JPEG or PNG to use them" if kinds.keys() & {".heic", ".heif"} else ""
        return f"{len(self.unused):,} file(s) that were not read: {', '.join(counts)}{advice}"


def sample_files(path: Path) -> SampleFiles:
    """The .npz files or the images, at any depth. Images win only if no .npz file is in the folder itself."""
    with file_errors("read", path):
        if not path.is_dir():
            return SampleFiles([path], path.suffix.lower() in _IMAGE_SUFFIXES)
    files = list(_files_in(path, set()))
    arrays = [file for file in files if file.suffix.lower() == ".npz"]
    images = [] if any(file.parent == path for file in arrays) else _readable_images(files)
    used = images or arrays
    return SampleFiles(used, bool(images), sorted(set(files) - set(used)))


def _files_in(folder: Path, visited: set[str]) -> Iterator[Path]:
    """Links are followed, to each folder once. Hidden names are left out, such as the ._NAME files of macOS."""
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    with file_errors("read", folder):
        entries = [(entry, entry.is_dir()) for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
    for entry, is_folder in entries:
        yield from _files_in(entry, visited) if is_folder else [entry]


def _readable_images(files: Sequence[Path]) -> list[Path]:
    from PIL import Image

    suffixes = _IMAGE_SUFFIXES & Image.registered_extensions().keys()  # some formats need a plug-in
    return [file for file in files if file.suffix.lower() in suffixes]
