"""Checks of each record's size and encoding against its op."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.report import Finding
from graphopt.compat.low_memory import fault_everywhere, grouping_of
from graphopt.errors import FormatError
from graphopt.mnn.contents import element_count, main_values, weights_in
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT16, FLOAT32, BitPacked, Integers
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.records import BLOB_TYPES, Record, external_of, records, size_of
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Blob, Convolution2D, Convolution2DCommon, LayerNorm, Op, OpType, Scale
from graphopt.mnn.weights import ANY_CONVOLUTION, DEPTHWISE, INT8_CONVOLUTIONS, Weights
from graphopt.wire.flatbuf.table import has_unknown

_LARGE_CONSTANT = 1024

# A finding whose message still lacks the op's name.
Problems = Iterator[Finding]


def weight_findings(document: Document) -> Iterator[Finding]:
    faulty: set[Op] = set()
    for scope in scopes(document.net):
        in_int8 = int8_convolutions(scope)
        for op in scope.ops:
            if op.main is None or has_unknown(op) or external_of(op.main):  # still set if it could not be bound
                faulty.add(op)
                continue
            for problem in _problems(op, op in in_int8):
                yield replace(problem, message=f"{scope.describe(op)}: {problem.message}")
                if problem.severity == "error":
                    faulty.add(op)
    yield from _zero_findings([record for record in records(document.net) if record.op not in faulty])


def _problems(op: Op, in_int8: bool) -> Problems:
    match op.main:
        case Convolution2D() as conv if op.type in ANY_CONVOLUTION and not Weights(op, conv).are_inputs:
            try:
                yield from _convolution(Weights(op, conv), in_int8)
            except FormatError as fault:
                yield error("weight-size", str(fault))
        case Blob() as blob:
            yield from _constant(blob)
        case Scale(scaleData=factors, biasData=bias, channels=channels):
            count = size_of(factors) // 4
            if not count or count < channels or size_of(bias) not in (0, size_of(factors)):
                yield error(
                    "weight-size", f"it has {channels} channels, {count} factors and {size_of(bias) // 4} biases"
                )
        case LayerNorm(gamma=gamma, beta=beta) if size_of(gamma) != size_of(beta):
            if gamma and beta:
                yield error("weight-size", "its gamma and beta differ in length")
            else:
                yield warning("ignored-weights", "the runtime ignores a gamma or a beta that lacks the other")


def _constant(blob: Blob) -> Problems:
    dims = blob.dims or []
    if any(size <= 0 for size in dims):
        return
    if blob.dataType not in BLOB_TYPES:
        yield error("encoding", f"the runtime crashes on {blob.dataType.name} constants")
        return
    field, _, itemsize = BLOB_TYPES[blob.dataType]
    held, needed = size_of(getattr(blob, field)), math.prod(dims) * itemsize
    if held != needed:
        yield (error if held < needed else warning)(
            "weight-size", f"its shape {dims} needs {needed:,} bytes, not {held:,}"
        )


def _convolution(weights: Weights, in_int8: bool) -> Problems:
    op, conv, common = weights.op, weights.table, weights.common
    if min(common.outputCount, common.kernelX, common.kernelY, common.group) < 1:
        raise FormatError("its channel counts or kernel size are missing")
    if op.type == OpType.Deconvolution and weights.is_grouped():
        yield error("unsupported-op", "the runtime gets a grouped Deconvolution wrong; it needs one op for each group")
    # Decoding raises if the encoding is inconsistent.
    _match_shape(op, common, weights.int8_data.nbytes if weights.int8_data else weights.values().size)
    biases = max(size_of(conv.bias), size_of(conv.symmetricQuan.bias) if conv.symmetricQuan else 0) // 4
    if biases < common.outputCount:
        raise FormatError(f"it has {biases:,} biases for {common.outputCount:,} output channels")
    if weights.encoding != FLOAT32 and not weights.int8_data:
        yield from _encoding(weights, in_int8)


def _match_shape(op: Op, common: Convolution2DCommon, count: int) -> None:
    per_input = common.outputCount * common.kernelY * common.kernelX
    if op.type in DEPTHWISE:
        fits = count == per_input
    elif common.inputCount > 0:  # some converters count the inputs of one group, others of all
        fits = count in (per_input * common.inputCount, per_input * common.inputCount / common.group)
    else:
        fits = count > 0 and count % per_input == 0
    if not fits:
        raise FormatError(
            f"{count:,} weights do not fit {common.outputCount} outputs, {common.inputCount} inputs, "
            f"{common.group} group(s) and a {common.kernelY}x{common.kernelX} kernel"
        )


def _encoding(weights: Weights, in_int8: bool) -> Problems:
    conv, encoding = weights.table, weights.encoding
    keys = [argument.key or "" for argument in conv.sparseParameter.args or ()] if conv.sparseParameter else []
    if keys != sorted(keys):
        yield error("encoding", "the arguments of its sparseParameter are not sorted by key")
    if (
        in_int8
        and conv.weight is None
        and (encoding == FLOAT16 or (isinstance(encoding, BitPacked) and encoding.bits <= 4))
    ):
        yield error("encoding", "between int8 tensors, the runtime needs 8-bit or float32 weights")
    if isinstance(encoding, Integers) and (in_int8 or weights.op.type in INT8_CONVOLUTIONS):
        return
    if fault := encoding.fault(conv):
        yield error("encoding", fault)
    if (grouping := grouping_of(weights.op)) and (fault := fault_everywhere(weights, grouping)):
        yield warning("low-memory", f"it gives wrong results in low-memory mode, because {fault}")


def _zero_findings(sound: list[Record]) -> Iterator[Finding]:
    """MNNConvert turns an external model into one of zeros, and leaves only the small constants."""
    layers = [record for record in sound if _holds_learned_weights(record)]
    zero = []
    for record in layers:
        try:
            with np.errstate(all="ignore"):  # NaN is not zero, and NumPy need not print about it
                if not any(chunk.any() for chunk in main_values(record).chunks()):
                    zero.append(record)
        except FormatError as fault:
            yield error("weight-size", f"{record}: {fault}")
    zero_convolutions = [record for record in zero if isinstance(record.table, Convolution2D)]
    if zero and len(zero) == len(layers):
        yield warning("zero-weights", "all its weights are zero, as when MNNConvert rewrites an external model")
    elif zero_convolutions:
        number = len(zero_convolutions)
        yield warning(
            "zero-weights", f"the weights of {number} convolution(s) are all zero, first {zero_convolutions[0]}"
        )


def _holds_learned_weights(record: Record) -> bool:
    if weights := weights_in(record):
        return bool(weights.count) and not weights.int8_data
    return record.nbytes > 0 and element_count(record) > _LARGE_CONSTANT
