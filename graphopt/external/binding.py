"""Give an external record's fields their payloads, so that it looks just like an inline one."""

from graphopt.errors import FormatError
from graphopt.external.weight_files import WeightFiles
from graphopt.mnn.contents import weights_in
from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.records import BLOB_TYPES, Record, Segment, external_of, size_of
from graphopt.mnn.tables import Blob, Convolution2D, DataType, LayerNorm, OpType
from graphopt.mnn.weights import ANY_CONVOLUTION
from graphopt.storage.payload import Payload, Zeros
from graphopt.wire.flatbuf.table import has_unknown

_NEED_A_BIAS = ANY_CONVOLUTION | {OpType.FusedLinear}
_MAX_OFFSET = 2**63 - 1


def is_opaque(record: Record) -> bool:
    """Whether we can copy this external record, but not say what its bytes mean."""
    unsupported_blob = isinstance(record.table, Blob) and record.table.dataType not in BLOB_TYPES
    return unsupported_blob or has_unknown(record.op) or not record.op.type.is_known


def locate(record: Record, files: WeightFiles) -> Payload:
    """All the bytes of an external record."""
    external = external_of(record.table) or [0]
    if min(external) < 0 or sum(external) > _MAX_OFFSET:
        kind = "a negative" if min(external) < 0 else "an overflowing"
        raise FormatError(f"{record} has {kind} offset or size: external = {external[:9]}")
    path = record.op.externalPath
    if ignores_external_path(record) and files.has_default():
        path = None
    return files.range(path, external[0], sum(external[1:]), record)


def ignores_external_path(record: Record) -> bool:
    """The cases that we can be sure of: whether a positive axis is the last depends on the input."""
    match record.table:
        case Blob(dataType=DataType.DT_HALF):
            return True
        case LayerNorm(axis=[*_, last]):
            return last < -1 and record.op.defaultDimentionFormat.name != "NC4HW4"
    return False


def bind(record: Record, data: Payload) -> None:
    """Fill the record's fields from `data` as the runtime would, and remove its `external` vector."""
    table = record.table
    sizes = vars(table)["external"][1:]
    parts = _parts(record, len(sizes))
    if len(sizes) > len(parts):
        raise FormatError(
            f"{record} lists {len(sizes)} segments where {len(parts)} belong, as MNNConvert leaves a model that was "
            "already external; its weights cannot be found"
        )
    at = 0
    for part, size in zip(parts, sizes, strict=False):
        if size % part.itemsize:
            raise FormatError(f"{record} has {size} bytes of `{part.field}`, which is not a whole number of elements")
        if size and not (part.inline_wins and part.nbytes):
            setattr(part.owner, part.field, data.slice(at, size))
        at += size
    del vars(table)["external"]

    # Externally these default to zeros. Inline, a convolution would fail and a LayerNorm lose its gamma.
    if isinstance(table, LayerNorm) and table.gamma and not size_of(table.beta):
        table.beta = Zeros(table.gamma.nbytes)
    elif isinstance(table, Convolution2D) and record.op.type in _NEED_A_BIAS and not size_of(table.bias):
        has_integer_bias = table.symmetricQuan and table.symmetricQuan.bias
        if table.common and 0 < table.common.outputCount <= 8 * data.nbytes + 2**16 and not has_integer_bias:
            table.bias = Zeros(4 * table.common.outputCount)


def _parts(record: Record, listed: int) -> list[Segment]:
    weights = weights_in(record) if listed == 1 else None
    if weights and weights.int8_data and weights.encoding == FLOAT32:
        return record.segments[1:]  # MNNConvert skips the absent float weights, and lists only the bias
    return record.segments
