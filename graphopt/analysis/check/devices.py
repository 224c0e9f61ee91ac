"""Forms that are right on MNN 3.6.1's x86 CPU, but not on some other core, back end or release."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from graphopt.analysis.check.fallbacks import fallback_findings
from graphopt.analysis.check.findings import error, some_of, warning
from graphopt.analysis.check.int8 import int8_findings
from graphopt.analysis.reports import Finding
from graphopt.compat import shapes as quirks
from graphopt.compat.clip_bounds import survives_printing
from graphopt.compat.low_memory import Grouping, breaks_dot_product_cores, grouping_of
from graphopt.compat.padding import explicit_pads, gpus_miss, stated_pads, states_both_forms
from graphopt.compat.releases import Site, Use, uses, with_integers
from graphopt.graph.facts import Facts, input_facts
from graphopt.graph.inference import UNKNOWN, Context, Fact
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope, scopes
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME, Release
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, DEPTHWISE


class InferredSite(Site):
    """A graph, with what is known of its tensors."""

    def __init__(self, scope: Scope, context: Context) -> None:
        super().__init__(scope)
        self.facts = Facts(self.producers.get, context)
        self.facts.start_from(input_facts(scope, trust_sizes=True) if scope.name is None else {})

    def fact(self, op: Op, position: int = 0) -> Fact:
        inputs = op.inputs
        return self.facts.of(inputs[position]) if position < len(inputs) else UNKNOWN

    def ops_on_data(self) -> Iterator[Op]:
        """What follows from constants and shapes alone is computed on the CPU, whatever the back end."""
        data: set[int] = set()
        for op in self.scope.ops:
            is_source = op.type in (OpType.Input, OpType.RandomUniform, OpType.RandomNormal)
            if is_source or (op.type not in READ_ONLY_SHAPES and data.intersection(op.inputs)):
                data.update(op.outputs)
                yield op


class Hazard(NamedTuple):
    code: str
    what: str
    types: Collection[OpType]
    is_in: Callable[[Op, InferredSite], object] = lambda op, site: True


def _common(op: Op) -> t.Convolution2DCommon | None:
    return op.main.common if isinstance(op.main, t.Convolution2D) else None


def _counts_padding(op: Op, site: InferredSite) -> bool:
    pool = op.main
    if not isinstance(pool, t.Pool) or pool.type != t.PoolType.AVEPOOL or pool.isGlobal:
        return False
    if pool.countType == t.AvgPoolCountType.DEFAULT:
        return pool.padType == t.PoolPadType.CAFFE and pool.pads is None and any(stated_pads(pool))
    is_padded = pool.padType == t.PoolPadType.SAME or any(stated_pads(pool))
    return pool.countType == t.AvgPoolCountType.INCLUDE_PADDING and is_padded


def _outgrows_its_input(op: Op, site: InferredSite) -> bool:
    pool, dims = op.main, site.fact(op).fixed_dims
    if not isinstance(pool, t.Pool) or pool.isGlobal or dims is None or len(dims) != 4:
        return False
    return bool((pool.padY and pool.kernelY > dims[2]) or (pool.padX and pool.kernelX > dims[3]))


def _is_padded_at_the_end(op: Op, site: InferredSite) -> bool:
    common = _common(op)
    pads = explicit_pads(common) if common else None
    return bool(common and pads and gpus_miss(common, pads, is_depthwise=op.type in DEPTHWISE))


def _states_only_pads(op: Op, site: InferredSite) -> bool:
    window = op.main if isinstance(op.main, t.Pool) else _common(op)
    return window is not None and not states_both_forms(window)


def _is_dilated(op: Op, site: InferredSite) -> bool:
    common = _common(op)
    return common is not None and max(common.dilateX * (common.kernelX > 1), common.dilateY * (common.kernelY > 1)) > 1


def _has_bound(test: Callable[[float], bool]) -> Callable[[Op, InferredSite], bool]:
    return lambda op, site: isinstance(op.main, t.Relu6) and (test(op.main.minValue) or test(op.main.maxValue))


def _on_integers(op: Op, site: InferredSite) -> bool:
    return site.fact(op, int(op.type == OpType.Select)).dtype == "int32"


def _squares_integers(op: Op, site: InferredSite) -> bool:
    return isinstance(op.main, t.UnaryOp) and op.main.opType == t.UnaryOpOperation.SQUARE and _on_integers(op, site)


def _seeks_an_extreme_integer(op: Op, site: InferredSite) -> bool:
    extremes = t.ReductionType.MAXIMUM, t.ReductionType.MINIMUM
    return isinstance(op.main, t.ReductionParam) and op.main.operation in extremes and _on_integers(op, site)


def _has_an_awkward_rank(op: Op, site: InferredSite) -> bool:
    x = site.fact(op)
    if not x.rank or x.layout == t.MNN_DATA_FORMAT.NC4HW4:
        return False
    match op.main:
        case t.LayerNorm(axis=[*axes], group=1) if op.defaultDimentionFormat != t.MNN_DATA_FORMAT.NC4HW4:
            return not quirks.norm_is_portable(x.rank, len(axes))
        case t.ReductionParam(dim=[axis], keepDims=keeps_axis):
            return not quirks.reduction_is_portable(x.rank, axis % x.rank, keeps_axis)
        case t.Axis(axis=axis):
            return not quirks.softmax_is_portable(x.rank, axis % x.rank)
    return False


def _may_overflow(op: Op, site: InferredSite) -> bool:
    dims, source = site.fact(op).dims, site.source(op, 0)
    peak = source and site.source(source, 1)
    is_shifted = peak and isinstance(peak.main, t.ReductionParam) and peak.main.operation == t.ReductionType.MAXIMUM
    if is_shifted or not dims or not isinstance(op.main, t.Axis):
        return False
    return quirks.softmax_may_overflow(dims, op.main.axis % len(dims))


def _may_race(op: Op, site: InferredSite) -> bool:
    dims = site.fact(op).dims
    return isinstance(op.main, t.Axis) and (dims is None or bool(dims and quirks.softmax_may_race(dims, op.main.axis)))


def _may_have_a_batch(axis: int) -> Callable[[Op, InferredSite], bool]:
    return lambda op, site: (site.fact(op).dims or ())[axis : axis + 1] != (1,)


def _repeats_its_first_round(op: Op, site: InferredSite) -> bool:
    """A body that reads the round's number, or that stacks a result whose shape is not worked out in each round."""
    if not isinstance(op.main, t.WhileParam) or op.main.cond_graph:
        return False
    table = site.facts.context.branches.get(op.main.body_graph)
    if table is None or not table.inputs:
        return False
    body = Site(Scope(table))
    stacked = [body.producers.get(tensor) for tensor in body.scope.outputs()[len(table.inputs) - 1 :]]
    stops = [last and last.type == OpType.StridedSlice and body.source(last, 2) for last in stacked]
    reads_its_number = any(table.inputs[0] in reader.inputs for reader in body.scope.ops)
    return reads_its_number or not all(stop and stop.type != OpType.Const for stop in stops)


