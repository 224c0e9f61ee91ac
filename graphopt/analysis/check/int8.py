"""Faults in how a model marks its int8 tensors. The runtime's own int8 bugs are in compat/devices.py."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.report import Finding
from graphopt.compat.detectors import InferredSite
from graphopt.inference.reshape import PERMUTES, RESHAPES
from graphopt.mnn import tables as t
from graphopt.mnn.int8 import data_inputs, spreads_quant_info
from graphopt.mnn.tables import Op, OpType
from graphopt.text import some

_RELU_FLAG = "in int8, a BinaryOp's own ReLU clamps at the quantized value 0, which is not this tensor's zero point"
_NO_SCALE = "the int8 scale of an output is not a positive, finite number"
_BARE_TABLE = "an int8 lookup table is applied to floats, because its input or its output has no scale and zero point"
_SPREADS = "a tensor without an int8 scale and zero point inherits those of its neighbor, which may not fit its values"
_COPY_EVERYTHING = {OpType.ConvertTensor, OpType.Identity, OpType.Concat, *RESHAPES, *PERMUTES}
_ERRORS = {_RELU_FLAG, _BARE_TABLE}


def int8_findings(site: InferredSite) -> Iterator[Finding]:
    places = defaultdict(list)
    reader_counts = Counter(tensor for op in site.scope.ops for tensor in set(op.inputs))
    for op in site.scope.ops:
        for what in _faults(op, site, reader_counts) if op.inputs and op.outputs else ():
            places[what].append(site.scope.describe(op))
    for what, found in places.items():
        yield (error if what in _ERRORS else warning)("int8", f"{what}: {some(found, 1)}")


def _faults(op: Op, site: InferredSite, reader_counts: Counter[int]) -> Iterator[str]:
    infos, main = site.int8_infos, op.main
    before, after = infos.get(op.inputs[0]), infos.get(op.outputs[0])
    if isinstance(main, t.UnaryOp) and main.tableInt8 and not (before and after):
        yield _BARE_TABLE
    if after and not 0 < after.scale < math.inf:
        yield _NO_SCALE
    if (
        spreads_quant_info(op)
        and op.type not in (OpType.If, OpType.While)
        and _passes_on_a_scale(op, site, reader_counts)
    ):
        yield _SPREADS
    has_relu = isinstance(main, t.BinaryOp) and op.type == OpType.BinaryOp and main.activationType == 1
    if has_relu and after and after.zero and infos.keys() >= set(op.inputs):
        yield _RELU_FLAG


def _passes_on_a_scale(op: Op, site: InferredSite, reader_counts: Counter[int]) -> bool:
    """To or from a tensor of other values. A copy of all of them loses nothing."""
    has_scale = [tensor in site.int8_infos for tensor in (*data_inputs(op), *op.outputs)]
    if all(has_scale) or not any(has_scale):
        return False
    source = site.source(op, 0)
    if op.type == OpType.ReLU and has_scale[-1] and source and source.type == OpType.BinaryOp:
        return reader_counts[op.inputs[0]] > 1  # alone, the ReLU hides the loss
    is_average = isinstance(op.main, t.Pool) and op.main.type == t.PoolType.AVEPOOL
    return is_average or (has_scale[-1] and op.type not in _COPY_EVERYTHING)
