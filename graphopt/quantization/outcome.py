"""What `quantize` hands back: the model, the report, and what a verification should expect of it."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, Self

from graphopt.graph.program import Program
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.reports import QuantizeReport
from graphopt.quantization.trials import Gate
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Score
from graphopt.runtime.options import INTEGER_ERROR, TARGET_MARGIN
from graphopt.runtime.samples import MadeUp
from graphopt.text import count


class Outcome(NamedTuple):
    program: Program  # the one that was given, or a copy if the graph had to change
    report: QuantizeReport
    expected_error: float  # the relative L2 error that the outputs should stay within
    made_up: MadeUp | None = None  # the samples that it was measured on, if none were given

    def measured(self, data: CalibrationSet, gate: Gate, score: Score, widened: Collection[Layer]) -> Self:
        names, samples = {layer.name for layer in widened}, [sample for part in data.measuring for sample in part]
        if data.made_up:
            measured_on = f"{len(samples)} samples of {data.made_up}"
        elif data.held_out == len(samples):
            measured_on = count(len(samples), "held-out sample")
        else:
            measured_on = f"{count(len(samples), 'sample')}, with {data.held_out or 'none'} held out from calibration"
        report = replace(
            self.report,
            layers=[replace(layer, widened=layer.name in names) for layer in self.report.layers],
            output_error=score.error,
            held_out_samples=data.held_out,
            measure=gate.judge.description,
            measured_on=measured_on,
            made_up_samples=data.made_up is not None,
            max_error=gate.limit if gate.limit < math.inf else None,
            notes=[*self.report.notes, *data.notes],
        )
        made_up = MadeUp(samples, data.made_up) if data.made_up else None
        return self._replace(report=report, expected_error=self._expected_error(gate, score), made_up=made_up)

    def _expected_error(self, gate: Gate, score: Score) -> float:
        if gate.options.max_size is not None:
            return TARGET_MARGIN * score.l2
        if gate.limit == math.inf:  # nothing was promised, so the usual tolerance stands
            return self.expected_error
        return TARGET_MARGIN * (gate.limit if gate.judge.metric == "l2" else max(score.l2, INTEGER_ERROR))
