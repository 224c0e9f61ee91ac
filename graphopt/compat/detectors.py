"""How to spot each bug in devices.py: tests of an op, given what is inferred of its tensors."""

import math
from collections.abc import Callable
from functools import cached_property

from graphopt.compat import shapes
from graphopt.compat.bug import Site
from graphopt.compat.low_memory import grouping_of
from graphopt.compat.padding import gpus_miss
from graphopt.inference import UNKNOWN, Context, Fact
from graphopt.inference.facts import Facts, input_facts
from graphopt.mnn import tables as t
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.int8 import breaks_i8mm, outgrows_an_image
from graphopt.mnn.padding import explicit_pads, is_pointwise, stated_pads, states_pads_both_ways
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.weights import DEPTHWISE, Weights

_BEFORE_ANY_START = -(2**30)


class InferredSite(Site):
    """A graph, with what is known of its tensors."""

    def __init__(self, scope: Scope, facts: Facts) -> None:
        super().__init__(scope)
        self.facts = facts

    def producer(self, tensor: int) -> Op | None:
        return self.facts.producer(tensor)

    def fact(self, op: Op, position: int = 0) -> Fact:
        inputs = op.inputs
        return self.facts.of(inputs[position]) if position < len(inputs) else UNKNOWN

    @cached_property
    def at_any_size(self) -> Facts:
        """What holds however the inputs are resized."""
        facts = Facts(self.facts.producer, self.facts.context)
        facts.start_from(input_facts(self.scope) if self.scope.name is None else {})
        return facts

    @cached_property
    def int8_infos(self) -> dict[int, t.TensorQuantInfo]:
        """The scale and zero point of each tensor that has its own."""
        infos = ((describe.index, describe.quantInfo) for describe in self.scope.describes)
        return {tensor: info for tensor, info in infos if info and info.type == t.DataType.DT_INT8}


def sites_of(net: t.Net) -> list[InferredSite]:
    """One for each graph, with the model's inputs at the sizes that they declare."""
    context, sites = Context.of(net), []
    for scope in scopes(net):
        facts = Facts(Site(scope).producer, context)
        facts.start_from(input_facts(scope, trust_sizes=True) if scope.name is None else {})
        sites.append(InferredSite(scope, facts))
    return sites


def _common(op: Op) -> t.Convolution2DCommon | None:
    return op.main.common if isinstance(op.main, t.Convolution2D) else None


def counts_padding(op: Op, site: InferredSite) -> bool:
    pool = op.main
    if not isinstance(pool, t.Pool) or pool.type != t.PoolType.AVEPOOL or pool.isGlobal:
        return False
    if pool.countType == t.AvgPoolCountType.DEFAULT:
        return pool.padType == t.PoolPadType.CAFFE and pool.pads is None and any(stated_pads(pool))
    is_padded = pool.padType == t.PoolPadType.SAME or any(stated_pads(pool))
    return pool.countType == t.AvgPoolCountType.INCLUDE_PADDING and is_padded


def averages_too_many(op: Op, site: InferredSite) -> bool:
    """At the sizes that the inputs declare."""
    pool = op.main
    if not isinstance(pool, t.Pool | t.Pool3D) or pool.type != t.PoolType.AVEPOOL or not op.inputs:
        return False
    if pool.isGlobal:
        x = site.facts.as_declared.of(op.inputs[0])
        return x.rank == 4 and shapes.pool_loses_terms(x.dims)
    return isinstance(pool, t.Pool) and pool.kernelX * pool.kernelY > shapes.MOST_POOLED


def outgrows_its_input(op: Op, site: InferredSite) -> bool:
    pool, dims = op.main, site.fact(op).fixed_dims
    if not isinstance(pool, t.Pool) or pool.isGlobal or dims is None or len(dims) != 4:
        return False
    return bool((pool.padY and pool.kernelY > dims[2]) or (pool.padX and pool.kernelX > dims[3]))


def is_padded_at_the_end(op: Op, site: InferredSite) -> bool:
    common = _common(op)
    pads = explicit_pads(common) if common else None
    return bool(common and pads and gpus_miss(common, pads, is_depthwise=op.type in DEPTHWISE))


