"""The options of `quantize`."""

from __future__ import annotations

import operator
import re
from typing import Any, Literal

from graphopt.options import FLAG, INTEGER, NAMES, NUMBER, PATH, Kind, Options, PathLike, declare, option_group, several

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _size_in_bytes(size: Any) -> int:
    match = re.fullmatch(r"(\d[\d_]{0,30}(?:\.\d+)?(?:e\+?\d\d?)?) ?(|[kmg]i?)b?", str(size).strip().lower())
    if match is None:
        raise ValueError
    return int(float(match[1].replace("_", "")) * _UNITS[match[2]])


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


@option_group("Quantization")
class QuantizeOptions(Options):
    bits: int | None = declare(INTEGER, "Store weights as integers of 2 to 8 bits. 16 and 32 are floats.")
    int8: bool = declare(FLAG, "Compute in int8. This needs calibration samples.", default=False)
    fp16: bool = declare(FLAG, "Store weights as float16. This changes storage only, not arithmetic.", default=False)
    fp32: bool = declare(FLAG, "Store weights as float32.", default=False)
    block: int | None = declare(INTEGER, "Give every N input channels their own scale. 0 is a whole output channel.")
    symmetric: bool = declare(FLAG, "Store a scale and no offset.", default=False)
    fp16_scales: bool = declare(FLAG, "Store scales as float16. This needs MNN 3.6.", default=False)
    embedding_bits: int | Literal["keep"] | None = declare(
        Kind("4, 8, 16, 32 or keep", _embedding_bits, str, "{4,8,16,32,keep}"),
        "The bit width of embedding tables. The default is 8.",
    )
    skip: tuple[str, ...] = declare(NAMES, "Leave the layers that match as they are.", default=(), metavar="GLOB")
    recipe: PathLike | None = declare(PATH, "A file of rules for single layers.", metavar="FILE.toml")
    max_error: float | None = declare(
        NUMBER, "Find the smallest model within this relative L2 error. This needs calibration samples.", metavar="E"
    )
    max_size: int | None = declare(
        Kind("a size such as 25000000, 25MB or 24MiB", _size_in_bytes, str, "SIZE"),
        "Find the most accurate model of this size, such as 25MB. This needs calibration samples.",
    )
    widths: tuple[int, ...] = declare(
        Kind("a list of bit widths such as 4,8", _widths, str, "4,8"),
        "The bit widths that a search for an error or a size may choose from.",
        default=(),
    )
    save_recipe: PathLike | None = declare(PATH, "Also write each layer's setting as a recipe.", metavar="FILE.toml")
