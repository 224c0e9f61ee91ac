"""What `quantize` is asked to do, checked before any work."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from graphopt.errors import OptionError
from graphopt.graph.program import Program
from graphopt.mnn.encodings import Writable
from graphopt.mnn.version import Release
from graphopt.quantization.recipe import WIDTHS, Setting
from graphopt.quantization.search import Goal
from graphopt.quantization.weights.layers import Layer
from graphopt.quantization.weights.rounder import Results, Rounder
from graphopt.runtime.samples import Samples
from graphopt.storage.stream import Progress

Calibrator = Callable[[Program, Rounder, Mapping[Layer, Sequence[Writable]], Progress], Results]

SEARCHED_WIDTHS = (*range(2, 9), 16)


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.quantize`."""

    setting: Setting
    embedding_bits: int | Literal["keep"] | None
    skip: Sequence[str]
    recipe: str | os.PathLike[str] | None
    calibration: Samples | None
    goal: Goal
    widths: Sequence[int] = ()  # that a search may choose; by default all
    floor: Release | None = None  # if one was asked for
    calibrator: Calibrator | None = None  # in place of running the whole model on `calibration`

    @property
    def searches(self) -> bool:
        return self.goal.max_error is not None or self.goal.max_size is not None

    def __post_init__(self) -> None:
        bits, max_error, max_size = self.setting.bits, self.goal.max_error, self.goal.max_size
        goals = sum(option is not None for option in (bits, max_error, max_size))
        shapes_integers = (
            self.setting.block or self.setting.symmetric or self.setting.fp16_scales or self.calibration is not None
        )
        int8 = self.setting.int8
        goals = goals or int(int8)
        for wrong, message in [
            (int8 and self.calibration is None, "--int8 needs --calibration, to find the range of each tensor"),
            (int8 and bits not in (None, 8), "--int8 takes 8-bit weights; a recipe can give other layers other widths"),
            (
                int8 and (max_size is not None or self.widths or self.setting.block or self.setting.fp16_scales),
                "--int8 fixes the form of the weights, so it takes no --max-size, --widths, --block or --fp16-scales",
            ),
            (
                not all(isinstance(n, Integral) for n in (bits or 0, self.setting.block)),
                "--bits and --block take whole numbers",
            ),
            (self.calibrator and (int8 or self.searches), "--int8, --max-error and --max-size take no text"),
            (goals > 1, "give only one of --bits, --fp16, --fp32, --max-error and --max-size"),
            (
                not goals and self.recipe is None,
                "give one of --bits, --int8, --fp16, --fp32, --max-error, --max-size or --recipe",
            ),
            (bits not in (None, *WIDTHS), f"--bits must be from 2 to 8, not {bits}"),
            (self.setting.block < 0, "--block cannot be negative"),
            (self.embedding_bits not in (None, "keep", 4, 8, 16, 32), "--embedding-bits must be 4, 8, 16, 32 or keep"),
            (self.searches and self.calibration is None, "--max-error and --max-size need --calibration"),
            (self.widths and not self.searches, "--widths limits what --max-error and --max-size may choose"),
            (not set(self.widths) <= set(SEARCHED_WIDTHS), "--widths takes widths from 2 to 8, and 16 for float16"),
            (
                max_error is not None and not (isinstance(max_error, Real) and 0 < float(max_error) < math.inf),
                "--max-error must be a positive number",
            ),
            (
                bits in (16, 32) and shapes_integers and self.recipe is None,
                "--block, --symmetric, --fp16-scales and --calibration are for integer weights",
            ),
        ]:
            if wrong:
                raise OptionError(message)