def states_only_pads(op: Op, site: InferredSite) -> bool:
    window = op.main if isinstance(op.main, t.Pool) else _common(op)
    return window is not None and not states_pads_both_ways(window)


def is_dilated(op: Op, site: InferredSite) -> bool:
    common = _common(op)
    return common is not None and max(common.dilateX * (common.kernelX > 1), common.dilateY * (common.kernelY > 1)) > 1


def has_bound(test: Callable[[float], bool]) -> Callable[[Op, InferredSite], bool]:
    return lambda op, site: isinstance(op.main, t.Relu6) and (test(op.main.minValue) or test(op.main.maxValue))


def on_integers(op: Op, site: InferredSite) -> bool:
    return site.fact(op, int(op.type == OpType.Select)).dtype == "int32"


def squares_integers(op: Op, site: InferredSite) -> bool:
    return isinstance(op.main, t.UnaryOp) and op.main.opType == t.UnaryOpOperation.SQUARE and on_integers(op, site)


def seeks_an_extreme_integer(op: Op, site: InferredSite) -> bool:
    extremes = t.ReductionType.MAXIMUM, t.ReductionType.MINIMUM
    return isinstance(op.main, t.ReductionParam) and op.main.operation in extremes and on_integers(op, site)


def has_an_awkward_rank(op: Op, site: InferredSite) -> bool:
    x = site.fact(op)
    if not x.rank or x.layout == t.MNN_DATA_FORMAT.NC4HW4:
        return False
    match op.main:
        case t.LayerNorm(axis=[*axes], group=1) if op.defaultDimentionFormat != t.MNN_DATA_FORMAT.NC4HW4:
            return not shapes.norm_is_portable(x.rank, len(axes))
        case t.ReductionParam(dim=[axis], keepDims=keeps_axis):
            return not shapes.reduction_is_portable(x.rank, axis % x.rank, keeps_axis)
        case t.Axis(axis=axis):
            return not shapes.softmax_is_portable(x.rank, axis % x.rank)
    return False


def may_overflow(op: Op, site: InferredSite) -> bool:
    dims, source = site.fact(op).dims, site.source(op, 0)
    peak = source and site.source(source, 1)
    is_shifted = peak and isinstance(peak.main, t.ReductionParam) and peak.main.operation == t.ReductionType.MAXIMUM
    if is_shifted or not dims or not isinstance(op.main, t.Axis):
        return False
    return shapes.softmax_may_overflow(dims, op.main.axis % len(dims))


def may_race(op: Op, site: InferredSite) -> bool:
    dims = site.fact(op).dims
    return isinstance(op.main, t.Axis) and (dims is None or bool(dims and shapes.softmax_may_race(dims, op.main.axis)))


def may_have_a_batch(axis: int) -> Callable[[Op, InferredSite], bool]:
    return lambda op, site: (site.fact(op).dims or ())[axis : axis + 1] != (1,)


def repeats_its_first_iteration(op: Op, site: InferredSite) -> bool:
    """A body that reads the iteration's number, or stacks a result whose shape is not computed in each iteration."""
    if not isinstance(op.main, t.WhileParam) or op.main.cond_graph:
        return False
    table = site.facts.context.branches.get(op.main.body_graph)
    if table is None or not table.inputs:
        return False
    body = Site(Scope(table))
    stacked = [body.producer(tensor) for tensor in body.scope.outputs()[len(table.inputs) - 1 :]]
    stops = [last and last.type == OpType.StridedSlice and body.source(last, 2) for last in stacked]
    reads_its_number = any(table.inputs[0] in reader.inputs for reader in body.scope.ops)
    return reads_its_number or not all(stop and stop.type != OpType.Const for stop in stops)


def combines_its_updates(op: Op, site: InferredSite) -> bool:
    return isinstance(op.main, t.BinaryOp) and op.main.opType >= 0


def sums_two_elements(op: Op, site: InferredSite) -> bool:
    dims, axis = site.fact(op).dims, site.fact(op, 1).value
    is_short = dims and axis is not None and axis.size == 1 and dims[int(axis.item()) % len(dims)] == 2
    return bool(is_short) and not on_integers(op, site)


