"""What each tensor of a model holds on the samples."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.compat.float16 import inner_gain
from graphopt.graph.op_graph import Graph
from graphopt.mnn.tables import Op, OpType, UnaryOp, UnaryOpOperation
from graphopt.mnn.values import Array
from graphopt.runtime.metrics import sum_of_squares
from graphopt.runtime.observation import in_batches, observe
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress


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
        if x.dtype.kind != "f" or not x.size:
            return
        low, high = float(x.min()), float(x.max())
        if not math.isfinite(high - low):
            self.is_finite = False
            self.add(x[np.isfinite(x)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.squares, self.count = self.squares + sum_of_squares(x), self.count + x.size
        if self.octaves is not None:
            exponents, counts = np.unique(np.frexp(x[x != 0])[1], return_counts=True)
            self.octaves.update(dict(zip(exponents.tolist(), counts.tolist(), strict=True)))


def gate_gain(op: Op) -> int:
    """A hard-swish multiplies a positive input by up to 6, and only then divides. For other ops it is 1."""
    return 6 if isinstance(op.main, UnaryOp) and op.main.opType == UnaryOpOperation.HARDSWISH else 1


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
    ranges: dict[str, Range] = {}
    batches, done = in_batches(tensors), 0
    for batch in batches:
        for seen in observe(model, batch, samples):
            for name in batch:
                if name not in ranges:
                    ranges[name] = Range(seen[name].shape, octaves=Counter() if name in by_octave else None)
                ranges[name].add(seen[name])
            done += 1
            if progress:
                progress("Measuring ranges", done, len(batches) * len(samples))
    return ranges
