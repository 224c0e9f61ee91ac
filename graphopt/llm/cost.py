"""Foresee how long calibration will take on this machine, and how much memory."""

import math
import time

import numpy as np

from graphopt.llm.samples import Samples, tokens_in
from graphopt.llm.stages import RUNTIMES, Stage, Stages, weights_of
from graphopt.mnn.tables import Op
from graphopt.quantization.algorithms.moments import segment_length
from graphopt.quantization.algorithms.threads import WORKERS
from graphopt.quantization.plan import Plan
from graphopt.text import count, size

# What other work costs, in the multiply-adds of a large matrix product that take as long.
_ROUNDING_A_WEIGHT = 4000
_RUNNING_A_WEIGHT = 1.6  # for each token, in a stage or on the engine
_A_PRODUCT_IN_A_COVARIANCE = 0.8  # half are not needed, but it is factorized too
_WRITING_WITH_A_WEIGHT = 5  # a token at a time
_SHARE_OF_THE_PEAK = 0.75  # speed that a whole run keeps up
_PROCESSES = 450e6  # bytes, for Python, NumPy and MNN, and what they have freed but not given back


def announcement(stages: Stages, samples: Samples, plan: Plan, tokens_to_write: int) -> str:
    tokens = tokens_to_write or tokens_in(samples.calibration)
    seconds = _multiply_adds(stages, samples, plan, tokens, tokens_to_write) / _multiply_adds_a_second()
    memory = _peak_bytes(stages, samples, plan, tokens, tokens_to_write)
    return (
        f"Calibrating on {count(tokens, 'token')} will take about {_in_words(seconds)} "
        f"and {size(_rounded(memory))} of memory."
    )


def _multiply_adds(stages: Stages, samples: Samples, plan: Plan, tokens: int, tokens_to_write: int) -> float:
    in_blocks, in_head = sum(map(_weights_in, stages.stages)), _size(stages.head)
    held_out = tokens_in(samples.held_out)
    work = _RUNNING_A_WEIGHT * in_blocks * (tokens + held_out)
    work += sum(_covariances_in(stages, stage) for stage in stages.stages) * tokens * _A_PRODUCT_IN_A_COVARIANCE
    for layer, encodings in plan.encodings.items():
        integers = sum(encoding.bits <= 8 for encoding in encodings)
        work += layer.values.size * integers * (_ROUNDING_A_WEIGHT + layer.row_length / 2)
    trials = 5 if plan.searched and plan.options.max_size is None else 1
    work += trials * _RUNNING_A_WEIGHT * (in_blocks + 2 * in_head) * held_out
    if plan.searched:  # each stage's probe runs through the stages after it
        work += _RUNNING_A_WEIGHT * in_blocks * tokens_in(samples.probes) * (len(stages.stages) / 2 + 10)
    return work + _WRITING_WITH_A_WEIGHT * (in_blocks + in_head) * tokens_to_write


def _multiply_adds_a_second() -> float:
    """Of all the cores together. Not all the work can be shared, so more of them bring less."""
    (left, right), best = np.ones((2, 512, 512), np.float32), math.inf
    for _ in range(5):
        start = time.perf_counter()
        np.matmul(left, right)
        best = min(best, time.perf_counter() - start)
    return _SHARE_OF_THE_PEAK * len(left) ** 3 / best * math.pow(WORKERS, 0.75)


def _peak_bytes(stages: Stages, samples: Samples, plan: Plan, tokens: int, tokens_to_write: int) -> float:
    vocabulary, hidden = weights_of(stages.head).shape[:2]
    states = 8 * hidden * (tokens + tokens_in(samples.held_out))
    probes = 16 * hidden * tokens_in(samples.probes) * len(stages.stages) * bool(plan.searched)
    calibrating = 8 * max(_weights_in(stage) * RUNTIMES + _covariances_in(stages, stage) for stage in stages.stages)
    # The engine holds the whole result, with 5 to 7 bits as 8.
    is_narrow = not (tokens_to_write or plan.searched) and all(each.bits <= 4 for each in plan.fixed.values())
    weights = sum(map(_weights_in, stages.stages)) + _size(stages.head)
    measuring = weights * (0.7 if is_narrow else 1.2) + 4 * 640 * vocabulary
    return _PROCESSES + max(calibrating + max(states, probes), measuring)


def _size(op: Op) -> int:
    return math.prod(weights_of(op).shape)


def _weights_in(stage: Stage) -> int:
    return sum(map(_size, stage.layers))


def _covariances_in(stages: Stages, stage: Stage) -> int:
    """Their number of values. Layers with the same input share one."""
    widths = {stages.graph.input(op): weights_of(op).shape[1] for op in stage.layers}
    return sum(width * segment_length(width) for width in widths.values())


def _rounded(nbytes: float) -> int:
    return int(float(f"{nbytes:.2g}"))


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return count(5 * math.ceil(seconds / 5), "second")
    return count(round(seconds / 60), "minute") if seconds < 5400 else count(round(seconds / 3600), "hour")
