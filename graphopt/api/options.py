"""The keyword arguments that several functions share. Each means what the command's option of that name does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from graphopt.external.reader import LoadOptions, PathLike
from graphopt.runtime.options import Verify
from graphopt.runtime.preprocessing import Numbers
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.runtime.samples import Samples


class SaveOptions(TypedDict, total=False):
    external: bool | None
    min_elements: int | None
    align: int
    verify: bool | Verify
    force: bool
    progress: Progress | None


class FileOptions(LoadOptions, SaveOptions, total=False):
    """For a function that loads and saves."""


class QuantizeOptions(TypedDict, total=False):
    int8: bool
    fp16: bool
    fp32: bool
    block: int
    symmetric: bool
    fp16_scales: bool
    embedding_bits: int | Literal["keep"] | None
    skip: Sequence[str]
    recipe: PathLike | None
    calibration: Samples | None
    max_error: float | None
    max_size: int | str | None
    widths: Iterable[int] | str
    save_recipe: PathLike | None


class PictureOptions(TypedDict, total=False):
    mean: Numbers
    std: Numbers
    bgr: bool
    fit: str | None


def take(options: Any, kind: type) -> dict[str, Any]:
    """Remove those of one kind from `options`, and return them."""
    return {name: options.pop(name) for name in kind.__annotations__ if name in options}
