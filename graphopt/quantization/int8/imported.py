"""Compute in int8 with a model's own scales and zero points. A clip marks each tensor that was quantized."""

from collections.abc import Mapping

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.tables import Op, OpType, Relu6
from graphopt.mnn.weights import DEPTHWISE, Weights
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.int8.annotation import lowest_value, mark
from graphopt.quantization.int8.regions import Regions, lookup_function, obstacles_in, plan


def adopt_int8_params(graph: Graph, known: Mapping[tuple[float, float], Int8Params]) -> Regions:
    """`known` are by the bounds of their clips. Outside the regions those stay, and the values are not rounded."""
    clips = {
        op: known[bounds]
        for op in graph
        if op.type == OpType.ReLU6 and isinstance(op.main, Relu6) and (bounds := _bounds(op.main)) in known
    }
    obstacle = obstacles_in(graph)
    convolutions = {op for op in graph if obstacle(op) is None and _has_int8_weights(op)}
    allowed = set(graph)
    while True:
        regions = plan(graph, convolutions, clips, allowed.__contains__)
        params_of = {x: params for group in regions.groups if (params := _widest(group, clips)) for x in group}
        unfit = {op for op in regions.ops if not _can_run(graph, op, params_of, clips, regions)}
        if not unfit:
            break
        allowed -= unfit
    for op in [op for op in regions.ops if op in clips]:
        graph.bypass(op, graph.inputs(op))
    regions = plan(graph, convolutions, clips, regions.ops.__contains__)
    lowest = {x: lowest_value(group, regions) for group in regions.groups for x in group}
    mark(graph, regions, {x: params_of[x]._replace(low=low) for x, low in lowest.items()})
    return regions


def _bounds(clip: Relu6) -> tuple[float, float]:
    return float(np.float32(clip.minValue)), float(np.float32(clip.maxValue))


def _has_int8_weights(op: Op) -> bool:
    weights = Weights.of(op)
    if weights is None or weights.are_inputs or not isinstance(encoding := weights.encoding, BitPacked):
        return False
    if encoding.bits != 8 or encoding.groups(weights.table) != weights.shape[0]:
        return False
    if op.type in DEPTHWISE:
        quan = weights.table.quanParameter
        return bool(encoding.symmetric and quan and quan.alpha and (quan.alpha.array("float32") >= 0).all())
    # NEON adds two products in 16 bits, which overflows if all four factors are -128.
    return bool(
        ((encoding.quantized_values(weights.table).array().reshape(weights.shape[0], -1) == -128).sum(1) < 2).all()
    )


def _widest(group: list[Tensor], clips: Mapping[Op, Int8Params]) -> Int8Params | None:
    """The parts of a Concat each had a scale of their own, and then were rounded again."""
    return max((clips[op] for x in group if (op := x.producer) and op in clips), default=None)


def _can_run(
    graph: Graph, op: Op, params_of: Mapping[Tensor, Int8Params], clips: Mapping[Op, Int8Params], regions: Regions
) -> bool:
    def is_clipped(x: Tensor) -> bool:
        return not x.is_exposed and all(
            reader in clips or (reader.type in MOVERS and is_clipped(graph.output(reader))) for reader in x.uses
        )

    x, y = graph.input(op), graph.output(op)
    if op in regions.copies:
        return y in params_of
    if (
        lookup_function(op) is not None and x in params_of and params_of[x].zero == -128
    ):  # a lookup table would lose its zero
        return False
    return y in params_of and all(each in params_of for each in graph.inputs(op)) and is_clipped(y)
