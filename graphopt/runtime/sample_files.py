"""Find the files that hold samples, and read those that hold arrays."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphopt.errors import FormatError, OptionError, file_errors, path_of
from graphopt.options import PathLike
from graphopt.text import count, some

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".jxl", ".png", ".apng", ".bmp", ".gif", ".webp", ".tga"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
}


class SampleFiles(NamedTuple):
    used: list[Path]
    unused: Sequence[Path] = ()

    def describe_unused(self) -> str:
        """Such as "3 files that graphopt did not read: 2 .heic, 1 .txt"."""
        kinds = Counter(file.suffix.lower() or "without a suffix" for file in self.unused)
        counts = some((f"{number:,} {kind}" for kind, number in kinds.most_common()), 5)
        advice = "; save HEIC images as JPEG or PNG to use them" if kinds.keys() & {".heic", ".heif"} else ""
        return f"{count(len(self.unused), 'file')} that graphopt did not read: {counts}{advice}"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def sample_files(given: PathLike) -> SampleFiles:
    """A file itself, or the files of one kind in a folder, at any depth.

    Images win if no .npz file is in the folder itself. An .npy file beside either kind is likely to hold labels.
    """
    path = path_of(given, "the path of the samples")
    with file_errors("read", path):
        if not path.is_dir():
            return SampleFiles([path])
    files = list(_files_in(path, set()))
    archives, arrays = ([file for file in files if file.suffix.lower() == suffix] for suffix in (".npz", ".npy"))
    images = [] if any(file.parent == path for file in archives) else _readable_images(files)
    used = images or archives or arrays
    found = SampleFiles(used, sorted(set(files) - set(used)))
    if not used:
        others = f", only {found.describe_unused()}" if files else ""
        raise OptionError(f"the folder {path} holds no .npz files, .npy files or readable images{others}")
    return found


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


def read_arrays(path: Path) -> NDArray[Any] | dict[str, NDArray[Any]]:
    """The array of an .npy file, or the arrays of an .npz file by name. Nothing is unpickled."""
    is_npy = path.suffix.lower() == ".npy"
    with file_errors("read", path), path.open("rb") as file:
        try:
            if is_npy:
                return np.lib.format.read_array(file, allow_pickle=False)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:  # zip, its compressors and NumPy each have their own; a false header, MemoryError
            kind, call = (".npy", "save(path, array)") if is_npy else (".npz", "savez(path, NAME=array)")
            raise FormatError(
                f"{path} is not an {kind} file of plain arrays ({error}); write it with numpy.{call}"
            ) from error
