"""Images as samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from graphopt.errors import OptionError, option
from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.options import PathLike, Shapes
from graphopt.runtime.preprocessing import ImageInput, Preprocessing
from graphopt.text import some

_MOST_PIXELS_UNFITTED = 1 << 22
_REMEMBERED = 256  # calibration goes through its samples several times


@dataclass(frozen=True)
class ImageSamples:
    """Image files or folders of them, and how they become samples."""

    paths: Sequence[PathLike]
    preprocessing: Preprocessing
    fit: str
    input_shapes: Shapes
    must_vary: bool


class ImageReader:
    def __init__(self, settings: ImageSamples, ports: Sequence[Port]) -> None:
        if len(ports) != 1:
            raise OptionError(
                f"images can only feed a model of one input, and this one has {len(ports)}; give .npz files"
            )
        (self._port,), self._settings = ports, settings
        if self._port.dtype != "float32" and replace(settings.preprocessing, bgr=False):
            raise OptionError(
                f"the input '{self._port.name}' takes pixels as they are; "
                f"leave out {option('mean')} and {option('std')}"
            )
        self._input = ImageInput.of(self._port, settings.input_shapes.get(self._port.name))
        if self._port.dtype == "float32":
            settings.preprocessing.require_scale(self._port.name)
        self._pixels = lru_cache(_REMEMBERED)(self._decode)

    def read(self, path: Path) -> Array:
        values = self._settings.preprocessing.apply(self._pixels(path), self._input)
        batch = [max(1, size) for size in self._input.leading]
        return np.broadcast_to(values, (*batch, *values.shape))

    def refuse_blank(self, paths: Sequence[Path]) -> None:
        """Blank images would calibrate nothing, and any two models might agree on them."""
        for path in paths:
            pixels = self._pixels(path)
            if pixels.shape[:2] == (1, 1) or (pixels != pixels[0, 0]).any():
                return
        raise OptionError(
            f"{some(self._settings.paths)}: every image is all one color (transparent parts count as white); "
            "give images like those that the model will see"
        )

    def _decode(self, path: Path) -> Array:
        from PIL import Image, ImageOps

        from graphopt.runtime.image_file import read_image

        image = read_image(path, self._input.channels)
        if (size := self._size(path, *image.size)) != image.size:
            fit = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "letterbox": ImageOps.pad}[self._settings.fit]
            # One channel at a time: Pillow would multiply by alpha, and lose the color under transparent pixels.
            bands = [fit(band, size, Image.Resampling.BILINEAR) for band in image.split()]  # type: ignore[operator]
            image = Image.merge(image.mode, bands)
        return np.asarray(image).reshape(size[1], size[0], -1)

    def _size(self, path: Path, width: int, height: int) -> tuple[int, int]:
        """A dynamic width or height follows the image's proportions."""
        sides = (self._input.width, width), (self._input.height, height)
        factor = next((wanted / own for wanted, own in sides if wanted > 0), 1)
        across, down = (wanted if wanted > 0 else max(1, round(own * factor)) for wanted, own in sides)
        if min(sides)[0] <= 0 and across * down > _MOST_PIXELS_UNFITTED:
            raise OptionError(
                f"{path} is too large to run at its own size, {width} x {height}, and the model's size is dynamic; "
                f"make the image smaller, or pass {option('input_shapes')}"
            )
        return across, down
