"""Try sets of layers in int8, choose those that stay in float to meet `max_error`, and apply the choice."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from graphopt.errors import UnsupportedError, option
from graphopt.graph.program import Program
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.quantization.apply import put_weights
from graphopt.quantization.int8.calibration import Calibration
from graphopt.quantization.probes import Probe, damages
from graphopt.quantization.reports import Int8Report
from graphopt.quantization.statistics import Outlier
from graphopt.quantization.trials import Gate, Results
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Score
from graphopt.runtime.multiply_adds import multiply_adds
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress

_SECOND_CHANCES = 8


class Int8Layers:
    """The layers that may compute in int8. Call `equalize`, then `calibrate`, and only then round their weights."""

    def __init__(self, program: Program, layers: Sequence[Layer], samples: SampleSet, progress: Progress) -> None:
        self._program, self._samples, self._progress = program, samples, progress
        self._calibration = Calibration(samples, progress)
        self._layers = layers

    def equalize(self, equalizable: Collection[Layer]) -> dict[int, Outlier]:
        """Rescale these layers' weights. Returns the samples that stand out."""
        convolutions = {layer.op for layer in self._layers}
        self._calibration.equalize(self._program, convolutions, {layer.op for layer in equalizable})
        for layer in equalizable:
            if weights := Weights.of(layer.op):
                layer.values = weights.values()
        # Equalization renames the tensors that it changes.
        self._outputs = {layer: self._program.graphs[0].output(layer.op).name for layer in self._layers}
        return self._calibration.outliers

    def calibrate(self, model: Runnable) -> None:
        """`model` is a snapshot of the program."""
        self.model = model
        self._calibration.count(model)
        self._work = multiply_adds(self._program.graphs[0], model, next(iter(self._samples)))

    def apply(self, results: Results, chosen: Collection[Layer]) -> Int8Report:
        all_convolutions = sum(op.type in CONVOLUTIONS for graph in self._program.graphs for op in graph)
        put_weights(self._program, results)
        regions = self._calibration.apply(self._program, {self._outputs[layer] for layer in chosen})
        share = sum(self._work.get(layer.op, 0) for layer in chosen) / max(1, sum(self._work.values()))
        return Int8Report(len(chosen), all_convolutions, share, regions.casts)

    @contextmanager
    def version(self, results: Results, chosen: Collection[Layer]) -> Iterator[Runnable]:
        """With just those of these layers in int8, and the others in float."""
        program = self._program.copy()
        put_weights(program, {one: own for one, own in results.items() if one in chosen or one not in self._outputs})
        self._calibration.apply(program, {self._outputs[layer] for layer in chosen})
        with snapshot(program.document) as model:
            yield model

    def alone(self, results: Results) -> AbstractContextManager[Runnable]:
        """With just these layers changed, to int8."""
        return self.version(results, results)

    def within(self, gate: Gate, results: Results) -> tuple[list[Layer], Score]:
        """The layers that put the most multiply-adds in int8 and pass the gate."""
        scores: dict[frozenset[Layer], Score] = {}

        def passes(chosen: Collection[Layer]) -> bool:
            if (key := frozenset(chosen)) not in scores:
                self._progress("Measuring the error", min(len(scores), 15), 16)
                with self.version(results, key) as model:
                    scores[key] = gate.score(model, gate.limit)
            return scores[key].error <= gate.limit

        best = [layer for layer in self._layers if layer in results]
        if not passes(best):
            probes = {layer: Probe({layer: results[layer]}, self._work.get(layer.op, 0)) for layer in best}
            best = self._fewer(damages(probes, self.alone, gate.references[0], self._progress), passes)
        if not best:
            raise UnsupportedError(
                f"{self.model.name}: an error of {gate.limit:g} cannot be met with any layer in int8: the least was "
                f"{min(scores.values()).error:.3g}; raise {option('max_error')}, or try it without {option('int8')}"
            )
        return best, scores[frozenset(best)]

    def _fewer(self, damage: Mapping[Layer, float], passes: Callable[[list[Layer]], bool]) -> list[Layer]:
        def work(layer: Layer) -> int:
            return self._work.get(layer.op, 0)

        # Squared errors about add up, so first come the layers that give the most work for theirs.
        ranked = sorted(damage, key=lambda layer: damage[layer] / max(1, work(layer)))
        count = bisect_left(range(1, len(ranked) + 1), True, key=lambda count: not passes(ranked[:count]))
        best = ranked[:count]
        for layer in ranked[count + 1 :][:_SECOND_CHANCES]:  # a smaller one may still fit where that one did not
            best += [layer] if passes([*best, layer]) else []
        return best
