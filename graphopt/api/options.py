"""The option groups of the public functions. Those that a lower layer reads are declared there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from graphopt.errors import OptionError, option
from graphopt.mnn.version import Release
from graphopt.options import FLAG, INTEGER, PATH, SAMPLES, Kind, Options, PathLike, declare, option_group
from graphopt.runtime.options import ImageOptions, ShapeOptions, Verify

if TYPE_CHECKING:
    from graphopt.runtime.samples import Samples

MAX_ALIGN = 1 << 24
_FORCE = "Replace an existing file even if it is read-only, holds something else, or is needed by another model."


def _verify(value: Any) -> Verify | Literal[False]:
    return value if isinstance(value, Verify) else FLAG.convert(value) and Verify()


VERIFY = Kind("True, False or a Verify", _verify)


@option_group("Writing the result")
class SaveOptions(Options):
    external: bool | None = declare(
        FLAG,
        "Put the weights in a weight file. By default they are stored as the input's are.",
        off_flag="--inline",
        off_help="Put all the weights in the model file.",
    )
    min_elements: int | None = declare(
        INTEGER,
        "Keep the weights of an op inline if they have at most N elements. "
        "By default N is 1024 for a constant, Scale or LayerNorm, and 0 for the rest.",
    )
    align: int = declare(INTEGER, "Start each op's weights at a multiple of N bytes in the weight file.", default=1)
    force: bool = declare(FLAG, _FORCE, default=False)
    verify: Verify | Literal[False] = declare(
        VERIFY, "Run the result on MNN, and write it only if it matches the input.", default=False
    )

    def validate(self) -> None:
        if not 1 <= self.align <= MAX_ALIGN:
            raise OptionError(f"{option('align')} must be between 1 and {MAX_ALIGN:,}, not {self.align}")
        if self.min_elements is not None and self.min_elements < 0:
            raise OptionError(f"{option('min_elements')} cannot be negative: {self.min_elements}")


@option_group("The model")
class ModelOptions(ShapeOptions):
    min_runtime: Release | None = declare(
        Kind("an MNN release", Release.parse, str, "VERSION"), "The oldest MNN release that must run it, from 3.0.0."
    )


@option_group("Calibration")
class CalibrationOptions(ImageOptions):
    calibration: Samples | None = declare(
        SAMPLES, "Real samples: an .npz, .npy or image file, or a folder of them. For a language model, text or `self`."
    )


@option_group("The page")
class PageOptions(Options):
    html: PathLike | None = declare(PATH, "Also write a page to look at, as one HTML file.", metavar="FILE.html")
    force: bool = declare(FLAG, _FORCE, default=False)
