"""The options that say what to run a model on, and where."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphopt.errors import OptionError, option
from graphopt.options import (
    FLAG,
    NUMBER,
    PATH,
    SAMPLES,
    SHAPES,
    TEXT,
    Kind,
    Options,
    PathLike,
    Shapes,
    declare,
    option_group,
    several,
)
from graphopt.runtime.target import BACKENDS, PRECISIONS, Target

if TYPE_CHECKING:
    from graphopt.runtime.preprocessing import Numbers, Preprocessing
    from graphopt.runtime.samples import Samples

# The relative L2 errors that verification accepts by default. docs/reference/checking.md gives the reasons.
EXACT_ERROR = 1e-3
FLOAT16_ERROR = 2e-2  # weights are stored in float16
FLOAT16_ARITHMETIC_ERROR = 5e-2
INTEGER_ERROR = 1e-1
# Samples vary, so a model that meets its target on some may be this much worse on others.
TARGET_MARGIN = 1.3
# The same for the mean KL of a language model. docs/reference/llm-quality.md gives the reasons.
EXACT_KL, FLOAT16_KL, INTEGER_KL = 1e-3, 0.05, 0.2

FITS = "stretch", "crop", "letterbox"

MetricFunction = Callable[[dict[str, Any], dict[str, Any]], float]  # of one sample's outputs; the original's first
Metric = str | MetricFunction
_METRIC_NAMES = {"l2": "relative L2", "cosine": "cosine distance", "top1": "top-1 disagreement"}


def metric_name(metric: Metric | None) -> str:
    if callable(metric):
        return f"the function {getattr(metric, '__name__', type(metric).__name__)}"
    return _METRIC_NAMES[metric or "l2"]


def cosine_distance_at(relative_l2: float) -> float:
    """1 - cosine, for an error at right angles to the output, as noise is."""
    return 1 - 1 / math.hypot(1, relative_l2)


def default_limit(metric: Metric | None, relative_l2: float) -> float:
    """What a default budget or tolerance, which is stated as a relative L2 error, comes to in another metric."""
    if metric == "cosine":
        return float(f"{cosine_distance_at(relative_l2):.2g}")
    if metric == "top1":  # only rows with a narrow lead change, and their share grows in step with the error
        return relative_l2 / 2
    return relative_l2


def relative_l2_at(metric: Metric | None, limit: float) -> float:
    """The reverse of `default_limit`, for small errors."""
    return math.sqrt(2 * limit) if metric == "cosine" else 2 * limit if metric == "top1" else limit


def _metric(value: Any) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str) or value.lower() not in _METRIC_NAMES:
        raise ValueError
    return value.lower()


def _numbers(value: Any) -> Any:
    return value if isinstance(value, str) else several(float)(value)


_PER_CHANNEL = Kind("one number, or one for each channel", _numbers, str, "R,G,B")


@option_group("Images as samples")
class ImageOptions(Options):
    mean: Numbers = declare(_PER_CHANNEL, "Subtract this from pixels of 0 to 255. One number serves all channels.")
    std: Numbers = declare(_PER_CHANNEL, "Then divide by this.")
    bgr: bool = declare(FLAG, "The model wants blue first. The mean and std are in its order.", default=False)
    fit: str | None = declare(TEXT, "How an image gets to the model's size. The default is stretch.", choices=FITS)

    @property
    def preprocessing(self) -> Preprocessing:
        from graphopt.runtime.preprocessing import Preprocessing

        return Preprocessing.of(self.mean, self.std, self.bgr)

    def validate(self) -> None:
        if self.mean is not None or self.std is not None:
            _ = self.preprocessing


@option_group("Where to run")
class TargetOptions(Options):
    python: PathLike | None = declare(
        PATH, "Run the model with this program, which acts as `python` and has NumPy and MNN.", metavar="PROGRAM"
    )
    precision: str = declare(
        TEXT,
        "high is float32, and the default. low is float16. normal is the back end's own choice.",
        default="high",
        choices=tuple(PRECISIONS),
    )
    backend: str = declare(TEXT, "The back end to run on. The default is cpu.", default="cpu", choices=tuple(BACKENDS))
    low_memory: bool = declare(FLAG, "Use MNN's low-memory mode, which computes on quantized weights.", default=False)
    timeout: float | None = declare(
        NUMBER,
        "The time for one load or one run. The default is a minute if the model has a loop, or else an hour.",
        metavar="SECONDS",
    )

    @property
    def target(self) -> Target:
        python = None if self.python is None else os.fspath(self.python)
        return Target(python, self.precision, self.backend, self.low_memory, timeout=self.timeout)

    def validate(self) -> None:
        if self.python == "":
            raise OptionError(f"{option('python')} is empty; name a program")
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise OptionError(f"{option('timeout')} must be above 0 and at most a million seconds, not {self.timeout}")


@option_group("The model")
class ShapeOptions(Options):
    input_shapes: Shapes = declare(SHAPES, "The shape of an input.", default={}, flag="--input-shape")


@option_group("The measure of error")
class MetricOptions(Options):
    metric: Metric | None = declare(
        Kind("l2, cosine or top1, or in Python a function", _metric, str, "{l2,cosine,top1}"),
        "l2 is the relative L2 error, and the default. cosine is 1 - cosine. "
        "top1 is the share of rows whose best class differs.",
    )


@option_group("Verification")
class Verify(MetricOptions, ImageOptions, TargetOptions, ShapeOptions):
    """The settings of a comparison on the runtime. The reference always runs here, in float32."""

    inputs: Samples | None = declare(
        SAMPLES, "Samples to run on: an .npz, .npy or image file, or a folder of them. By default they are made up."
    )
    tolerance: float | None = declare(
        NUMBER, "The error to accept. The default is a relative L2 of 0.001, or more after a lossy step.", metavar="T"
    )

    def validate(self) -> None:
        ImageOptions.validate(self)
        TargetOptions.validate(self)
        if self.tolerance is not None and not 0 <= self.tolerance < float("inf"):
            raise OptionError(f"{option('tolerance')} must be 0 or more, not {self.tolerance}")

    def refuse_metric_for_text(self) -> None:
        if self.metric is not None:
            raise OptionError(
                f"{option('metric')} cannot be used on text: language models are compared by KL divergence, "
                "and embedding models by their vectors"
            )
