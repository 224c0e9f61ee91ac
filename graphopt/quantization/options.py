"""The options of `quantize`, and which of them go together. Every command imports this, so it needs no NumPy."""

from __future__ import annotations

import math
import operator
import re
from typing import Any, Literal

from graphopt.errors import OptionError, option
from graphopt.options import FLAG, INTEGER, NAMES, PATH, Kind, PathLike, declare, option_group, several
from graphopt.runtime.options import INTEGER_ERROR, MetricOptions, default_limit

SEARCHED_BIT_WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)
BIT_WIDTHS = (*SEARCHED_BIT_WIDTHS, 32)  # 16 and 32 are floats
# The others are wrong on some GPUs, or save only disk space.
PORTABLE_BIT_WIDTHS = (4, 8, 16)
# Below this, rounding ruins most models unless it is measured.
SAFE_BITS = 8
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _size_in_bytes(size: Any) -> int:
    match = re.fullmatch(r"(\d[\d_]{0,30}(?:\.\d+)?(?:e\+?\d\d?)?) ?(|[kmg]i?)b?", str(size).strip().lower())
    if match is None:
        raise ValueError
    return int(float(match[1].replace("_", "")) * _UNITS[match[2]])


def _error_limit(limit: Any) -> float:
    """No limit is infinity, since None stands for the default."""
    return math.inf if str(limit).lower() == "none" else float(limit)


def _widths(widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, str):
        return several(operator.index)(widths)
    if not re.fullmatch(r"[, ]*[0-9]{1,3}([, ]+[0-9]{1,3})*[, ]*", widths):
        raise ValueError
    return tuple(map(int, widths.replace(",", " ").split()))


def _embedding_bits(bits: Any) -> int | str:
    if str(bits) not in ("4", "8", "16", "32", "keep"):
        raise ValueError
    return "keep" if bits == "keep" else int(bits)


@option_group("Limits on the error and the size")
class LimitOptions(MetricOptions):
    max_error: float | None = declare(
        Kind("a number, or none", _error_limit, str, "E"),
        "Widen layers until the output error is within E. The default is 0.1. `none` widens nothing. "
        "For a language model E is a KL divergence.",
    )
    max_size: int | None = declare(
        Kind("a size such as 25000000, 25MB or 24MiB", _size_in_bytes, str, "SIZE"),
        "Find the most accurate model of this size, such as 25MB.",
    )
    widths: tuple[int, ...] = declare(
        Kind("a list of bit widths such as 4,8", _widths, str, "4,8"),
        "The bit widths that a search may choose from. The default is 4,8,16.",
        default=(),
    )


@option_group("Quantization")
class QuantizeOptions(LimitOptions):
    bits: int | None = declare(INTEGER, "Store weights as integers of 2 to 8 bits. 16 and 32 are floats.")
    plain: bool = declare(FLAG, "Round to nearest at exactly that width, and run nothing.", default=False)
    int8: bool = declare(FLAG, "Compute in int8. This needs calibration samples.", default=False)
    fp16: bool = declare(FLAG, "Store weights as float16. This does not make the arithmetic float16.", default=False)
    fp32: bool = declare(FLAG, "Store weights as float32.", default=False)
    block: int | None = declare(
        INTEGER,
        "Give every N input channels their own scale. 0 is a whole output channel. "
        "The default is 64 up to 4 bits, or else 0.",
    )
    symmetric: bool = declare(FLAG, "Store a scale and no offset.", default=False)
    fp16_scales: bool = declare(FLAG, "Store scales as float16. This needs MNN 3.6.", default=False)
    embedding_bits: int | Literal["keep"] | None = declare(
        Kind("4, 8, 16, 32 or keep", _embedding_bits, str, "{4,8,16,32,keep}"),
        "The bit width of embedding tables. The default is 8.",
    )
    skip: tuple[str, ...] = declare(NAMES, "Leave the layers that match as they are.", default=(), metavar="GLOB")
    recipe: PathLike | None = declare(PATH, "A file of rules for single layers.", metavar="FILE.toml")
    save_recipe: PathLike | None = declare(PATH, "Also write each layer's setting as a recipe.", metavar="FILE.toml")

    @property
    def bit_width(self) -> int | None:
        return 16 if self.fp16 else 32 if self.fp32 else self.bits

    @property
    def has_target(self) -> bool:
        """Whether the user has named an error or a size to reach."""
        return self.max_error not in (None, math.inf) or self.max_size is not None

    @property
    def error_limit(self) -> float:
        """A size, or a recipe alone, says all that is to be chosen, so it has no limit by default."""
        if self.max_error is not None:
            return self.max_error
        has_default = not self.plain and (self.int8 or (self.bit_width or 16) <= 8)
        return default_limit(self.metric, INTEGER_ERROR) if has_default else math.inf

    @property
    def searches(self) -> bool:
        return self.error_limit < math.inf or self.max_size is not None

    def validate(self) -> None:
        if self.bits not in (None, *BIT_WIDTHS):
            raise OptionError(f"{option('bits')} must be from 2 to 8, not {self.bits}")
        if (self.block or 0) < 0:
            raise OptionError(f"{option('block')} cannot be negative")
        if self.max_error is not None and not self.max_error > 0:
            raise OptionError(f"{option('max_error')} must be a positive number, or none")
        if not set(self.widths) <= set(SEARCHED_BIT_WIDTHS):
            raise OptionError(f"{option('widths')} takes bit widths from 2 to 8, and 16 for float16")
        unplain = self._given_of("int8", "max_size", "widths", *["max_error"] * self.has_target)
        if self.plain and unplain:
            raise OptionError(f"{option('plain')} runs nothing, so it cannot be used with {unplain[0]}")
        if self.widths and not self.searches:
            raise OptionError(f"{option('widths')} is for a search, which needs a limit on the error or the size")
        limit = ["max_error"] * (self.has_target and (self.bits or 16) > 8)
        if len(targets := self._given_of("bits", "fp16", "fp32", "max_size", *limit)) > 1:
            raise OptionError(f"give only one of {' and '.join(targets)}")
        if self.int8 and self.bit_width not in (None, 8):
            raise OptionError(f"{option('int8')} takes 8-bit weights; a recipe can give single layers other bit widths")
        if self.int8 and (others := self._given_of("max_size", "widths", "block", "fp16_scales")):
            raise OptionError(f"{option('int8')} cannot be used with {others[0]}: it needs one encoding of the weights")

    def refuse_incomplete(self, has_samples: bool) -> None:
        """The checks that hold only once we are to quantize, and know whether there are calibration samples."""
        if not (self.bit_width or self.int8 or self.searches or self.recipe is not None):
            limits = ("max_error", "max_size") if self.max_error is None else ()  # `none` is no target
            targets = ", ".join(map(option, ("bits", "int8", "fp16", "fp32", *limits)))
            raise OptionError(f"give one of {targets} or {option('recipe')}")
        if not has_samples and self.int8:
            raise OptionError(f"{option('int8')} needs {option('calibration')}: real samples to run the model on")
        for_integers = self._given_of("block", "symmetric", "fp16_scales") + [option("calibration")] * has_samples
        if self.bit_width in (16, 32) and self.recipe is None and for_integers:
            raise OptionError(
                f"{for_integers[0]} is for integer weights, and cannot be used with float{self.bit_width}"
            )

    def _given_of(self, *names: str) -> list[str]:
        """As the caller would write them. A `block` of 0 asks for nothing."""
        given = self.given()
        return [option(name) for name in names if name in given and (name != "block" or self.block)]
