"""The traps of computing in int8."""

import math
from collections import defaultdict
from collections.abc import Iterator

from graphopt.analysis.check.findings import error, some_of, warning
from graphopt.analysis.reports import Finding
from graphopt.compat.releases import Site
from graphopt.graph.facts import Facts
from graphopt.graph.inference.reshape import PERMUTES, RESHAPES
from graphopt.mnn import tables as t
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.int8 import breaks_i8mm, data_inputs, outgrows_an_image, spreads_grids
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.weights import Weights

_RELU_FLAG = "in int8, a BinaryOp's own ReLU clamps at level 0, which is not this tensor's zero point"
_NO_SCALE = "the int8 grid of an output has no usable scale"
_BARE_TABLE = "a table of int8 levels is applied to floats, unless the tensors on both sides have a grid"
_SPREADS = "a tensor without an int8 grid inherits its neighbor's, which was not measured on it"
_MAXIMUM = "on x86, a maximum in int8 is wrong wherever levels below and above 0 meet"
_TAIL = "on ARM, int8 arithmetic on an unpacked tensor skips its last elements unless 4 divides their number"
_I8MM = "on ARM cores with i8mm, int8 is wrong in the last of an odd number of pixels, with 8n + 1 to 8n + 4 outputs"
_FLOAT_WEIGHTS = "before MNN 3.6.1, a convolution with float weights between int8 tensors can crash"
_TOO_LARGE = "on Vulkan and in OpenCL's image mode, an int8 convolution is wrong on tensors too large for an image"
_COPY_EVERYTHING = {OpType.ConvertTensor, OpType.Identity, OpType.Concat, *RESHAPES, *PERMUTES}
_ERRORS = {_RELU_FLAG, _BARE_TABLE}


def int8_findings(site: Site, facts: Facts) -> Iterator[Finding]:
    grids = {
        describe.index: info
        for describe in site.scope.describes
        if (info := describe.quantInfo) and info.type == t.DataType.DT_INT8
    }
    places = defaultdict(list)
    for op in site.scope.ops:
        for what in _faults(op, site, grids, facts) if op.inputs and op.outputs else ():
            places[what].append(site.scope.describe(op))
    for what, found in places.items():
        yield (error if what in _ERRORS else warning)("int8", f"{what}: {some_of(found)}")


def _faults(op: Op, site: Site, grids: dict[int, t.TensorQuantInfo], facts: Facts) -> Iterator[str]:
    before, after, main = grids.get(op.inputs[0]), grids.get(op.outputs[0]), op.main
    if isinstance(main, t.UnaryOp) and main.tableInt8 and not (before and after):
        yield _BARE_TABLE
    if after and not 0 < after.scale < math.inf:
        yield _NO_SCALE
    if spreads_grids(op) and op.type not in (OpType.If, OpType.While) and _passes_on_a_grid(op, site, grids):
        yield _SPREADS
    weights = Weights.of(op) if op in site.int8_convolutions else None
    if weights and weights.encoding == FLOAT32 and not (weights.int8_data or weights.are_inputs):
        yield _FLOAT_WEIGHTS
    elif weights and breaks_i8mm(op):
        yield _I8MM
    if weights and any(outgrows_an_image(facts.of(tensor).dims) for tensor in (op.inputs[0], op.outputs[0])):
        yield _TOO_LARGE
    if isinstance(main, t.BinaryOp) and op.type == OpType.BinaryOp and after and grids.keys() >= set(op.inputs):
        if main.activationType == 1 and after.zero:
            yield _RELU_FLAG
        fact = facts.of(op.outputs[0])
        if fact.layout not in (None, t.MNN_DATA_FORMAT.NC4HW4) and not _is_a_multiple_of_four(fact.dims or ()):
            yield _TAIL
    if isinstance(main, t.Pool) and main.type == t.PoolType.MAXPOOL and before:
        is_in_int8 = after is None or (after.scale, after.zero) == (before.scale, before.zero)
        if is_in_int8 and not (before.zero >= 0 and _is_rectified(site.source(op, 0))):
            yield _MAXIMUM


def _passes_on_a_grid(op: Op, site: Site, grids: dict[int, t.TensorQuantInfo]) -> bool:
    """To or from a tensor of other values. A copy of all of them loses nothing."""
    has_grid = [tensor in grids for tensor in (*data_inputs(op), *op.outputs)]
    if all(has_grid) or not any(has_grid):
        return False
    source = site.source(op, 0)
    if op.type == OpType.ReLU and has_grid[-1] and source and source.type == OpType.BinaryOp:
        return site.reader_counts[op.inputs[0]] > 1  # alone, the ReLU hides the loss
    is_average = isinstance(op.main, t.Pool) and op.main.type == t.PoolType.AVEPOOL
    return is_average or (has_grid[-1] and op.type not in _COPY_EVERYTHING)


def _is_rectified(op: Op | None) -> bool:
    weights = Weights.of(op)
    if weights:
        return weights.common.relu or weights.common.relu6
    return op is not None and op.type == OpType.ReLU and not (isinstance(op.main, t.Relu) and op.main.slope)


def _is_a_multiple_of_four(dims: tuple[object, ...]) -> bool:
    return math.prod(size for size in dims if isinstance(size, int)) % 4 == 0
