"""Embedding tables. The runtime has no quantized Gather, so a few ordinary ops decode the rows that are picked.

The table is a uint8 Const that holds the same bytes as a bit-packed convolution's stream, and its scales are a Const
with the bytes of that convolution's alpha. So a tied output layer and its table can share one record.

    rows = Cast(Gather(table, ids))      with 4 bits, each byte is then split in two
    rows = rows - middle                 if the encoding is symmetric or centered
    rows = rows * scale + offset         both are slices of Gather(alpha, ids)
"""

import math
from typing import NamedTuple

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import concat, reshape, shape_of
from graphopt.graph.ops.builder import Builder, declare, emit, integers
from graphopt.graph.ops.byte_tables import keep_bytes_on_the_cpu, stored_constant
from graphopt.graph.ops.compute import unary
from graphopt.inference import constant_fact
from graphopt.inference.select import gather_axis
from graphopt.mnn.encodings import FLOAT16, FLOAT32, BitPacked, Encoded, Writable
from graphopt.mnn.encodings.dequantize import bit_packed_values, dequantized
from graphopt.mnn.records import blob_of, segments
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Blob, CastParam, DataType, OpType, StridedSliceParam
from graphopt.mnn.values import Values, segment_values
from graphopt.passes.fuse.algebra import as_binary, scalar
from graphopt.storage.payload import Payload

FLOAT_BLOBS = {DataType.DT_FLOAT: FLOAT32, DataType.DT_HALF: FLOAT16}


class Lookup(NamedTuple):
    """One use of a table."""

    ids: Tensor
    rows: Tensor  # as floats


class Embedding(NamedTuple):
    shape: tuple[int, int]
    encoding: Writable
    values: Values
    stream: Payload
    scales: Payload | None
    lookups: list[Lookup]


def _ids_into(table: Tensor, rows: Tensor) -> Tensor | None:
    """The ids, if `rows` is picked from the table."""
    op, operands = rows.definition, rows.operands
    if op is None or op.type not in (OpType.Gather, OpType.GatherV2) or table in operands[1:2]:
        return None
    picks_rows = gather_axis(op.main, [x.fact for x in operands]) == 0
    return operands[1] if picks_rows and operands[1:] and operands[0] is table else None


