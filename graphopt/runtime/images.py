"""Pictures as samples."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from graphopt.errors import OptionError
from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.runtime.preprocessing import ImageInput, Preprocessing

_MOST_PIXELS_UNFITTED = 1 << 22
_REMEMBERED = 256  # calibration goes through its samples several times


@dataclass(frozen=True)
class ImageSamples:
    """A picture or a folder of them, and how they become samples."""

    path: str | os.PathLike[str]
    preprocessing: Preprocessing
    fit: str
    input_shapes: Mapping[str, Sequence[int]]


class ImageReader:
    def __init__(self, settings: ImageSamples, ports: Sequence[Port]) -> None:
        if len(ports) != 1:
            raise OptionError(f"pictures can feed a model of one input, and this has {len(ports)}; give .npz files")
        (self._port,), self._settings = ports, settings
        if self._port.dtype != "float32" and replace(settings.preprocessing, bgr=False):
            raise OptionError(f"the input '{self._port.name}' takes pixels as they are, with no --mean or --std")
        self._picture = ImageInput.of(self._port, settings.input_shapes.get(self._port.name))
        if self._port.dtype == "float32":
            settings.preprocessing.require_scale(self._port.name)
        self._pixels = lru_cache(_REMEMBERED)(self._read)

    def sample(self, path: Path) -> dict[str, Array]:
        values = self._settings.preprocessing.apply(self._pixels(path), self._picture)
        batch = [max(1, size) for size in self._picture.leading]
        return {self._port.name: np.broadcast_to(values, (*batch, *values.shape))}

    def refuse_blank(self, paths: Sequence[Path]) -> None:
        """Blank images would calibrate nothing, and any two models might agree on them."""
        for path in paths:
            pixels = self._pixels(path)
            if pixels.shape[:2] == (1, 1) or (pixels != pixels[0, 0]).any():
                return
        raise OptionError(
            f"{self._settings.path}: every image is all one color, with transparent parts laid on white; "
            "give images like those that the model will see"
        )

    def _read(self, path: Path) -> Array:
        from PIL import Image, ImageOps

        from graphopt.runtime.image_file import read_image

        image = read_image(path, self._picture.channels)
        if (size := self._size(path, *image.size)) != image.size:
            fit = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "letterbox": ImageOps.pad}[self._settings.fit]
            # One channel at a time: Pillow would multiply by alpha, and lose the color under transparent pixels.
            bands = [fit(band, size, Image.Resampling.BILINEAR) for band in image.split()]  # type: ignore[operator]
            image = Image.merge(image.mode, bands)
        return np.asarray(image).reshape(size[1], size[0], -1)

    def _size(self, path: Path, width: int, height: int) -> tuple[int, int]:
        """A length that the model leaves open follows the picture's proportions."""
        sides = (self._picture.width, width), (self._picture.height, height)
        factor = next((wanted / own for wanted, own in sides if wanted > 0), 1)
        across, down = (wanted if wanted > 0 else max(1, round(own * factor)) for wanted, own in sides)
        if min(sides)[0] <= 0 and across * down > _MOST_PIXELS_UNFITTED:
            raise OptionError(f"{path} is {width} x {height}, and the model leaves its size open; pass --input-shape")
        return across, down