def ranks_on_the_gpu(op: Op, site: InferredSite) -> bool:
    """Each GPU back end hands a TopK of an NC4HW4 tensor back to the CPU."""
    return site.fact(op).layout != t.MNN_DATA_FORMAT.NC4HW4


def ranks_many_on_the_gpu(op: Op, site: InferredSite) -> bool:
    k = site.fact(op, 1).constant
    return ranks_on_the_gpu(op, site) and (k is None or k.max(initial=0) > 8)


def gathers_bytes(op: Op, site: InferredSite) -> bool:
    """From a constant that nothing keeps on the CPU, as being the op's third input does."""
    source = site.source(op, 0)
    is_stored = source is not None and source.type == OpType.Const
    return is_stored and site.fact(op).dtype in ("uint8", "int8") and op.inputs[0] not in op.inputs[2:]


def has_blocks_off_the_pointwise_path(op: Op, site: InferredSite) -> bool:
    common, grouping = _common(op), grouping_of(op)
    if common is None or grouping is None or not grouping.has_blocks:
        return False
    return not is_pointwise(common)


def steps_backwards(op: Op, site: InferredSite) -> bool:
    """With a negative step, a StridedSlice may copy beyond the end of its output.

    With more than three axes it repeats its copies. And it goes on to the index that equals its rank, even if it should
    stop before.
    """
    main, rank = op.main, site.fact(op).rank
    if not isinstance(main, t.StridedSliceParam):
        return False
    steps, stops = site.fact(op, 4 if main.fromType else 3).constant, site.fact(op, 2).constant
    if steps is None or steps.min(initial=0) >= 0:
        return False
    if rank not in (1, 2, 3) or stops is None or stops.size != steps.size:
        return True
    pairs = enumerate(zip(steps.flat, stops.flat, strict=True))
    ends = [stop for at, (step, stop) in pairs if step < 0 and not main.endMask >> at & 1]
    return not all(0 <= stop <= rank or stop <= _BEFORE_ANY_START for stop in ends)


def lacks_a_width_scale(op: Op, site: InferredSite) -> bool:
    """An Interp of three axes by float scales takes the scale of a fourth from memory that was never written."""
    return len(op.inputs) == 2 and site.fact(op).rank == 3 and site.fact(op, 1).dtype == "float32"


def has_float_weights_in_int8(op: Op, site: InferredSite) -> bool:
    weights = Weights.of(op) if op in site.int8_convolutions else None
    return weights is not None and weights.encoding == FLOAT32 and not (weights.int8_data or weights.are_inputs)


def has_outputs_that_break_i8mm(op: Op, site: InferredSite) -> bool:
    is_in_int8 = op in site.int8_convolutions and not has_float_weights_in_int8(op, site)
    return is_in_int8 and breaks_i8mm(op, site.at_any_size.of(op.outputs[0]).dims)


def outgrows_an_image_in_int8(op: Op, site: InferredSite) -> bool:
    ends = op.inputs[0], op.outputs[0]
    return op in site.int8_convolutions and any(outgrows_an_image(site.facts.of(tensor).dims) for tensor in ends)


def has_an_int8_tail(op: Op, site: InferredSite) -> bool:
    if not site.int8_infos.keys() >= {*op.inputs, *op.outputs}:
        return False
    y = site.facts.of(op.outputs[0])
    is_a_multiple_of_four = math.prod(size for size in y.dims or () if isinstance(size, int)) % 4 == 0
    return y.layout not in (None, t.MNN_DATA_FORMAT.NC4HW4) and not is_a_multiple_of_four


def takes_a_signed_int8_maximum(op: Op, site: InferredSite) -> bool:
    before, after = site.int8_infos.get(op.inputs[0]), site.int8_infos.get(op.outputs[0])
    if not (isinstance(op.main, t.Pool) and op.main.type == t.PoolType.MAXPOOL and before):
        return False
    is_in_int8 = after is None or (after.scale, after.zero) == (before.scale, before.zero)
    return is_in_int8 and not (before.zero >= 0 and _is_rectified(site.source(op, 0)))


def _is_rectified(op: Op | None) -> bool:
    weights = Weights.of(op)
    if weights:
        return weights.common.relu or weights.common.relu6
    return op is not None and op.type == OpType.ReLU and not (isinstance(op.main, t.Relu) and op.main.slope)
