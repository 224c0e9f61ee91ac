"""How pixels become a model's input. NumPy is imported late, since `Verify` holds these settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, Self

from graphopt.errors import OptionError

if TYPE_CHECKING:
    from graphopt.mnn.interface import Port
    from graphopt.mnn.values import Array

_CHANNELS = 1, 3, 4
_USUAL_SCALES = (
    "--std 255 for 0 to 1; --mean 127.5 --std 127.5 for -1 to 1; "
    "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 for ImageNet; or --mean 0 --std 1 for 0 to 255"
)

Numbers = float | Sequence[float] | str | None
"""One for all channels, or one for each, perhaps as text with commas."""


def _numbers(given: Numbers, flag: str, default: float) -> tuple[float, ...]:
    if given is None:
        return (default,)
    items = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
    try:
        numbers = (float(items),) if isinstance(items, Real | float | int) else tuple(map(float, items))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in _CHANNELS or not all(map(math.isfinite, numbers)):
        raise OptionError(f"{flag} takes one number, or one for each channel such as 123.7,116.3,103.5; not {given!r}")
    return numbers


class ImageInput(NamedTuple):
    """The input of a model that takes pictures. A length that is open is 0 or less."""

    leading: tuple[int, ...]  # the batch, if it has that axis
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, port: Port, shape: Sequence[int] | None = None) -> Self:
        dims = tuple(shape or port.dims or ())
        if len(dims) in (3, 4):
            *leading, first, middle, last = dims
            is_first = first in _CHANNELS and (last not in _CHANNELS or port.layout != "NHWC")
            if is_first or (last not in _CHANNELS and first <= 0 and port.layout != "NHWC"):
                return cls(tuple(leading), middle, last, first if first > 0 else 3, True)
            if last in _CHANNELS or last <= 0:
                return cls(tuple(leading), first, middle, last if last > 0 else 3, False)
        hint = "; pass --input-shape" if not dims else ""
        raise OptionError(f"the input '{port.name}' is {list(dims)}, not a picture of 1, 3 or 4 channels{hint}")

    def pixel_dims(self, alpha: bool) -> list[int]:
        return [*self.leading, self.height, self.width, 4 if alpha else self.channels]


@dataclass(frozen=True)
class Preprocessing:
    """(pixel - mean) / std, in the model's order of channels, with pixels from 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    is_scale_given: bool = field(default=False, compare=False)  # `--mean 0` changes nothing, but it is a choice

    @classmethod
    def of(cls, mean: Numbers, std: Numbers, bgr: bool) -> Self:
        is_scale_given = mean is not None or std is not None
        made = cls(_numbers(mean, "--mean", 0), _numbers(std, "--std", 1), bgr, is_scale_given)
        if min(made.std) <= 0:
            raise OptionError(f"--std must be above 0, not {min(made.std):g}")
        return made

    def __bool__(self) -> bool:
        return self != Preprocessing()

    def require_scale(self, input_name: str) -> None:
        """A model does not say what range it was trained on, and a wrong guess spoils the result without an error."""
        if not self.is_scale_given:
            raise OptionError(
                f"the input '{input_name}' takes floats, and the model does not say how to scale pixels for it; "
                f"pass the values that it was trained with, usually {_USUAL_SCALES}"
            )

    def order(self, channels: int) -> list[int]:
        """For each of the model's channels, which of R, G, B and A it is."""
        if strays := {len(self.mean), len(self.std)} - {1, channels}:
            raise OptionError(f"--mean or --std has {strays.pop()} numbers, for an input of {channels} channel(s)")
        if self.bgr and channels == 1:
            raise OptionError("--bgr means nothing for an input of one channel")
        return [2, 1, 0, 3][:channels] if self.bgr else list(range(channels))

    def apply(self, pixels: Array, picture: ImageInput) -> Array:
        """From pixels with their channels last."""
        import numpy as np

        values = (pixels[..., self.order(picture.channels)] - np.array(self.mean)) / np.array(self.std)
        return np.ascontiguousarray(np.moveaxis(values, -1, -3) if picture.channels_first else values, np.float32)
