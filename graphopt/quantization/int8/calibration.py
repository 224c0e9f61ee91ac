"""Measure the tensors that may become int8, equalize their channels, and find their scales and zero points."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphopt.graph.op_graph import Tensor
from graphopt.graph.program import Program
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, Op, Pool, PoolType
from graphopt.mnn.values import Array
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.int8.activations import Extremes, Histogram, best_params
from graphopt.quantization.int8.annotation import lowest_value, mark
from graphopt.quantization.int8.equalization import Lanes
from graphopt.quantization.int8.regions import LOOKUP_FUNCTIONS, Regions, arithmetic, lookup_function, plan
from graphopt.quantization.statistics import Outlier, Watcher, gather_statistics
from graphopt.runtime.observation import in_batches
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress

_MARGIN = 1.25  # for samples that reach further than these did


class Calibration:
    """It knows tensors by name, so it also works for copies of the program."""

    def __init__(self, samples: SampleSet, progress: Progress) -> None:
        self._samples, self._progress = samples, progress
        self._histograms: dict[str, Histogram] = {}
        self._origins: dict[str, str] = {}  # of the tensors that only hold some of another's values
        self._known: dict[object, Int8Params] = {}
        self.outliers: dict[int, Outlier] = {}

    def equalize(self, program: Program, convolutions: Collection[Op], changeable: Collection[Op]) -> None:
        """`convolutions` may come to run in int8. Only the weights of those `changeable` are touched."""
        graph = program.graphs[0]
        regions, lanes = plan(graph, convolutions), Lanes(graph, changeable)
        groups = [[x for x in group if not _is_moved(x, regions)] for group in regions.groups]
        # A tensor's channels may be known only further on, but then they are in no lane.
        extremes = {x: Extremes(lanes.axes.get(x)) for group in groups for x in group}
        with snapshot(program.document) as model:
            self._watch(model, {x.name: watcher for x, watcher in extremes.items()}, "Measuring channels")
        reaches = {x: watcher.reach(self.outliers) for x, watcher in extremes.items()}
        _forget_what_relu_hides(reaches)
        factors = lanes.factors([{x: reaches[x] for x in group} for group in groups])
        lanes.apply(factors)
        for x, reach in reaches.items():
            below, above = (reach * lanes.of(x, factors)).max(1)
            self._histograms[x.name] = Histogram(-below, above)
        for op in graph.ops_in_order():
            is_maximum = isinstance(op.main, Pool) and op.main.type == PoolType.MAXPOOL
            if (op.type in MOVERS and op in regions.ops) or is_maximum:
                source = self._origins.get(name := graph.input(op).name, name)
                self._origins |= {graph.output(op).name: source} if source in self._histograms else {}

    def count(self, model: Runnable) -> None:
        """`model` is the program once it is equalized."""
        self._watch(model, self._histograms, "Measuring ranges")

    def _watch(self, model: Runnable, watchers: Mapping[str, Watcher], label: str) -> None:
        batches, count, found = in_batches(list(watchers)), len(self._samples), dict[int, Outlier]()
        for number, batch in enumerate(batches):

            def report(done: int, before: int = number * count) -> None:
                self._progress(label, before + done, count * len(batches))

            own = {name: watchers[name] for name in batch}
            found = gather_statistics(model, [], self._samples, self.outliers, report, own).outliers() | found
        self.outliers = found | self.outliers

    def apply(self, program: Program, outputs: Collection[str]) -> Regions:
        """Have the convolutions that write these tensors run in int8. They must have their weights for it."""
        with program.rewriting() as (graph, *_):
            regions = plan(graph, {op for op in graph if op.outputs and graph.output(op).name in outputs})
            params_of = {
                x: params for group in regions.groups for params in [self._params(group, regions)] for x in group
            }
            mark(graph, regions, params_of)
        return regions

    def _params(self, group: Sequence[Tensor], regions: Regions) -> Int8Params:
        sources = tuple(self._origins.get(x.name, x.name) for x in group if x.producer not in regions.copies)
        readers = {lookup_function(op) for x in group for op in x.uses if op not in regions.copies}
        only = readers.pop() if len(readers) == 1 and not any(x.is_exposed for x in group) else None
        key = sources, lowest_value(list(group), regions), only
        if key not in self._known:
            histograms = [self._histograms[name] for name in sources]
            self._known[key] = best_params(histograms, key[1], None if only is None else LOOKUP_FUNCTIONS[only])
        return self._known[key]


def _forget_what_relu_hides(reaches: Mapping[Tensor, Array]) -> None:
    """In ReLU(a + b), it makes no difference how far `a` goes below the most that `b` can make up for."""
    for x, reach in reaches.items():
        op = x.sole_reader
        if op and isinstance(op.main, BinaryOp) and op.main.activationType and arithmetic(op) == BinaryOpOperation.ADD:
            other = reaches.get(next((each for each in x.graph.inputs(op) if each is not x), x))
            if other is not None and other.shape == reach.shape:
                np.minimum(reach[0], _MARGIN * other[1], out=reach[0])


def _is_moved(x: Tensor, regions: Regions) -> bool:
    return x.producer in regions.copies and x.producer.type in MOVERS
