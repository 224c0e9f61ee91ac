"""Which records the runtime loads correctly from a weight file.

The op's type decides, not its parameter table: Dilation2D has a convolution's table, and crashes when external.
docs/reference/external-weights.md lists the cases, and the tests run each one.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.records import BLOB_TYPES, Record, records, size_of
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Blob, Convolution2D, LayerNorm, Net, Op, OpType, Scale
from graphopt.mnn.weights import ANY_CONVOLUTION, INT8_CONVOLUTIONS, Weights
from graphopt.wire.flatbuf.table import Table, has_unknown

NEWER_FIELDS = "the op has fields from a newer MNN, which may change what its weights mean"
_INT8_WEIGHTS = "the convolution's int8 parameters have no external form"
_INLINE_ONLY = "the runtime reads this op's weights only from the model file"


def _convolution(op: Op, conv: Convolution2D, in_int8: bool) -> str | None:
    weights = Weights(op, conv)
    if weights.are_inputs:
        return "the convolution takes its weights from its inputs"
    if weights.int8_data:
        return _INT8_WEIGHTS
    if not size_of(conv.bias):
        return "the convolution has no bias, which an external one needs"
    if weights.encoding == FLOAT32 and op.type in INT8_CONVOLUTIONS:
        return "the convolution has no weights"
    if in_int8 and conv.weight is not None:
        if weights.encoding == FLOAT32:
            return "between int8 tensors, an external float convolution crashes the runtime"
        return "the runtime would switch this convolution to int8 if it were external"
    return weights.encoding.external_fault(conv)


def _scale(op: Op, scale: Scale, in_int8: bool) -> str | None:
    if not size_of(scale.scaleData) or (scale.biasData and scale.biasData.nbytes != size_of(scale.scaleData)):
        return "the Scale's bias and factors differ in length"
    return None


def _layer_norm(op: Op, norm: LayerNorm, in_int8: bool) -> str | None:
    if size_of(norm.gamma) != size_of(norm.beta) or not size_of(norm.gamma):
        return "the LayerNorm lacks a matching gamma and beta, and would compute something else if external"
    return None


def _constant(op: Op, blob: Blob, in_int8: bool) -> str | None:
    if blob.dataType not in BLOB_TYPES:
        return f"the runtime does not support {blob.dataType.name} constants"
    field, _, itemsize = BLOB_TYPES[blob.dataType]
    if size_of(getattr(blob, field)) != math.prod(blob.dims or ()) * itemsize:
        return "the constant's data does not match its shape, and would overrun memory if external"
    return None


_RULES: dict[OpType, tuple[type[Table], Callable[[Op, Any, bool], str | None]]] = {
    **dict.fromkeys(ANY_CONVOLUTION, (Convolution2D, _convolution)),
    OpType.Scale: (Scale, _scale),
    OpType.LayerNorm: (LayerNorm, _layer_norm),
    OpType.Const: (Blob, _constant),
    OpType.TrainableParam: (Blob, _constant),
}

# MNN 3.6.1 cannot load these ops at all, so nothing can show where their weights are safe. They stay put.
UNJUDGED = frozenset({OpType.FusedLinear, OpType.GatedRMSNorm})


def obstacles(net: Net) -> Iterator[tuple[Record, str | None]]:
    """Each record, with the reason that it may not be external, or None if it may."""
    in_int8 = {op for scope in scopes(net) for op in int8_convolutions(scope)}
    for record in records(net):
        op = record.op
        table_type, rule = _RULES.get(op.type, (None, None))
        if has_unknown(op):
            yield record, NEWER_FIELDS
        elif op.type in UNJUDGED:
            yield record, "the op is newer than MNN 3.6.1"
        elif op.type in INT8_CONVOLUTIONS and record.table is not op.main:
            yield record, _INT8_WEIGHTS
        elif rule is None or record.table is not op.main or type(op.main) is not table_type:
            yield record, _INLINE_ONLY
        else:
            yield record, rule(op, op.main, op in in_int8)
