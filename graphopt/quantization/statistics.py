"""What a model's tensors hold on the calibration samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.mnn.values import Array
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField
from graphopt.runtime.metrics import sum_of_squares
from graphopt.runtime.observation import observe
from graphopt.runtime.process import Arrays, Outputs
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet

# A sample whose values are ten times the usual size would count as a hundred others.
_OUTLYING_ENERGY = 100


class NotFinite(UnsupportedError):
    """A tensor holds NaN or infinity on a sample."""


class Watcher(Protocol):
    def add(self, x: Array, sample: int) -> None: ...


class Tap(NamedTuple):
    """The tensors that some weights meet, and how. There are several only where layers share their weights."""

    tensors: tuple[str, ...]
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
        """The samples, by number, that would outweigh the others."""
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
    watchers: Mapping[str, Watcher] | None = None,
) -> CalibrationStatistics:
    """Run the model once on each sample. A watcher is shown its tensor on each one that is not an outlier."""
    names = [*(name for tap in taps for name in tap.tensors), *(watchers or ())]
    statistics = CalibrationStatistics(
        {name: [] for name in names}, {tap: Moments(tap.field, samples=len(samples) * len(tap.tensors)) for tap in taps}
    )
    with np.errstate(all="ignore"):
        for number, seen in enumerate(observe(model, statistics.spreads, samples)):
            for name, spreads in statistics.spreads.items():
                x = seen[name] if seen[name].size else np.zeros(1)
                spreads.append(Spread(float(x.min()), float(x.max()), sum_of_squares(x) / x.size))
                if not np.isfinite(spreads[-1]).all():
                    where = f"on {samples.names[number]}, the tensor '{name}'"
                    raise NotFinite(f"{model.name}: {where} holds NaN or infinity")
            weight = outliers[number].weight if number in outliers else 1
            for tap, moments in statistics.moments.items():
                for x in _inputs_of(tap, seen):
                    moments.add(x, weight)
            for name, watcher in (watchers or {}).items():
                if number not in outliers and seen[name].size:
                    watcher.add(seen[name], number)
            progress(number + 1)
    return statistics


def some_rows(model: Runnable, taps: Sequence[Tap], samples: Sequence[Arrays], count: int) -> dict[Tap, Array]:
    """About `count` of the rows that each tap's weights meet on these samples, as [groups, rows, values]."""
    random, each = np.random.default_rng(0), -(-count // len(samples))
    found: dict[Tap, list[Array]] = {}
    for seen in observe(model, dict.fromkeys(name for tap in taps for name in tap.tensors), samples):
        for tap in taps:
            for x in _inputs_of(tap, seen):
                found.setdefault(tap, []).append(tap.field.rows(x, random, -(-each // len(tap.tensors))))
    joined = {tap: np.concatenate(parts, axis=1) for tap, parts in found.items()}
    return {tap: rows for tap, rows in joined.items() if np.isfinite(rows).all()}


def _inputs_of(tap: Tap, seen: Outputs) -> Iterator[Array]:
    """With the channels first."""
    for name in tap.tensors:
        if (x := seen[name]).size:
            yield np.moveaxis(x, -1, 1) if seen.layouts[name] == "NHWC" else x
