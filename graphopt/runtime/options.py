"""How to run two models against each other."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from graphopt.errors import OptionError
from graphopt.runtime.preprocessing import Numbers, Preprocessing, checked_fit
from graphopt.runtime.target import Target

if TYPE_CHECKING:
    from graphopt.runtime.samples import Samples

# The relative L2 errors that verification accepts by default. docs/checking.md gives the reasons.
EXACT_ERROR = 1e-3
FLOAT16_ERROR = 2e-2  # weights are stored in float16
FLOAT16_ARITHMETIC_ERROR = 5e-2
INTEGER_ERROR = 1e-1


@dataclass(frozen=True, kw_only=True)
class Verify:
    """The settings of a comparison on the runtime."""

    inputs: Samples | None = None
    """An .npz keyed by input name, a picture, a folder of either, or mappings of arrays. By default, seeded noise."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shapes of seeded inputs, by name."""
    tolerance: float | None = None
    """The largest relative L2 error of any output on any sample. By default 0.001, or more after a lossy rewrite."""
    low_memory: bool = False
    """Run in MNN's low-memory mode, which computes on quantised weights directly."""
    python: str | os.PathLike[str] | None = None
    """A program that acts as `python` and has NumPy and MNN. The second model runs under it."""
    precision: str = "high"
    """The second model's: "high" is float32, "low" is float16, and "normal" is the back end's default."""
    backend: str = "cpu"
    """The second model's back end."""
    timeout: float | None = None
    """The seconds that a model may take to load, or to run one sample."""
    mean: Numbers = None
    """For pictures: the model wants (pixel - mean) / std, with pixels from 0 to 255."""
    std: Numbers = None
    bgr: bool = False
    """The model wants blue first. `mean` and `std` are in its order."""
    fit: str | None = None
    """How a picture gets to the model's size: "stretch", the default, "crop" or "letterbox"."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise OptionError(f"--tolerance must be a number from 0 up, not {self.tolerance}")
        if self.python == "":
            raise OptionError("--python is empty; name a program")
        target_of(self)
        preprocessing_of(self)
        checked_fit(self.fit)
        if isinstance(self.inputs, Iterator):  # samples are gone through more than once
            object.__setattr__(self, "inputs", list(self.inputs))


def target_of(settings: Verify) -> Target:
    python = None if settings.python is None else os.fspath(settings.python)
    precision, backend = settings.precision.lower(), settings.backend.lower()
    return Target(python, precision, backend, settings.low_memory, timeout=settings.timeout)


def preprocessing_of(settings: Verify) -> Preprocessing:
    return Preprocessing.of(settings.mean, settings.std, settings.bgr)
