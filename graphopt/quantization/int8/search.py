"""`--int8`: calibrate the activations, and choose the layers that stay in float to meet `--max-error`."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from graphopt.errors import UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.int8.calibration import Calibration
from graphopt.quantization.reports import Int8Report
from graphopt.quantization.trials import Reference, on_two_cores
from graphopt.quantization.weights.layers import Layer, put_weights
from graphopt.runtime.multiply_adds import multiply_adds
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import TWO_THREADS
from graphopt.storage.stream import Progress

# Ranking needs only the order of magnitude, and trying each layer is most of the time.
_PROBE_SAMPLES = 3
_SECOND_CHANCES = 8

Results = Mapping[Layer, Rounded]


class Int8Layers:
    """The layers that may compute in int8. Making this equalizes the program, so round its weights afterwards."""

    def __init__(
        self,
        program: Program,
        layers: Sequence[Layer],
        changeable: Collection[Layer],
        samples: SampleSet,
        progress: Progress,
    ) -> None:
        self._program, self._samples, self._progress, self.layers = program, samples, progress, layers
        self._calibration = Calibration(samples, progress)
        self._calibration.equalize(program, {layer.op for layer in layers}, {layer.op for layer in changeable})
        for layer in changeable:
            if weights := Weights.of(layer.op):
                layer.values = weights.values()
        self._outputs = {layer: program.graphs[0].output(layer.op).name for layer in layers}
        self.outliers = self._calibration.outliers

    def calibrate(self, model: Runnable) -> None:
        """`model` is a snapshot of the program."""
        self._model = model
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

    def reference(self, samples: Sequence[Arrays]) -> Reference:
        return Reference.of(self._model, samples)

    def error(self, results: Results, chosen: Collection[Layer], references: Sequence[Reference]) -> float:
        with self.version(results, chosen) as model, Runtime() as runtime:
            runtime.load(model.on(TWO_THREADS))
            return max(reference.error(runtime) for reference in references)

    def errors_alone(self, results: Results, reference: Reference, at_most: int | None) -> dict[Layer, float]:
        """How far each layer moves the outputs, if it alone computes in int8."""

        def error_of(layer: Layer, runtime: Runtime) -> float:
            with self.version({layer: results[layer]}, [layer]) as model:
                runtime.load(model)
                return reference.error(runtime, at_most)

        return on_two_cores(error_of, [layer for layer in self.layers if layer in results], self._progress)

    def within(self, limit: float, results: Results, samples: Sequence[Arrays]) -> tuple[list[Layer], float]:
        """The layers that put the most multiply-adds in int8 and meet `limit`, and their error."""
        # Each half must meet it, which leaves a margin for the samples to come.
        halves = [self.reference(part) for part in (samples[::2], samples[1::2]) if part]
        errors: dict[frozenset[Layer], float] = {}

        def passes(chosen: Collection[Layer]) -> bool:
            if (key := frozenset(chosen)) not in errors:
                self._progress("Trying mixtures", min(len(errors), 15), 16)
                errors[key] = self.error(results, key, halves)
            return errors[key] <= limit

        best = [layer for layer in self.layers if layer in results]
        if not passes(best):
            best = self._fewer(self.errors_alone(results, halves[0], _PROBE_SAMPLES), passes)
        if not best:
            raise UnsupportedError(
                f"{self._model.name}: an error of {limit:g} cannot be met with any layer in int8: "
                f"the least was {min(errors.values()):.3g}; try --max-error without --int8"
            )
        return best, errors[frozenset(best)]

    def _fewer(self, alone: Mapping[Layer, float], passes: Callable[[list[Layer]], bool]) -> list[Layer]:
        def work(layer: Layer) -> int:
            return self._work.get(layer.op, 0)

        # Squared errors about add up, so first come the layers that give the most work for theirs.
        ranked = sorted(alone, key=lambda layer: alone[layer] ** 2 / max(1, work(layer)))
        count = bisect_left(range(1, len(ranked) + 1), True, key=lambda count: not passes(ranked[:count]))
        best = ranked[:count]
        for layer in ranked[count + 1 :][:_SECOND_CHANCES]:  # a smaller one may still fit where that one did not
            best += [layer] if passes([*best, layer]) else []
        return best
