"""Find how much each layer's error moves the outputs, by running versions of the model that change only some."""

import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.threads import WORKERS
from graphopt.quantization.trials import Results
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Score
from graphopt.runtime.process import Runtime
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import Runnable
from graphopt.storage.stream import Progress

# Each probe runs the whole model, so their number is bounded: the time then grows only as the model does.
_MOST_PROBES = 32
# Ranking layers needs only the order of magnitude of their errors.
_SAMPLES_OF_A_PROBE = 3
# Each runtime holds a whole model, in about three times its size.
_MAX_RUNTIMES, _BYTES_OF_MODELS_AT_ONCE = 4, 1 << 30
_RUINED = 1e3  # an error that stands for infinity

Version = Callable[[Results], AbstractContextManager[Runnable]]
"""Writes out the model with some layers replaced."""


class Probe(NamedTuple):
    changes: Results  # the layer's own, and those of the layers that are tied to it
    stake: int  # the bytes or multiply-adds that depend on the choice for this layer


def scores_of(
    changes: Sequence[Results], version: Version, reference: Reference, progress: Progress, at_most: int | None = None
) -> list[Score]:
    """Of the versions with each of these changes alone. Each is tried on whichever runtime is idle."""
    idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()

    def score_of(results: Results) -> Score:
        runtime = idle.get()
        try:
            with version(results) as model:
                runtime.load(model.giving(reference.judge.outputs))
                return reference.score(runtime, at_most)
        finally:
            idle.put(runtime)

    scores = []
    nbytes = sum(4 * layer.values.size for results in changes for layer in results)
    count = max(1, min(WORKERS, _MAX_RUNTIMES, _BYTES_OF_MODELS_AT_ONCE // max(1, nbytes)))
    with ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Runtime()))
        pool = stack.enter_context(ThreadPoolExecutor(count))
        for score in pool.map(score_of, changes):
            scores.append(score)
            progress("Trying the layers", len(scores), len(changes))
    return scores


def damages(
    probes: Mapping[Layer, Probe], version: Version, reference: Reference, progress: Progress
) -> dict[Layer, float]:
    """The squared relative error that each layer's change alone gives the outputs.

    Where layers are tried together, each is blamed by the error that it makes in its own output.
    """
    groups = _in_groups(probes)
    changes = [{key: own for layer in group for key, own in probes[layer].changes.items()} for group in groups]
    found: dict[Layer, float] = {}
    for group, score in zip(groups, scores_of(changes, version, reference, progress, _SAMPLES_OF_A_PROBE), strict=True):
        blames = [_own_error(probes[layer].changes[layer]) + 1e-30 for layer in group]
        damage = (min(score.l2, _RUINED) ** 2 + 1e-14) / sum(blames)
        found |= {layer: damage * blame for layer, blame in zip(group, blames, strict=True)}
    return found


def _own_error(rounded: Rounded) -> float:
    """Squared and relative."""
    held_out = rounded.held_out
    return held_out.calibrated / held_out.variance if held_out and held_out.variance else rounded.encoded.error**2


def _in_groups(probes: Mapping[Layer, Probe]) -> list[list[Layer]]:
    """Runs of neighbors. A layer on which much depends is tried alone, since a wrong guess there costs most."""
    layers = sorted(probes, key=lambda layer: layer.place)
    if len(layers) <= _MOST_PROBES:
        return [[layer] for layer in layers]
    total = sum(probe.stake for probe in probes.values()) or 1
    groups: dict[int, list[Layer]] = {}
    reached = 0.0
    for layer in layers:
        share = (probes[layer].stake / total + 1 / len(layers)) / 2
        groups.setdefault(int((reached + share / 2) * _MOST_PROBES), []).append(layer)
        reached += share
    return list(groups.values())
