"""Encode layers: to the nearest value, or with error compensation where the runtime can show a layer's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.encodings import Packed, Writable
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.quantization.algorithms.gptq import Compensation, Rounded
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField
from graphopt.quantization.algorithms.nearest import Infinite, OutOfRange, encode
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.statistics import CalibrationStatistics, Outlier, Tap, gather_statistics
from graphopt.storage.stream import Progress

# Covariances are gathered for as many layers at a time as fit in this. Each such group runs all the samples again.
COVARIANCE_BYTES = 512 << 20
# A run holds the inputs of all the layers of its group. A very deep model has larger groups, not ever more of them.
_INPUTS_PER_GROUP, _GROUPS_OF_A_DEEP_MODEL = 48, 8
# Factorizing takes six times the covariance, which at this many weights to a row is 3.6 GB.
_LONGEST_ROW = 12288

Results = dict[Layer, dict[Writable, Rounded | OutOfRange]]


class Rounder:
    def __init__(self, program: Program, progress: Progress) -> None:
        self._program, self._progress = program, progress
        self._done = self._total = 0
        self.outliers: dict[int, Outlier] = {}  # among the samples

    def round_plainly(self, wanted: Mapping[Layer, Sequence[Writable]]) -> Results:
        """Each layer in each of its encodings."""
        self._total = sum(layer.values.size for layer in wanted)
        return {layer: self.round(layer, encodings, None, may_clip=False) for layer, encodings in wanted.items()}

    def round_for(self, wanted: Mapping[Layer, Sequence[Writable]], model: Runnable, samples: SampleSet) -> Results:
        """The same, so as to do the least harm on these samples."""
        self._total = sum(layer.values.size for layer in wanted)
        results: Results = {}
        taps: dict[Tap, list[Layer]] = {}
        for layer, encodings in wanted.items():
            if any(isinstance(encoding, Packed) for encoding in encodings) and (tap := self._tap(layer)):
                taps.setdefault(tap, []).append(layer)
            else:
                results[layer] = self.round(layer, encodings, None, may_clip=True)
        groups = _in_groups(taps) if taps else []
        for number, group in enumerate(groups, 1):
            moments = self._moments(model, group, samples, f"Calibrating, part {number} of {len(groups)}")
            for tap, compensation in _factorized(moments):
                results |= {layer: self.round(layer, wanted[layer], compensation, may_clip=True) for layer in taps[tap]}
        return {layer: results[layer] for layer in wanted}

    def nearest(self, layer: Layer, encoding: Writable, *, may_clip: bool = False) -> Rounded | OutOfRange:
        try:
            encoded = encode(layer.values, layer.rows, encoding, self._program.spill, may_clip=may_clip)
        except OutOfRange as error:
            return error
        except UnsupportedError as error:
            if isinstance(error, Infinite) and layer.role != "convolution":  # as an attention mask is
                return OutOfRange(str(error))
            raise UnsupportedError(f"{self._program.name}: cannot quantize '{layer.name}': {error}") from error
        return Rounded(encoded, None, encoded.error**2)

    def round(
        self, layer: Layer, encodings: Sequence[Writable], compensation: Compensation | None, may_clip: bool
    ) -> dict[Writable, Rounded | OutOfRange]:
        results: dict[Writable, Rounded | OutOfRange] = {}
        packed = [encoding for encoding in encodings if isinstance(encoding, Packed)]
        if compensation:
            try:
                rounded = compensation.round(layer.values, layer.rows, packed, self._program.spill)
                results |= zip(packed, rounded, strict=True)
            except UnsupportedError:
                may_clip = False  # the plain way meets the same weights, and says what is wrong with them
        for encoding in encodings:
            if encoding not in results:
                # A table's rare rows count as much as its common ones, so at 8 bits none of them is clipped.
                results[encoding] = self.nearest(layer, encoding, may_clip=may_clip and encoding.bits < 8)
        self._done += layer.values.size
        if self._total:
            self._progress("Quantizing", self._done, self._total)
        return results

    def _tap(self, layer: Layer) -> Tap | None:
        """A subgraph's tensors cannot be read, and rounding for one use would harm weights that are also a table."""
        weights = Weights.of(layer.op)
        if weights is None or layer.place.graph or layer.op.type not in CONVOLUTIONS or layer.feeds_the_llm_engine:
            return None
        field = ReceptiveField.of(weights) if layer.values.size // layer.shape[0] <= _LONGEST_ROW else None
        return field and Tap(self._program.graphs[0].input(layer.op).name, field)

    def _moments(self, model: Runnable, taps: list[Tap], samples: SampleSet, label: str) -> dict[Tap, Moments]:
        def statistics() -> CalibrationStatistics:
            return gather_statistics(
                model, taps, samples, self.outliers, lambda done: self._progress(label, done, len(samples))
            )

        found = statistics()
        # Only all the samples together show which stand out. That is rare, so they are then simply run again.
        known = self.outliers
        if new := {n: o for n, o in found.outliers().items() if n not in known or 10 * o.weight < known[n].weight}:
            found.moments.clear()
            self.outliers |= new
            found = statistics()
        return found.moments


def _factorized(moments: dict[Tap, Moments]) -> Iterator[tuple[Tap, Compensation | None]]:
    """Each is made while the one before it is used, since rounding column by column keeps only one core busy."""

    def factorize(tap: Tap) -> tuple[Tap, Compensation | None]:
        own = moments.pop(tap)
        try:
            return tap, None if own.is_empty else Compensation(own)
        except np.linalg.LinAlgError:  # inputs so large that their squares overflow
            return tap, None

    first, *rest = moments
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(factorize, first)
        for tap in rest:
            ready, upcoming = upcoming.result(), pool.submit(factorize, tap)
            yield ready
        yield upcoming.result()


def _in_groups(taps: Mapping[Tap, list[Layer]]) -> list[list[Tap]]:
    groups: list[list[Tap]] = [[]]
    used, most = 0, max(_INPUTS_PER_GROUP, math.ceil(len(taps) / _GROUPS_OF_A_DEEP_MODEL))
    for tap, (layer, *_) in taps.items():
        row = layer.values.size // layer.shape[0]
        nbytes = 4 * row * (row + 1024) * (layer.shape[0] if tap.field.depthwise else 1)
        if groups[-1] and (used + nbytes > COVARIANCE_BYTES or len(groups[-1]) == most):
            groups.append([])
            used = 0
        groups[-1].append(tap)
        used += nbytes
    return groups