def _combines_its_updates(op: Op, site: InferredSite) -> bool:
    return isinstance(op.main, t.BinaryOp) and op.main.opType >= 0


def _sums_two_elements(op: Op, site: InferredSite) -> bool:
    dims, axis = site.fact(op).dims, site.fact(op, 1).value
    return bool(dims and axis is not None and axis.size == 1 and dims[int(axis.item()) % len(dims)] == 2)


def _ranks_on_the_gpu(op: Op, site: InferredSite) -> bool:
    """Each hands a TopK of a packed tensor back to the CPU."""
    return site.fact(op).layout != t.MNN_DATA_FORMAT.NC4HW4


def _ranks_many_on_the_gpu(op: Op, site: InferredSite) -> bool:
    k = site.fact(op, 1).constant
    return _ranks_on_the_gpu(op, site) and (k is None or k.max(initial=0) > 8)


def _gathers_bytes(op: Op, site: InferredSite) -> bool:
    """From a constant that nothing keeps on the CPU, as being the op's third input does."""
    source = site.source(op, 0)
    is_stored = source is not None and source.type == OpType.Const
    return is_stored and site.fact(op).dtype in ("uint8", "int8") and op.inputs[0] not in op.inputs[2:]


def _has_blocks_off_the_pointwise_path(op: Op, site: InferredSite) -> bool:
    common, grouping = _common(op), grouping_of(op)
    if common is None or grouping is None or not grouping.has_blocks:
        return False
    return grouping.area > 1 or (common.strideX, common.strideY) != (1, 1) or explicit_pads(common) != [0] * 4


def _grouping_hazard(code: str, what: str, test: Callable[[Grouping], object]) -> Hazard:
    return Hazard(code, what, {OpType.Convolution}, with_integers(test))