def embedding_of(table: Tensor) -> Embedding | None:
    """A constant from which rows are only ever picked: floats, or a table as `put_table` leaves it."""
    picked = [rows for op in table.uses for rows in table.graph.outputs(op)]
    lookups = [Lookup(ids, rows) for rows in picked if (ids := _ids_into(table, rows))]
    if not lookups or len(lookups) != len(picked) or table.is_exposed or (stored := stored_constant(table)) is None:
        return None
    (blob, stream), dims = stored, stored[0].dims or []
    if blob.dataType in FLOAT_BLOBS and len(dims) == 2:
        values = segment_values(segments(blob)[0])
        return Embedding((dims[0], dims[1]), FLOAT_BLOBS[blob.dataType], values, stream, None, lookups)
    if blob.dataType != DataType.DT_UINT8 or len(dims) not in (2, 4):
        return None
    decoders = [decoder for lookup in lookups if (decoder := _decoder(lookup, dims))]
    if len(decoders) != len(lookups) or len({(decoder.encoding, decoder.scales) for decoder in decoders}) > 1:
        return None
    encoding, (scales,) = decoders[0].encoding, segments(decoders[0].scales)
    quantized = bit_packed_values(stream, stream.nbytes * 8 // encoding.bits, encoding.table)
    values = dequantized(
        quantized, segment_values(scales), encoding.symmetric, 0 if encoding.centered else -encoding.middle
    )
    lookups = [decoder.lookup for decoder in decoders]
    return Embedding((dims[0], values.size // dims[0]), encoding, values, stream, scales.payload, lookups)


class _Decoder(NamedTuple):
    lookup: Lookup
    encoding: BitPacked
    scales: Blob


def _decoder(raw: Lookup, dims: list[int]) -> _Decoder | None:
    """Follow the ops that `put_table` writes."""
    bits, graph = 4 if len(dims) == 4 else 8, raw.rows.graph

    def only_use(x: Tensor | None) -> Tensor | None:
        return graph.output(reader) if x and (reader := x.sole_reader) else None

    def next_step(x: Tensor, operation: Binary) -> tuple[Tensor, Tensor] | None:
        """The result, and the other operand."""
        y = only_use(x)
        return (y, operands[1]) if y and (operands := as_binary(y, operation)) and operands[0] is x else None

    def scales_behind(column: Tensor, number: int) -> Tensor | None:
        if column.producer is None or column.producer.type != OpType.StridedSlice or not column.operands:
            return None
        rows, *bounds = column.operands
        if [bound.elements for bound in bounds] != [[number], [number + 1], [-1]] or not rows.operands:
            return None
        return rows.operands[0] if _ids_into(rows.operands[0], rows) is raw.ids else None

    cast = raw.rows.sole_reader
    if cast is None or not isinstance(cast.main, CastParam) or cast.main.dstT != DataType.DT_FLOAT:
        return None
    quantized = graph.output(cast)
    if bits == 4:
        halves = (y for op in quantized.uses for y in graph.outputs(op) if as_binary(y, Binary.SUB))
        joined = only_use(next(halves, None))
        if joined is None or joined.producer is None or joined.producer.type != OpType.Concat:
            return None
        quantized = joined
    centering = next_step(quantized, Binary.SUB)
    product = next_step(centering[0] if centering else quantized, Binary.MUL)
    if product is None or (centering and scalar(centering[1]) != 1 << bits - 1):
        return None
    total = next_step(product[0], Binary.ADD)
    offsets = scales_behind(total[1], 0) if total else None
    has_offset = offsets is not None and offsets is scales_behind(product[1], 1)
    scales = stored_constant(scales_behind(product[1], int(has_offset)))
    if scales is None or scales[0].dims != _scale_dims(dims, has_offset) or not (has_offset or centering):
        return None
    group, half_scales = dims[1] if bits == 8 else 2 * dims[2], scales[0].dataType == DataType.DT_HALF
    encoding = BitPacked(bits, group, not has_offset, half_scales, centered=has_offset and bool(centering))
    return _Decoder(Lookup(raw.ids, total[0] if total and has_offset else product[0]), encoding, scales[0])


def _scale_dims(table_dims: list[int], has_offset: bool) -> list[int]:
    return [table_dims[0], 1 + has_offset] if len(table_dims) == 2 else [*table_dims[:2], 1, 1 + has_offset]


def put_table(old_table: Tensor, encoded: Encoded) -> None:
    """Replace the table and the ops that look up its rows. The Const keeps its name."""
    old, const, encoding = embedding_of(old_table), old_table.producer, encoded.encoding
    assert old is not None and const is not None
    with Builder(old_table.graph) as build:
        build.move_to(const)
        table, scales = stored_table(encoded, *old.shape, old_table.layout)
        assert table.producer is not None
        table.producer.name = const.name or old_table.name
        for ids, old_rows in old.lookups:
            assert old_rows.producer is not None
            build.move_to(old_rows.producer)
            if scales and isinstance(encoding, BitPacked):
                rows = _looked_up(table, scales, ids, encoding)
            else:
                rows = _rows(table, ids)
            if isinstance(old.encoding, BitPacked) and old.encoding.bits == 4:  # what follows expects the old blocks
                rows = reshape(rows, [-1, old.shape[1] // old.encoding.group, old.encoding.group // 2, 2])
            build.replace(old_rows.producer, rows)


def stored_table(encoded: Encoded, count: int, columns: int, layout: Layout | None) -> tuple[Tensor, Tensor | None]:
    """Its Const, and that of its scales."""

    def stored(data: Payload, dtype: str, dims: list[int]) -> Tensor:
        blob = blob_of(data, dtype, dims, layout or Layout.NCHW)
        return declare(OpType.Const, [], blob, [constant_fact(blob, limit=-1)])[0]

    if not isinstance(encoding := encoded.encoding, BitPacked):
        return stored(encoded.data, encoding.name, [count, columns]), None
    dims = [count, columns] if encoding.bits == 8 else [count, columns // encoding.group, encoding.group // 2, 1]
    dtype = "float16" if encoding.half_scales else "float32"
    scales = stored(encoded.scales, dtype, _scale_dims(dims, not encoding.symmetric))
    return stored(encoded.stream, "uint8", dims), scales


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    rows = emit(OpType.GatherV2, [table, ids])
    if rows.producer:
        keep_bytes_on_the_cpu(rows.graph, rows.producer)
    return rows


def _looked_up(table: Tensor, scales: Tensor, ids: Tensor, encoding: BitPacked) -> Tensor:
    # Blocks add axes, so with them the ids go flat, and the rows get their shape back at the end.
    picks = ids if encoding.bits == 8 else reshape(ids, [-1])
    rows = decoded(_rows(table, picks), _rows(scales, picks), encoding)
    if encoding.bits == 8:
        return rows
    return reshape(rows, concat([shape_of(ids), integers([2 * math.prod(table.fixed_dims()[1:])])], 0))


def decoded(stored: Tensor, scales: Tensor, encoding: BitPacked) -> Tensor:
    """Some rows of a table as floats, from those of its two Consts."""
    rows = emit(OpType.Cast, [stored], CastParam(srcT=DataType.DT_UINT8, dstT=DataType.DT_FLOAT))
    if encoding.bits == 4:
        high = unary("FLOOR", rows * (1 / 16))
        rows = concat([high, rows - high * 16.0], 3)
    if encoding.symmetric or encoding.centered:
        rows = rows - float(encoding.middle)

    def column(number: int) -> Tensor:
        bounds = [integers([bound]) for bound in (number, number + 1, -1)]
        return emit(OpType.StridedSlice, [scales, *bounds], StridedSliceParam(fromType=1))

    return rows * column(0) if encoding.symmetric else rows * column(1) + column(0)
