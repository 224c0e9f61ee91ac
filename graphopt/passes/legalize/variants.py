"""Rewrite the op variants that compat/ knows a bug of, so that they mean the same on every release and back end."""

from collections.abc import Callable

from graphopt.compat import devices, releases
from graphopt.compat.bug import Bug
from graphopt.compat.clip_bounds import finite_bounds
from graphopt.compat.detectors import InferredSite
from graphopt.compat.shapes import MOST_POOLED
from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.arrange import convert, squeeze, unsqueeze
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.byte_tables import keep_bytes_on_the_cpu
from graphopt.graph.ops.compute import layer_norm, packed, softmax, unary
from graphopt.graph.ops.pooling import for_each_axis, global_mean
from graphopt.graph.ops.slices import slice_axis
from graphopt.inference.base import INT_MAX
from graphopt.mnn.padding import stated_pads
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Axis, Convolution2D, Convolution2DCommon, Interp, Op, OpType, Pool, Relu6
from graphopt.passes.fuse.norms import plain_norm
from graphopt.passes.rules import rule
from graphopt.passes.simplify.shapes import spans_of


def _repeat_pads(graph: Graph, op: Op) -> bool:
    window = op.main.common if isinstance(op.main, Convolution2D) else op.main
    assert isinstance(window, Convolution2DCommon | Pool)
    window.padY, window.padX = stated_pads(window)[:2]
    return True


def _make_bounds_finite(graph: Graph, op: Op) -> bool:
    assert isinstance(op.main, Relu6)
    op.main.minValue, op.main.maxValue = finite_bounds(op.main.minValue, op.main.maxValue)
    return True


def _decompose_silu(graph: Graph, op: Op) -> bool:
    x = graph.input(op)
    graph.replace(op, x * unary("SIGMOID", x))
    return True


def _reshape_around_norm(graph: Graph, op: Op) -> bool:
    if (norm := plain_norm(graph.output(op))) is None:
        return False
    graph.replace(op, layer_norm(graph.input(op), norm))
    return True


def _raise_softmax_rank(graph: Graph, op: Op) -> bool:
    y = graph.output(op)
    if not isinstance(op.main, Axis) or not y.shape or y.layout is None:
        return False
    plain = Layout.NCHW if y.layout == Layout.NC4HW4 else y.layout
    graph.replace(op, convert(softmax(convert(graph.input(op), plain), op.main.axis), y.layout))
    return True


def _average_in_parts(graph: Graph, op: Op) -> bool:
    x, main = graph.input(op), op.main
    if x.layout != Layout.NC4HW4 or not x.is_float:
        return False
    if isinstance(main, Pool) and not main.isGlobal:
        if max(main.kernelX, main.kernelY) > MOST_POOLED or len(stated_pads(main)) != 4:
            return False
        across, down = for_each_axis(main)
        graph.rewrite(op, op.type, [emit(op.type, [x], across)], down)
    else:
        graph.replace(op, convert(global_mean(x, is_pooled=False), Layout.NC4HW4))
    return True


def _resize_as_an_image(graph: Graph, op: Op) -> bool:
    x, scales = graph.input(op), graph.constant(op.inputs[1])
    if not isinstance(op.main, Interp) or scales is None or scales.size != 3:
        return False
    if x.layout not in (Layout.NCHW, Layout.NC4HW4):
        return False
    image = unsqueeze(convert(x, Layout.NCHW), [3])
    result = squeeze(packed(OpType.Interp, [image, constant([*scales.flat, 1.0])], op.main), [3])
    graph.replace(op, convert(result, x.layout))
    return True


def _gather_backwards(graph: Graph, op: Op) -> bool:
    x, spans = graph.input(op), spans_of(op, graph.inputs(op))
    slices = []
    for span in spans or ():
        first, last = (-1, -INT_MAX) if isinstance(span.step, int) and span.step < 0 else (0, INT_MAX)
        bounds = first if span.start is None else span.start, last if span.stop is None else span.stop, span.step
        if span.drops_axis or not all(isinstance(bound, int) for bound in bounds):
            return False
        slices.append([constant(max(bound, -INT_MAX)) for bound in bounds if isinstance(bound, int)])
    if not slices or x.layout is None:
        return False
    result = convert(x, Layout.NCHW) if x.layout == Layout.NC4HW4 else x
    for axis, numbers in enumerate(slices):
        result = slice_axis(result, axis, *numbers)
    graph.replace(op, convert(result, x.layout) if x.layout == Layout.NC4HW4 else result)
    return True


# Each returns whether it could. The bugs that need a fusion barrier are in barriers.py.
REWRITES: list[tuple[Bug, Callable[[Graph, Op], bool]]] = [
    (devices.PADS_ONLY, _repeat_pads),
    (devices.INFINITE_CLIP, _make_bounds_finite),
    (releases.SILU, _decompose_silu),
    (devices.NORM_RANK, _reshape_around_norm),
    (devices.LONG_SOFTMAX, _raise_softmax_rank),
    (devices.LARGE_AVERAGE, _average_in_parts),
    (devices.BACKWARD_SLICE, _gather_backwards),
    (devices.RESIZE_1D, _resize_as_an_image),
    (devices.BYTE_TABLE, keep_bytes_on_the_cpu),
]


@rule(*(kind for bug, _ in REWRITES for kind in bug.types))
def make_portable(graph: Graph, op: Op) -> bool:
    """Rewrite the op variants that some back end gets wrong, or that the oldest release to support lacks."""
    site = InferredSite(graph.scope, graph.facts)
    return any(
        op.type in bug.types and graph.program.min_runtime < bug.first and bug.is_in(op, site) and rewrite(graph, op)
        for bug, rewrite in REWRITES
    )


@rule(*devices.LARGE_AVERAGE.types)
def average_in_parts(graph: Graph, op: Op) -> bool:
    """Only that one of the rewrites, which `quantize` makes too, since its results run in float16."""
    is_large = devices.LARGE_AVERAGE.is_in(op, InferredSite(graph.scope, graph.facts))
    return bool(is_large) and _average_in_parts(graph, op)
