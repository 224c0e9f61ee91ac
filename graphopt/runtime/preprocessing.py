"""How pixels become a model's input. NumPy is imported late, to keep start-up quick."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, Self

from graphopt.errors import OptionError, option
from graphopt.text import count

if TYPE_CHECKING:
    from graphopt.mnn.interface import Port
    from graphopt.mnn.values import Array

_CHANNELS = 1, 3, 4
# The range that a model was trained on, with its mean and std.
_USUAL_SCALES = (
    ("0 to 1", "0", "255"),
    ("-1 to 1", "127.5", "127.5"),
    ("ImageNet", "123.675,116.28,103.53", "58.395,57.12,57.375"),
    ("0 to 255", "0", "1"),
)

Numbers = float | Sequence[float] | str | None
"""One for all channels, or one for each, perhaps as text with commas."""


def _numbers(given: Numbers, keyword: str, default: float) -> tuple[float, ...]:
    if given is None:
        return (default,)
    items = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
    try:
        numbers = (float(items),) if isinstance(items, Real | float | int) else tuple(map(float, items))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in _CHANNELS or not all(map(math.isfinite, numbers)):
        raise OptionError(
            f"{option(keyword)} takes one number, or one for each channel such as 123.7,116.3,103.5; not {given!r}"
        )
    return numbers


class ImageInput(NamedTuple):
    """The input of a model that takes images. A dynamic dimension is 0 or less."""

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
        hint = f"; pass {option('input_shapes')}" if not dims else ""
        raise OptionError(f"the input '{port.name}' is {list(dims)}, not an image of 1, 3 or 4 channels{hint}")

    def pixel_dims(self, alpha: bool) -> list[int]:
        return [*self.leading, self.height, self.width, 4 if alpha else self.channels]


@dataclass(frozen=True)
class Preprocessing:
    """(pixel - mean) / std, in the model's order of channels, with pixels from 0 to 255."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    is_scale_given: bool = field(default=False, compare=False)  # a mean of 0 changes nothing, but it is a choice

    @classmethod
    def of(cls, mean: Numbers, std: Numbers, bgr: bool) -> Self:
        is_scale_given = mean is not None or std is not None
        made = cls(_numbers(mean, "mean", 0), _numbers(std, "std", 1), bgr, is_scale_given)
        if min(made.std) <= 0:
            raise OptionError(f"{option('std')} must be above 0, not {min(made.std):g}")
        return made

    def __bool__(self) -> bool:
        return self != Preprocessing()

    def require_scale(self, input_name: str) -> None:
        """A model does not say what range it was trained on, and a wrong guess spoils the result without an error."""
        if self.is_scale_given:
            return
        usual = "; ".join(f"{option('mean', mean)} {option('std', std)} for {use}" for use, mean, std in _USUAL_SCALES)
        raise OptionError(
            f"the input '{input_name}' takes floats, and the model does not say how to scale pixels for it; "
            f"pass the values that it was trained with, usually one of these: {usual}"
        )

    def order(self, channels: int) -> list[int]:
        """For each of the model's channels, which of R, G, B and A it is."""
        if strays := {len(self.mean), len(self.std)} - {1, channels}:
            raise OptionError(
                f"{option('mean')} or {option('std')} has {strays.pop()} numbers, "
                f"but the input has {count(channels, 'channel')}"
            )
        if self.bgr and channels == 1:
            raise OptionError(f"{option('bgr')} cannot be used with an input of one channel")
        return [2, 1, 0, 3][:channels] if self.bgr else list(range(channels))

    def apply(self, pixels: Array, image: ImageInput) -> Array:
        """From pixels with their channels last."""
        import numpy as np

        values = (pixels[..., self.order(image.channels)] - np.array(self.mean)) / np.array(self.std)
        return np.ascontiguousarray(np.moveaxis(values, -1, -3) if image.channels_first else values, np.float32)
