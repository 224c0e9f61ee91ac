"""Compute in int8 with a model's own scales and zero points. A clip marks each tensor that was quantized."""

from collections.abc import Mapping

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.tables import Op, OpType, Relu6
from graphopt.mnn.values import Array
from graphopt.mnn.weights import DEPTHWISE, Weights
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.int8.annotation import lowest_value, mark, store_depthwise
from graphopt.quantization.int8.given_grids import regions_on_given_grids
from graphopt.quantization.int8.regions import Regions, obstacles_in, plan
from graphopt.quantization.int8.saturation import clip_in_convolutions, drop_covered_clips, needed_clips

_STRETCHES = np.linspace(1, 1.6, 400)  # a kernel has so few weights that some scale nearly fits them all


def adopt_int8_params(
    graph: Graph, known: Mapping[tuple[float, float], Int8Params], recenters: bool = False
) -> Regions:
    """`known` are by the bounds of their clips. Those stay that a GPU needs. Outside the regions nothing is rounded.

    MNN's depthwise kernel has no zero point for weights. `recenters` takes it out of them, or else they stay in float.
    """
    clips = {
        op: known[bounds]
        for op in graph
        if op.type == OpType.ReLU6 and isinstance(op.main, Relu6) and (bounds := _bounds(op.main)) in known
    }
    obstacle = obstacles_in(graph)
    convolutions = {op for op in graph if obstacle(op) is None and _has_int8_weights(op, recenters)}
    drop_covered_clips(graph, clips, convolutions)
    clip_in_convolutions(graph, clips, convolutions)
    regions, params_of = regions_on_given_grids(graph, convolutions, clips)
    between_grids = {op for op in clips if op not in regions.ops and graph.input(op) in params_of}
    needed = needed_clips(graph, clips) | between_grids
    params_of = {x: _clamped(graph, x, params, clips) for x, params in params_of.items()}
    for op in [op for op in reversed(graph.ops_in_order()) if op in clips and op not in needed]:
        if (y := graph.output(op)) in params_of:
            params_of.setdefault(graph.input(op), params_of[y])
        graph.bypass(op, graph.inputs(op))
    regions = plan(graph, convolutions, clips, regions.ops.__contains__).with_in_float(needed)
    for op in regions.ops:
        if op.type in DEPTHWISE and (weights := Weights.of(op)):
            _recenter(weights)
    lowest = {x: lowest_value(group, regions) for group in regions.groups for x in group}
    mark(graph, regions, {x: params_of[x]._replace(low=max(low, params_of[x].low)) for x, low in lowest.items()})
    return regions


def _bounds(clip: Relu6) -> tuple[float, float]:
    return float(np.float32(clip.minValue)), float(np.float32(clip.maxValue))


def _has_int8_weights(op: Op, recenters: bool) -> bool:
    weights = Weights.of(op)
    if weights is None or weights.are_inputs or not isinstance(encoding := weights.encoding, BitPacked):
        return False
    if encoding.bits != 8 or encoding.groups(weights.table) != weights.shape[0]:
        return False
    if op.type in DEPTHWISE:
        return (encoding.symmetric or recenters) and bool((_scales(weights) >= 0).all())
    # NEON adds two products in 16 bits, which overflows if all four factors are -128.
    return bool(
        ((encoding.quantized_values(weights.table).array().reshape(weights.shape[0], -1) == -128).sum(1) < 2).all()
    )


def _scales(weights: Weights) -> Array:
    quan = weights.table.quanParameter
    assert quan is not None and quan.alpha is not None
    return quan.alpha.array("float32").reshape(weights.shape[0], -1)[:, -1]


def _recenter(weights: Weights) -> None:
    """A channel keeps its values if they lie within 127 steps of zero. Any other gets the scale that moves it least."""
    if not isinstance(weights.encoding, BitPacked) or weights.encoding.symmetric:
        return
    rows = weights.values().array().reshape(weights.shape[0], -1)
    finest = np.maximum(_scales(weights), np.abs(rows).max(1) / 127).clip(1e-30)

    def cost(scales: Array) -> Array:
        """Neighboring pixels are much alike, so the sum of a kernel's errors counts most."""
        errors = np.rint(rows / scales[:, None]) * scales[:, None] - rows
        return np.asarray(np.square(errors).sum(1) + 4 * np.square(errors.sum(1)))

    best = np.argmin([cost(finest * stretch) for stretch in _STRETCHES], 0)
    store_depthwise(weights, finest * _STRETCHES[best])


def _clamped(graph: Graph, x: Tensor, params: Int8Params, clips: Mapping[Op, Int8Params]) -> Int8Params:
    """A tensor that takes the scale of a wider one still ends where its own range did."""
    readers = list(x.uses)
    if x.is_exposed or len(readers) != 1 or not (readers[0] in clips or readers[0].type in MOVERS):
        return params
    params = _clamped(graph, graph.output(readers[0]), params, clips)
    if (own := clips.get(readers[0])) is None:
        return params
    low, high = (round((end - own.zero) * own.scale / params.scale) + params.zero for end in (own.low, own.high))
    return params._replace(low=max(low, params.low), high=min(high, params.high))
