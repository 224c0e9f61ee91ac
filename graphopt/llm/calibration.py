"""Calibrate a language model on text, and learn on the way what it predicts for the text that is held out."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from graphopt.graph.op_graph import Tensor
from graphopt.llm.inputs import table_of
from graphopt.llm.samples import Samples
from graphopt.llm.stages import Stage, Stages, started_runtimes
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.values import Array
from graphopt.quantization.algorithms.gptq import Compensation
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField
from graphopt.quantization.calibration import Compensations
from graphopt.quantization.plan import Plan
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.process import Runtime

_POINTWISE = ReceptiveField((1, 1), (1, 1), (1, 1), (0, 0, 0, 0), depthwise=False)


class Calibration:
    """One pass of the samples through the stages. The next stage runs while the layers of one are rounded."""

    def __init__(self, stages: Stages, samples: Samples, plan: Plan) -> None:
        self._stages, self._plan, self._count = stages, plan, len(samples.calibration)
        look_up = table_of(stages.document)
        self._states = [stages.start(look_up(ids)) for ids in (*samples.calibration, *samples.held_out)]
        self._is_over = threading.Event()
        self._readers: dict[Tensor, list[Layer]] = {}
        dense = {stages.head, *(op for stage in stages.stages for op in stage.layers)}
        for layer, encodings in plan.encodings.items():
            if layer.op in dense and any(isinstance(encoding, BitPacked) for encoding in encodings):
                self._readers.setdefault(stages.graph.input(layer.op), []).append(layer)

    def compensations(self) -> Compensations:
        waiting, stages = dict.fromkeys(self._plan.encodings), self._stages.stages
        with started_runtimes() as runtimes, ThreadPoolExecutor(1) as pool:
            try:
                upcoming = [pool.submit(self._advance, runtimes, stages[0])]
                for following in (*stages[1:], None):
                    moments = upcoming.pop().result()
                    if following:
                        upcoming.append(pool.submit(self._advance, runtimes, following))
                    for layer, compensation in self._factorized(moments):
                        del waiting[layer]
                        yield layer, compensation
            finally:
                self._is_over.set()
        yield from ((layer, None) for layer in waiting)

    def held_out_states(self) -> list[Array]:
        """What the output layer reads for each held-out sample, once all compensations have been taken."""
        return [self._stages.hidden_of(state) for state in self._states[self._count :]]

    def _advance(self, runtimes: list[Runtime], stage: Stage) -> dict[Tensor, Moments]:
        """Returns the second moments of the layers' inputs: the engine's layers take no bias."""
        stages = self._stages
        layers = [*stage.layers, stages.head] if stage is stages.stages[-1] else stage.layers
        taps = [x for x in map(stages.graph.input, layers) if x in self._readers]
        moments = {x: Moments(_POINTWISE, is_centered=False) for x in taps}
        for number, seen in enumerate(stages.run(runtimes, self._states, [*stage.results, *taps])):
            if self._is_over.is_set():
                break
            for x, own in moments.items() if number < self._count else ():
                own.add(seen.arrays[x.name])
            self._states[number] = seen.keeping(stage.results)
        return moments

    def _factorized(self, moments: dict[Tensor, Moments]) -> Iterator[tuple[Layer, Compensation]]:
        for x in list(moments):
            layers = self._readers.pop(x, [])
            # An output layer may be the embedding table too, so its rounding must not rely too much on its inputs.
            is_damped = any(layer.feeds_the_llm_engine for layer in layers)
            compensation = Compensation(moments.pop(x).finish(), is_damped=is_damped)
            yield from ((layer, compensation) for layer in layers)
