"""Turn the float model that was lowered into the quantized one that the file holds."""

from collections.abc import Iterable, Mapping

from graphopt.compat.releases import ZERO_POINTS
from graphopt.frontends.common.quantization import Quantization
from graphopt.frontends.common.quantized_weights import restore_weights
from graphopt.graph.program import Program
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.passes.optimize import prepare_for_int8
from graphopt.quantization.int8.imported import adopt_int8_params
from graphopt.text import some_names


def requantize(
    program: Program,
    weights: Iterable[Quantization],
    activations: Mapping[tuple[float, float], Int8Params],
    recenters: bool = False,
) -> list[str]:
    """Returns notes for the report. With `recenters`, depthwise weights lose their zero point, to run in int8."""
    notes = []
    if left := restore_weights(program, weights):
        notes.append(
            f"MNN cannot safely run the quantized weights of {some_names(left, 1)}, so they are stored as floats"
        )
    prepare_for_int8(program)
    if not activations:
        return [*notes, "its weights stay quantized, and it computes in float"]
    if program.min_runtime < ZERO_POINTS.first:
        return [*notes, f"it computes in float, since int8 needs MNN {ZERO_POINTS.first}"]
    with program.rewriting() as graphs:
        regions = adopt_int8_params(graphs[0], activations, recenters)
        layers = [(graph, op) for graph in graphs for op in graph if op.type in CONVOLUTIONS | DECONVOLUTIONS]
        in_float = [graph.scope.op_name(op) for graph, op in layers if op not in regions.ops]
    if not layers:
        return notes
    rest = f". In float: {some_names(in_float, 1)}, and ops that have no int8 variant" if in_float else ""
    count = len(layers) - len(in_float)
    return [*notes, f"{count} of {len(layers)} layers compute in int8, with {regions.casts} casts{rest}"]
