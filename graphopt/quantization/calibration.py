"""Stage 2: run the model on samples, to learn how the rounding errors of each layer can cancel."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.values import Array
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.quantization.algorithms.gptq import Compensation
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField, segment_length
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.plan import Plan
from graphopt.quantization.statistics import CalibrationStatistics, Tap, gather_statistics, some_rows
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.runnable import Runnable
from graphopt.storage.stream import Progress

# Covariances are gathered for as many layers at a time as fit in this. Each such group runs all the samples again.
COVARIANCE_BYTES = 512 << 20
# A run holds the inputs of all the layers of its group. A very deep model has larger groups, not ever more of them.
_INPUTS_PER_GROUP, _GROUPS_OF_A_DEEP_MODEL = 48, 8
_HELD_OUT_ROWS = 256
# Made-up samples show only roughly how real inputs are correlated.
_DAMPING_OF_MADE_UP = 0.25

Compensations = Iterator[tuple[Layer, Compensation | None]]
"""For each layer of `Plan.encodings`. They are large, so each is made only when the rounding asks for it."""


def calibrate(plan: Plan, model: Runnable, data: CalibrationSet, progress: Progress) -> Compensations:
    """`model` is a snapshot of the plan's program."""
    taps: dict[Tap, list[Layer]] = {}
    twins: dict[Layer, list[Layer]] = {}
    for twin, layer in plan.tied.items():
        twins.setdefault(layer, []).append(twin)
    for layer, encodings in plan.encodings.items():
        has_integers = any(isinstance(encoding, BitPacked) for encoding in encodings)
        if has_integers and data.is_range_known and (tap := _tap(plan, layer, twins.get(layer, []))):
            taps.setdefault(tap, []).append(layer)
        else:
            yield layer, None
    groups = _in_groups(taps)
    for number, group in enumerate(groups, 1):
        moments = _moments(model, group, data, progress, f"Calibrating, part {number} of {len(groups)}")
        held_out = some_rows(model, group, data.measuring[0], _HELD_OUT_ROWS) if data.held_out else {}
        for tap, compensation in _factorized(moments, held_out, _DAMPING_OF_MADE_UP if data.made_up else 0):
            yield from ((layer, compensation) for layer in taps[tap])


def _tap(plan: Plan, layer: Layer, twins: list[Layer]) -> Tap | None:
    """A subgraph's tensors cannot be read, and rounding for one use would harm weights that also embed tokens."""
    weights = Weights.of(layer.op)
    if weights is None or layer.place.graph or layer.op.type not in CONVOLUTIONS or layer.feeds_the_llm_engine:
        return None
    window = ReceptiveField.of(weights)
    if any((own := Weights.of(twin.op)) is None or ReceptiveField.of(own) != window for twin in twins):
        return None
    return window and Tap(tuple(plan.program.graphs[0].input(each.op).name for each in (layer, *twins)), window)


def _in_groups(taps: Mapping[Tap, list[Layer]]) -> list[list[Tap]]:
    groups: list[list[Tap]] = []
    used, most = 0, max(_INPUTS_PER_GROUP, math.ceil(len(taps) / _GROUPS_OF_A_DEEP_MODEL))
    for tap, (layer, *_) in taps.items():
        covariances = layer.rows if tap.field.depthwise else 1
        nbytes = 4 * covariances * layer.row_length * (segment_length(layer.row_length) + 1024)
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


def _factorized(
    moments: dict[Tap, Moments], held_out: dict[Tap, Array], damping: float
) -> Iterator[tuple[Tap, Compensation | None]]:
    """Each is made while the one before it is used, since rounding column by column keeps only one core busy."""

    def factorize(tap: Tap) -> tuple[Tap, Compensation | None]:
        own = moments.pop(tap)
        try:
            return tap, None if own.is_empty else Compensation(own.finish(), damping, held_out=held_out.pop(tap, None))
        except np.linalg.LinAlgError:  # inputs so large that their squares overflow
            return tap, None

    first, *rest = moments
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(factorize, first)
        for tap in rest:
            ready, upcoming = upcoming.result(), pool.submit(factorize, tap)
            yield ready
        yield upcoming.result()