ENCODING_HAZARDS = (
    _grouping_hazard(
        "low-memory",
        "blocks that 16 does not divide crash in low-memory mode on ARM cores with plain NEON, such as Cortex-A53, "
        "and with i8mm unless 8 does",
        lambda grouping: grouping.has_blocks and grouping.block % 16,
    ),
    _grouping_hazard(
        "low-memory",
        "4 bits on so few or so uneven input channels crash or are wrong in low-memory mode on ARM cores with dot "
        "products, such as Cortex-A76",
        breaks_dot_product_cores,
    ),
    _grouping_hazard(
        "low-memory",
        "blocks that 32 does not divide are wrong on a 1x1 kernel in Metal's low-memory mode",
        lambda grouping: grouping.has_blocks and grouping.area == 1 and grouping.block % 32,
    ),
    _grouping_hazard(
        "width",
        "2 and 3 bits fail in low-memory mode on OpenCL's buffers and on Metal before the A14, and with the LLM "
        "engine's use_mmap",
        lambda grouping: grouping.bits < 4,
    ),
    _grouping_hazard(
        "width",
        "in low-memory mode, 4 bits need OpenCL's buffer mode; its image mode is wrong",
        lambda grouping: grouping.bits == 4,
    ),
    _grouping_hazard(
        "width",
        "5 to 7 bits save only disk, since the CPU widens them to 8 on loading, and they are wrong in low-memory mode "
        "on OpenCL's buffers",
        lambda grouping: 4 < grouping.bits < 8,
    ),
    Hazard(
        "vulkan",
        "Vulkan's buffer build, which is not its default, misreads blocks except on a plain 1x1 kernel",
        {OpType.Convolution},
        _has_blocks_off_the_pointwise_path,
    ),
    _grouping_hazard(
        "vulkan",
        "Vulkan's buffer build, which is not its default, fails on a 1x1 kernel of integers unless 4 divides its "
        "input channels",
        lambda grouping: grouping.area == 1 and grouping.inputs % 4,
    ),
    Hazard(
        "vulkan",
        "Vulkan misreads a table of bytes in this form; `graphopt optimize` mends it",
        {OpType.Gather, OpType.GatherV2},
        _gathers_bytes,
    ),
)
OP_HAZARDS = (
    Hazard(
        "copy",
        "on a batch, a backward slice of over three axes can crash or overwrite a tensor; `graphopt optimize` mends it",
        {OpType.StridedSlice},
        lambda op, site: quirks.steps_backwards_wrongly(op, list(map(site.facts.of, op.inputs))),
    ),
    Hazard(
        "resize",
        "a 1-D resize by scales reads unset memory, and is wrong now and then; `graphopt optimize` mends it",
        {OpType.Interp},
        lambda op, site: quirks.lacks_a_width_scale(list(map(site.facts.of, op.inputs))),
    ),
    Hazard(
        "softmax",
        "along a short axis that is not the last, the CPU clips logits to ±87",
        {OpType.Softmax},
        _may_overflow,
    ),
    Hazard(
        "gpu",
        "Metal and Vulkan ignore `pads` unless padX and padY repeat them",
        {*CONVOLUTIONS, OpType.Pooling},
        _states_only_pads,
    ),
    Hazard("gpu", "Metal and Vulkan leave the padding out of an average", {OpType.Pooling}, _counts_padding),
    Hazard(
        "gpu", "Metal and Vulkan cut short a pool that is larger than its input", {OpType.Pooling}, _outgrows_its_input
    ),
    Hazard(
        "gpu",
        "Metal, Vulkan or OpenCL can miss padding that is only at the end, or mostly there",
        CONVOLUTIONS,
        _is_padded_at_the_end,
    ),
    Hazard("gpu", "OpenCL ignores the dilation of a deconvolution", DECONVOLUTIONS, _is_dilated),
    Hazard("gpu", "OpenCL crashes on a clip with an infinite bound", {OpType.ReLU6}, _has_bound(math.isinf)),
    Hazard(
        "gpu",
        "OpenCL keeps only six decimals of a clip's bounds",
        {OpType.ReLU6},
        _has_bound(lambda bound: not survives_printing(bound)),
    ),
    Hazard(
        "gpu",
        "OpenCL and Metal square integers in float32, exactly only up to 4,096",
        {OpType.UnaryOp},
        _squares_integers,
    ),
    Hazard("gpu", "OpenCL selects integers as if they were floats", {OpType.Select}, _on_integers),
    Hazard(
        "gpu",
        "OpenCL's image mode is wrong at this rank and axis",
        {OpType.LayerNorm, OpType.Reduction, OpType.Softmax},
        _has_an_awkward_rank,
    ),
    Hazard(
        "gpu",
        "OpenCL and Vulkan crash if this op is given an axis",
        {OpType.GatherElements, OpType.ScatterElements},
        lambda op, site: len(op.inputs) > (2 if op.type == OpType.GatherElements else 3),
    ),
    Hazard(
        "float16",
        "in float16 on ARM, MNN 3.5.0 to 3.6.1 take the alignCorners of a 2-D GridSample at random",
        {OpType.GridSample},
        lambda op, site: site.fact(op).rank != 5,
    ),
    Hazard(
        "float16",
        "in float16 and on GPUs, this loop's round number stays 0, or all that it stacks equals the first round's",
        {OpType.While},
        _repeats_its_first_round,
    ),
    Hazard(
        "vulkan",
        "Vulkan can be wrong along a long axis; `graphopt optimize` mends it where the rank is known",
        {OpType.Softmax},
        _may_race,
    ),
    Hazard("vulkan", "Vulkan is wrong along an axis of length 2", {OpType.CumSum}, _sums_two_elements),
    Hazard(
        "vulkan",
        "Vulkan is wrong on a batch of more than one",
        {OpType.DeconvolutionDepthwise},
        lambda op, site: len(op.inputs) == 1 and _may_have_a_batch(0)(op, site),
    ),
    # For these no other form is known, so a conversion writes them, and says so.
    Hazard("opencl", "OpenCL is wrong about the extremes of integers", {OpType.Reduction}, _seeks_an_extreme_integer),
    Hazard("opencl", "OpenCL is wrong on a batch of more than one sequence", {OpType.LSTM}, _may_have_a_batch(1)),
    Hazard("opencl", "OpenCL is wrong unless this runs forwards, on one sequence", {OpType.RNN}),
    Hazard(
        "opencl",
        "OpenCL can lose the updates of a scatter that adds or multiplies",
        {OpType.ScatterNd, OpType.ScatterElements},
        _combines_its_updates,
    ),
    Hazard(
        "opencl",
        "OpenCL and Vulkan can miss some of the largest values if k is above 8",
        {OpType.TopKV2},
        _ranks_many_on_the_gpu,
    ),
    Hazard(
        "vulkan",
        "Vulkan cannot rank integers, which a TopK's indices need",
        {OpType.TopKV2},
        lambda op, site: _ranks_on_the_gpu(op, site) and _on_integers(op, site),
    ),
)


