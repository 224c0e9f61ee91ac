"""What a model's tensors hold on the calibration samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.quant.moments import Moments, ReceptiveField
from graphopt.runtime.metrics import sum_of_squares
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import Target

# A sample whose values are ten times the usual size would count as a hundred others.
_OUTLYING_ENERGY = 100


class Tap(NamedTuple):
    """A tensor, and how some layers look at it."""

    tensor: str
    field: ReceptiveField


class Spread(NamedTuple):
    """Of one tensor on one sample."""

    low: float
    high: float
    energy: float  # the mean square


class Outlier(NamedTuple):
    tensor: str  # where it stands out most
    peak: float
    weight: float  # at which it counts as one usual sample


@dataclass(frozen=True)
class CalibrationStatistics:
    spreads: dict[str, list[Spread]]  # for each tensor, on each sample
    moments: dict[Tap, Moments]

    def outliers(self) -> dict[int, Outlier]:
        """The samples, by number, that would drown the others."""
        found: dict[int, Outlier] = {}
        for tensor, spreads in self.spreads.items():
            energies = sorted(spread.energy for spread in spreads if spread.energy)
            for number, (low, high, energy) in enumerate(spreads):
                weight = energies[(len(energies) - 1) // 2] / energy if energy else 1
                if weight < (found[number].weight if number in found else 1 / _OUTLYING_ENERGY):
                    found[number] = Outlier(tensor, max(-low, high), weight)
        return found


def gather_statistics(
    model: Runnable,
    taps: Sequence[Tap],
    samples: SampleSet,
    outliers: Mapping[int, Outlier],
    progress: Callable[[int], None],
) -> CalibrationStatistics:
    """Run the model once on each sample."""
    statistics = CalibrationStatistics({tap.tensor: [] for tap in taps}, {tap: Moments(tap.field) for tap in taps})
    given = {port.name: port.layout for port in model.inputs}
    with Runtime() as runtime, np.errstate(all="ignore"):
        inner = [name for name in statistics.spreads if name not in given]
        runtime.load(model.giving(inner or model.outputs).on(Target(threads=2)))
        for number, sample in enumerate(samples):
            outputs = runtime.run(sample)
            seen, layouts = outputs | sample, outputs.layouts | given
            for name, spreads in statistics.spreads.items():
                x = seen[name]
                spreads.append(
                    Spread(float(x.min()), float(x.max()), sum_of_squares(x) / x.size) if x.size else Spread(0, 0, 0)
                )
                if not np.isfinite(spreads[-1]).all():
                    where = f"on {samples.names[number]}, the tensor '{name}'"
                    raise UnsupportedError(f"{model.name}: {where} holds NaN or infinity")
            for (name, _), moments in statistics.moments.items():
                if (x := seen[name]).size:
                    weight = outliers[number].weight if number in outliers else 1
                    moments.add(np.moveaxis(x, -1, 1) if layouts[name] == "NHWC" else x, weight)
            progress(number + 1)
    return statistics
