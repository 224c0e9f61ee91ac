"""Pictures as samples."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from graphopt.errors import FormatError, OptionError, file_errors
from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.runtime.preprocessing import Picture, Preprocessing

# Pillow reads HEIF only with a plug-in, but such a file should be an error, not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_PIXELS_UNFITTED = 1 << 22
_REMEMBERED = 256  # calibration goes through its samples several times


@dataclass(frozen=True)
class Pictures:
    """A picture or a folder of them, and how they become samples."""

    path: str | os.PathLike[str]
    preprocessing: Preprocessing
    fit: str
    input_shapes: Mapping[str, Sequence[int]]


def pictures_in(path: Path) -> list[Path]:
    """At any depth. Hidden files and folders are left out, such as the ._NAME files of macOS."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in _SUFFIXES else []
    found = []
    for folder, folders, files in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in files if not name.startswith(".")]
    return sorted(file for file in found if file.suffix.lower() in _SUFFIXES)


class PictureReader:
    def __init__(self, settings: Pictures, ports: Sequence[Port]) -> None:
        if len(ports) != 1:
            raise OptionError(f"pictures can feed a model of one input, and this has {len(ports)}; give .npz files")
        (self._port,), self._settings = ports, settings
        if self._port.dtype != "float32" and replace(settings.preprocessing, bgr=False):
            raise OptionError(f"the input '{self._port.name}' takes pixels as they are, with no --mean or --std")
        self._picture = Picture.of(self._port, settings.input_shapes.get(self._port.name))
        self._pixels = lru_cache(_REMEMBERED)(self._read)

    def sample(self, path: Path) -> dict[str, Array]:
        values = self._settings.preprocessing.apply(self._pixels(path), self._picture)
        batch = [max(1, size) for size in self._picture.leading]
        return {self._port.name: np.broadcast_to(values, (*batch, *values.shape))}

    def _read(self, path: Path) -> Array:
        from PIL import Image, ImageOps, UnidentifiedImageError

        with file_errors("read", path), path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of large pictures and odd metadata; Pillow raises if it matters
            try:
                image = ImageOps.exif_transpose(Image.open(file))
                if image.mode == "F":
                    raise ValueError("it holds floats, whose scale is unknown")
                if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255
                    image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
                image = image.convert(_MODES[self._picture.channels])
            except Image.DecompressionBombError:
                raise FormatError(f"{path} has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
            except UnidentifiedImageError:
                raise FormatError(f"{path} is damaged, or is not a kind of picture that Pillow reads") from None
            except Exception as error:  # each decoder has its own
                raise FormatError(f"{path} cannot be read as a picture: {error}") from error
        if (size := self._size(path, *image.size)) != image.size:
            fit = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "letterbox": ImageOps.pad}[self._settings.fit]
            image = fit(image, size, Image.Resampling.BILINEAR)  # type: ignore[operator]
        return np.asarray(image).reshape(size[1], size[0], -1)

    def _size(self, path: Path, width: int, height: int) -> tuple[int, int]:
        """A length that the model leaves open follows the picture's proportions."""
        sides = (self._picture.width, width), (self._picture.height, height)
        factor = next((wanted / own for wanted, own in sides if wanted > 0), 1)
        across, down = (wanted if wanted > 0 else max(1, round(own * factor)) for wanted, own in sides)
        if min(sides)[0] <= 0 and across * down > _MOST_PIXELS_UNFITTED:
            raise OptionError(f"{path} is {width} x {height}, and the model leaves its size open; pass --input-shape")
        return across, down