def _sites(document: Document) -> list[InferredSite]:
    context = Context.of(document.net)
    return [InferredSite(scope, context) for scope in scopes(document.net)]


def device_findings(document: Document) -> Iterator[Finding]:
    sites = _sites(document)
    yield from _findings(sites, (*OP_HAZARDS, *ENCODING_HAZARDS))
    for site in sites:
        yield from int8_findings(site, site.facts)
    yield from fallback_findings(op for site in sites for op in site.ops_on_data())


def warnings_of(document: Document, hazards: Sequence[Hazard]) -> list[str]:
    return [finding.message for finding in _findings(_sites(document), hazards)]


def _findings(sites: Iterable[InferredSite], hazards: Sequence[Hazard]) -> Iterator[Finding]:
    places: list[list[str]] = [[] for _ in hazards]
    for site in sites:
        for op in site.ops_on_data():
            for hazard, found in zip(hazards, places, strict=True):
                if op.type in hazard.types and hazard.is_in(op, site):
                    found.append(site.scope.describe(op))
    for hazard, found in zip(hazards, places, strict=True):
        if found:
            yield warning(hazard.code, f"{hazard.what}: {some_of(found)}")


def release_findings(document: Document, floor: Release | None) -> Iterator[Finding]:
    """A form that `floor` lacks is an error. Without one, a form that the default floor lacks is a warning."""
    newer: defaultdict[str, list[Use]] = defaultdict(list)
    for use in uses(document):
        if use.form.first > (floor or DEFAULT_MIN_RUNTIME):
            newer[use.form.what].append(use)
    for what, found in newer.items():
        need = f"MNN {found[0].release} is needed for {what}; an older one {found[0].form.before}"
        yield (error if floor else warning)("min-runtime", f"{need}: {some_of([use.where for use in found])}")
