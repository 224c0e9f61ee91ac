"""What each tensor of a model holds on the samples."""

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphopt.compat.float16 import inner_gain
from graphopt.graph.op_graph import Graph
from graphopt.mnn.tables import Op, OpType, UnaryOp, UnaryOpOperation
from graphopt.mnn.values import Array
from graphopt.runtime import range_worker
from graphopt.runtime.observation import batch_size
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import calibration_target
from graphopt.storage.stream import Progress

_VALUES_PER_RUN = 1 << 24
_GATE_GAINS = {UnaryOpOperation.HARDSWISH: 6, UnaryOpOperation.GELU: 2, UnaryOpOperation.GELU_STANDARD: 2}


@dataclass
class Range:
    """Of the floats that are finite."""

    shape: tuple[int, ...] = ()  # on the first sample
    low: float = math.inf
    high: float = -math.inf
    squares: float = 0.0
    count: int = 0
    is_finite: bool = True
    octaves: Counter[int] | None = None  # if it is given: how many values are just under each power of two

    @property
    def peak(self) -> float:
        return max(0.0, -self.low, self.high)  # 0.0 first, or zeros would give -0.0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.count) if self.count else 0.0

    def add(self, x: Array) -> None:
        self.merge(range_worker.summarize(x, self.octaves is not None))

    def merge(self, summary: Sequence[float]) -> None:
        low, high, squares, count, is_finite, *octaves = summary
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.squares, self.count = self.squares + squares, self.count + int(count)
        self.is_finite &= bool(is_finite)
        if self.octaves is not None:
            self.octaves.update({at: int(n) for at, n in enumerate(octaves, range_worker.LOWEST_OCTAVE) if n})


class _RangeRuntime(Runtime):
    WORKER_FILES = (*Runtime.WORKER_FILES, Path(range_worker.__file__))


def gate_gain(op: Op) -> int:
    """A hard-swish multiplies a positive input by up to 6, and only then divides; MNN's GELU by 2. Otherwise 1."""
    return _GATE_GAINS.get(op.main.opType, 1) if isinstance(op.main, UnaryOp) else 1


def inner_peak(op: Op, given: Range) -> float:
    """The largest value inside an op whose first input has this range. It is 0 if values do not grow there."""
    if gate_gain(op) > 1:
        return gate_gain(op) * max(0.0, given.high)
    gain = inner_gain(op)
    return gain * given.peak if gain > 1 else 0.0


def computed_tensors(graph: Graph) -> list[str]:
    """Those that the outputs need, and the inputs."""
    needed = graph.needed_for(graph.results)
    ops = (op for op in graph.ops_in_order() if op in needed and op.type not in (OpType.Const, OpType.TrainableParam))
    return [x.name for op in ops for x in graph.outputs(op) if x.is_used]


def ranges_of(
    model: Runnable,
    tensors: Sequence[str],
    samples: SampleSet,
    progress: Progress | None,
    by_octave: Collection[str] = (),
) -> dict[str, Range]:
    ranges = {name: Range(octaves=Counter() if name in by_octave else None) for name in tensors}
    given = {port.name for port in model.inputs}
    for number, sample in enumerate(samples):
        for name in given.intersection(ranges):
            ranges[name].shape = ranges[name].shape if number else sample[name].shape
            ranges[name].add(sample[name])
    inner = [name for name in tensors if name not in given]
    start, size = 0, batch_size(len(inner))
    with _RangeRuntime() as runtime:
        while batch := inner[start : start + size]:
            settings = json.dumps([name for name in batch if name in by_octave])
            runtime.load(replace(model.giving(batch).on(calibration_target()), engine="ranges", settings=settings))
            for number, sample in enumerate(samples):
                for name, answer in runtime.run(sample).items():
                    rank, *rest = answer.tolist()
                    ranges[name].shape = ranges[name].shape if number else tuple(map(int, rest[: int(rank)]))
                    ranges[name].merge(rest[int(rank) :])
                if progress:
                    done = start * len(samples) + (number + 1) * len(batch)
                    progress("Measuring ranges", done, len(inner) * len(samples))
            start += len(batch)
            # Each batch computes the model up to its tensors again. Where they are small, one can take all the rest.
            largest = max(math.prod(ranges[name].shape) for name in batch)
            size = max(batch_size(len(inner)), _VALUES_PER_RUN // max(1, largest))
    return ranges
