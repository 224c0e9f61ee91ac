"""The samples that `quantize` works with, split by their use. All enter here, whether they are real or made up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from graphopt.errors import RunError, option
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.options import Shapes
from graphopt.quantization.statistics import NotFinite, Outlier
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.runtime.synthetic import HELD_OUT, NoSamplesError, make_samples

# A third of the real samples is held out, up to this many.
_MAX_HELD_OUT = 24
# With fewer held out than this, some that calibrate are measured on too.
_ENOUGH_TO_MEASURE = 4
_MADE_UP = 24


class InputHints(NamedTuple):
    """What the user has said of the inputs, for samples that must be made up."""

    preprocessing: Preprocessing
    shapes: Shapes


@dataclass
class CalibrationSet:
    samples: SampleSet  # that the weights are rounded for
    # Each part must meet a budget by itself, which leaves a margin for the inputs to come.
    measuring: list[list[Arrays]]
    held_out: int  # how many of those, from the first part on, take no part in calibration
    made_up: str | None = None  # what they are, in words
    is_range_known: bool = True  # if not, their statistics may be far from those of real inputs
    outliers: dict[int, Outlier] = field(default_factory=dict)  # among `samples`; calibration finds them

    @classmethod
    def given(cls, given: Samples, program: Program, *, holds_out: bool = True) -> Self:
        samples = SampleSet(given, interface_of(program.document.net).inputs)
        for _ in samples:  # a bad sample should not show only after minutes of work
            pass
        samples.refuse_one_value()
        held_out = min(len(samples) // 3, _MAX_HELD_OUT) if holds_out else 0
        kept = len(samples) - held_out
        # Neighboring samples tend to be alike, so both parts draw on all that are held out.
        parts = [list(samples[kept::2]), list(samples[kept + 1 :: 2])]
        if held_out < _ENOUGH_TO_MEASURE:
            parts.append(list(samples[: min(kept, _ENOUGH_TO_MEASURE)]))
        return cls(samples[:kept], [part for part in parts if part], held_out)

    @classmethod
    def made_up_for(cls, program: Program, hints: InputHints) -> Self:
        """Those that measure are of other kinds than those that calibrate, as real inputs will be."""
        with snapshot(program.document) as model:
            source = make_samples(model, *hints)
        samples = SampleSet(source.of_kind(0, _MADE_UP), model.inputs)
        parts = [source.of_kind(kind, HELD_OUT) for kind in (1, 2)]
        return cls(samples, parts, sum(map(len, parts)), source.description, source.is_range_known)

    @contextmanager
    def running_the_original(self) -> Iterator[None]:
        """A model that took the first made-up sample may still fail on a later one. That is no fault of the model."""
        try:
            yield
        except (RunError, NotFinite) as error:
            if not self.made_up:
                raise
            raise NoSamplesError(f"on made-up inputs, {error}; pass {option('calibration')}") from error

    @property
    def notes(self) -> list[str]:
        return self.samples.notes + [
            f"{self.samples.names[number]} is far larger than the other samples, reaching {outlier.peak:.3g} in "
            f"'{outlier.tensor}'; it was scaled down to count as one of them"
            for number, outlier in self.outliers.items()
            if not self.made_up
        ]
