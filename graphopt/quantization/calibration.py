"""Stage 2: run the model on samples, to learn how the rounding errors of each layer can cancel."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from graphopt.errors import OptionError
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.interface import interface_of
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.quantization.algorithms.gptq import Compensation
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField
from graphopt.quantization.plan import Plan
from graphopt.quantization.statistics import CalibrationStatistics, Outlier, Tap, gather_statistics
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.storage.stream import Progress

# Covariances are gathered for as many layers at a time as fit in this. Each such group runs all the samples again.
COVARIANCE_BYTES = 512 << 20
# A run holds the inputs of all the layers of its group. A very deep model has larger groups, not ever more of them.
_INPUTS_PER_GROUP, _GROUPS_OF_A_DEEP_MODEL = 48, 8
# Factorizing takes six times the covariance, which at this many weights to a row is 3.6 GB.
_LONGEST_ROW = 12288
# A search holds out a third of the samples, up to this many. Two in three of those choose, and the rest measure.
_MAX_HELD_OUT = 24

Compensations = Iterator[tuple[Layer, Compensation | None]]
"""For each layer of `Plan.encodings`. They are large, so each is made only when the rounding asks for it."""

Calibrator = Callable[[Plan, Progress], Compensations]
"""Another way to do this stage, such as on text for a language model."""


@dataclass
class CalibrationSet:
    """The samples, split by their use. All samples enter here, wherever they come from."""

    samples: SampleSet  # that the weights are rounded for
    choosing: list[Arrays]  # by which a search chooses
    unseen: list[Arrays]  # that only measure what the search found
    sample_notes: list[str]
    outliers: dict[int, Outlier] = field(default_factory=dict)  # among `samples`; calibration finds them

    @classmethod
    def of(cls, given: Samples, plan: Plan) -> Self:
        samples = SampleSet(given, interface_of(plan.program.document.net).inputs)
        count, notes, searches = len(samples), list(samples.notes), plan.options.searches
        if searches and count < 3:
            raise OptionError(f"a search needs at least 3 calibration samples, to hold some out; there are {count}")
        for _ in samples:  # a bad sample should not show only after minutes of work
            pass
        samples.refuse_one_value()
        kept = count - min(max(2, count // 3), _MAX_HELD_OUT) if searches else count
        # Neighboring samples tend to be alike, so both parts draw on all that were held out.
        choosing = list(samples[kept:])
        unseen = choosing[::-3]
        del choosing[::-3]
        return cls(samples[:kept], choosing, unseen, notes)

    @property
    def notes(self) -> list[str]:
        return self.sample_notes + [
            f"{self.samples.names[number]} is far larger than the other samples, reaching {outlier.peak:.3g} in "
            f"'{outlier.tensor}'; it was scaled down to count as one of them"
            for number, outlier in self.outliers.items()
        ]


def calibrate(plan: Plan, model: Runnable, data: CalibrationSet, progress: Progress) -> Compensations:
    """`model` is a snapshot of the plan's program."""
    taps: dict[Tap, list[Layer]] = {}
    for layer, encodings in plan.encodings.items():
        if any(isinstance(encoding, BitPacked) for encoding in encodings) and (tap := _tap(plan, layer)):
            taps.setdefault(tap, []).append(layer)
        else:
            yield layer, None
    groups = _in_groups(taps)
    for number, group in enumerate(groups, 1):
        moments = _moments(model, group, data, progress, f"Calibrating, part {number} of {len(groups)}")
        for tap, compensation in _factorized(moments):
            yield from ((layer, compensation) for layer in taps[tap])


def _tap(plan: Plan, layer: Layer) -> Tap | None:
    """A subgraph's tensors cannot be read, and rounding for one use would harm weights that also embed tokens."""
    weights = Weights.of(layer.op)
    if weights is None or layer.place.graph or layer.op.type not in CONVOLUTIONS or layer.feeds_the_llm_engine:
        return None
    window = ReceptiveField.of(weights) if layer.row_length <= _LONGEST_ROW else None
    return window and Tap(plan.program.graphs[0].input(layer.op).name, window)


def _in_groups(taps: Mapping[Tap, list[Layer]]) -> list[list[Tap]]:
    groups: list[list[Tap]] = []
    used, most = 0, max(_INPUTS_PER_GROUP, math.ceil(len(taps) / _GROUPS_OF_A_DEEP_MODEL))
    for tap, (layer, *_) in taps.items():
        nbytes = 4 * layer.row_length * (layer.row_length + 1024) * (layer.rows if tap.field.depthwise else 1)
        if not groups or used + nbytes > COVARIANCE_BYTES or len(groups[-1]) == most:
            groups.append([])
            used = 0
        groups[-1].append(tap)
        used += nbytes
    return groups


def _moments(
    model: Runnable, taps: list[Tap], data: CalibrationSet, progress: Progress, label: str
) -> dict[Tap, Moments]:
    samples, known = data.samples, data.outliers

    def statistics() -> CalibrationStatistics:
        return gather_statistics(model, taps, samples, known, lambda done: progress(label, done, len(samples)))

    found = statistics()
    # Only all the samples together show which stand out. That is rare, so they are then simply run again.
    if new := {n: o for n, o in found.outliers().items() if n not in known or 10 * o.weight < known[n].weight}:
        found.moments.clear()
        known.update(new)
        found = statistics()
    return found.moments


def _factorized(moments: dict[Tap, Moments]) -> Iterator[tuple[Tap, Compensation | None]]:
    """Each is made while the one before it is used, since rounding column by column keeps only one core busy."""

    def factorize(tap: Tap) -> tuple[Tap, Compensation | None]:
        own = moments.pop(tap)
        try:
            return tap, None if own.is_empty else Compensation(own.finish())
        except np.linalg.LinAlgError:  # inputs so large that their squares overflow
            return tap, None

    first, *rest = moments
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(factorize, first)
        for tap in rest:
            ready, upcoming = upcoming.result(), pool.submit(factorize, tap)
            yield ready
        yield upcoming.result()
