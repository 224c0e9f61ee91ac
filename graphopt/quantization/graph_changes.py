"""What changes in the graph of a model that gets narrower weights: it is meant to be quick, and to run in float16."""

from graphopt.compat.devices import LARGE_AVERAGE
from graphopt.graph.program import Program
from graphopt.passes.legalize import gelu, variants
from graphopt.passes.optimize import edited_copy
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.plan import Plan
from graphopt.quantization.trials import Gate
from graphopt.runtime.options import FLOAT16_ERROR
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot

_SHARE_OF_THE_LIMIT = 0.1  # independent errors add as squares, so this adds half a percent to an error at the limit
_TANH = "GELU now uses its tanh approximation, which is faster"
_AVERAGES = "large average pools now sum in parts or in float32, since they would be wrong in float16"


def with_graph_changes(program: Program, plan: Plan, data: CalibrationSet | None) -> tuple[Program, list[str]]:
    """The program to go on with, which is a copy if anything changed, and notes for the report."""
    if plan.narrowest == 32:
        return program, []
    safe = edited_copy(program, variants.average_in_parts, lambda op: op.type in LARGE_AVERAGE.types)
    faster, notes = _with_tanh_gelu(safe or program, plan, data)
    return faster, [_AVERAGES] * (safe is not None) + notes


def _with_tanh_gelu(program: Program, plan: Plan, data: CalibrationSet | None) -> tuple[Program, list[str]]:
    """With samples, only if the outputs hardly move."""
    if (faster := edited_copy(program, gelu.approximate_gelu, gelu.may_be_part)) is None:
        return program, []
    if data is None:
        return faster, [_TANH]
    with snapshot(program.document) as exact, snapshot(faster.document) as version, Runtime() as runtime:
        with data.running_the_original():
            gate = Gate(runtime, exact, data, plan.options)
        score = gate.score(version)
    if not (score.error <= _SHARE_OF_THE_LIMIT * gate.limit and score.l2 <= FLOAT16_ERROR):
        return program, []
    return faster, [f"{_TANH}. That alone gives an error of {score.error:.2g}, which the other figures leave out"]
