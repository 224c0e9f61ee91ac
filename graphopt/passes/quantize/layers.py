"""Find what can be quantised, and put new weights in."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphopt.errors import FormatError
from graphopt.flatbuf.table import drop_defaults, has_unknown
from graphopt.graph.op_graph import Graph, inputs_of
from graphopt.graph.program import Program
from graphopt.mnn.encodings import (
    CONVOLUTIONS,
    DECONVOLUTIONS,
    Idst,
    element_count,
    encoding_name,
    packed_header,
    weight_shape,
)
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.placement import NEWER_FIELDS, weights_are_inputs
from graphopt.mnn.records import Record, op_records, segments, size_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, Convolution2D, DataType, Op, OpType
from graphopt.mnn.values import Values, convolution_weights, segment_values
from graphopt.passes.quantize.tables import embedding_of, float_blob, put_table
from graphopt.passes.reports import UntouchedLayer
from graphopt.quant.compensated import Rounded
from graphopt.quant.grid import Format
from graphopt.quant.reencode import as_embeddings, computes_in_int8, format_of, is_embedding_table
from graphopt.storage.payload import Payload, same_bytes

# Up to here a constant is not worth a line in the report, let alone its scales.
_SMALL = 1024
_NARROWEST_TABLE = 16


@dataclass(eq=False)
class Layer:
    name: str
    role: Literal["convolution", "embedding", "constant"]
    place: tuple[int, int]  # its graph and its op, by number: the same in a copy of the model
    op: Op
    shape: tuple[int, ...]
    values: Values
    form: Format | int | None  # None for the encodings that we read but do not write
    encoding: str
    nbytes: int
    data: Payload | None  # without a header, for finding ties
    grouped: bool = False
    feeds_the_llm_engine: bool = False
    tied_to: "Layer | None" = None  # the embedding table that holds the same weights

    @property
    def kind(self) -> str:
        return "Embedding" if self.role == "embedding" else self.op.type.name


def encoding_of(form: Format | int) -> str:
    return f"int{form.bits}" if isinstance(form, Format) else f"float{form}"


def find_layers(program: Program) -> tuple[list[Layer], list[UntouchedLayer]]:
    found = list(_survey(program))
    layers = [item for item in found if isinstance(item, Layer)]
    others = [item for item in found if isinstance(item, UntouchedLayer)]
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        if seen[layer.name] > 1:
            layer.name += f"#{seen[layer.name]}"
    tables = [layer for layer in layers if layer.role == "embedding" and layer.data]
    for layer in layers:
        if layer.op.type == OpType.Convolution and layer.data and not layer.grouped:
            same = (
                t
                for t in tables
                if t.data
                and layer.shape == (*t.shape, 1, 1)
                and t.form == layer.form
                and same_bytes(t.data, layer.data)
            )
            layer.tied_to = next(same, None)
    return layers, others


def _survey(program: Program) -> Iterator[Layer | UntouchedLayer]:
    for graph_number, graph in enumerate(program.graphs):
        scope, in_int8 = graph.scope, int8_convolutions(graph.scope)
        consts = [op for op in scope.ops if op.type == OpType.Const and scope.is_rewritable()]
        tables = {
            op: table
            for op in consts
            if (table := embedding_of(graph, op)) and table.shape[1] >= _NARROWEST_TABLE and table.values.size > _SMALL
        }
        scales = {payload for table in tables.values() for payload in table.payloads[1:]}
        for op_number, op in enumerate(scope.ops):
            name, place = scope.op_name(op), (graph_number, op_number)
            if table := tables.get(op):
                nbytes = sum(payload.nbytes for payload in table.payloads)
                yield Layer(
                    name,
                    "embedding",
                    place,
                    op,
                    table.shape,
                    table.values,
                    table.form,
                    encoding_of(table.form),
                    nbytes,
                    table.payloads[0],
                )
                continue
            for record in op_records(scope, op):
                is_convolution = op.type in CONVOLUTIONS | DECONVOLUTIONS and isinstance(record.table, Convolution2D)
                nbytes = program.document.size_of(record)
                if record.table in program.document.opaque or has_unknown(op):
                    found: Layer | str = NEWER_FIELDS
                elif is_convolution:
                    found = _convolution(program, graph, record, place, op in in_int8)
                elif (
                    element_count(record) <= _SMALL
                    or record.segments[0].payload in scales
                    or op.type in (OpType.LayerNorm, OpType.Scale)
                ):
                    continue
                else:
                    found = _constant(record, place)
                yield (
                    found
                    if isinstance(found, Layer)
                    else UntouchedLayer(name, op.type.name, encoding_name(record), nbytes, found)
                )


def _convolution(program: Program, graph: Graph, record: Record, place: tuple[int, int], in_int8: bool) -> Layer | str:
    op, conv = record.op, record.table
    assert isinstance(conv, Convolution2D)
    if weights_are_inputs(op, conv):
        return "it takes its weights from its inputs"
    if in_int8 or computes_in_int8(conv):
        return "it runs between int8 tensors, which were calibrated for these weights"
    shape = weight_shape(op.type, conv)
    if shape is None or conv.common is None or size_of(conv.bias) != 4 * conv.common.outputCount or not op.inputIndexes:
        return "its weights or bias do not fit its shape"
    try:
        values, quan = convolution_weights(conv), conv.quanParameter
    except FormatError as error:
        raise FormatError(f"{program.document.name}: {record}: {error}") from error
    header, data = packed_header(quan) if quan else None, conv.weight if quan is None else quan.buffer
    is_written_so = quan is None or (quan.index is None and quan.type in (Idst.PACKED, Idst.FLOAT16))
    # Some converters leave `group` at 1, and the runtime finds the groups from the input's channels.
    x = graph.fact(inputs_of(op)[0])
    channels = x.dims[x.channel_axis] if x.dims and x.channel_axis else None
    grouped = op.type == OpType.Convolution and (
        conv.common.group > 1 or (isinstance(channels, int) and channels != shape[1])
    )
    return Layer(
        name=record.name,
        role="convolution",
        place=place,
        op=op,
        shape=shape,
        values=values,
        form=format_of(conv) if is_written_so else None,
        encoding=encoding_name(record),
        nbytes=record.nbytes - size_of(conv.bias),
        data=data.slice(header.nbytes, data.nbytes - header.nbytes) if data and header else data,
        grouped=grouped,
        feeds_the_llm_engine=is_embedding_table(program.document, conv),
    )


def _constant(record: Record, place: tuple[int, int]) -> Layer | str:
    blob = record.table
    if record.op.type != OpType.Const or not isinstance(blob, Blob):
        return "the runtime has no other encoding for this op's weights"
    if blob.dataType not in (DataType.DT_FLOAT, DataType.DT_HALF) or blob.dataFormat == Layout.NC4HW4:
        return "it is not a plain float constant"
    values, bits = segment_values(segments(blob)[0]), 32 if blob.dataType == DataType.DT_FLOAT else 16
    if values.size != math.prod(blob.dims or ()):
        return "its data does not fit its shape"
    return Layer(
        record.name,
        "constant",
        place,
        record.op,
        tuple(blob.dims or ()),
        values,
        bits,
        encoding_of(bits),
        record.nbytes,
        None,
    )


def put_weights(program: Program, results: Mapping[Layer, Rounded]) -> None:
    """`program` is the one that the layers were found in, or an unedited copy of it."""
    ops = {layer: program.graphs[layer.place[0]].scope.ops[layer.place[1]] for layer in results}
    for layer, (encoded, bias_change, _) in results.items():
        op, main, form = ops[layer], ops[layer].main, encoded.form
        if isinstance(main, Convolution2D) and main.common and main.bias:
            encoded.put_into(main)
            if op.type == OpType.Convolution and not layer.grouped:
                main.common.inputCount = layer.shape[1]  # low-memory mode gives garbage without it
            drop_defaults(main.common)
            if bias_change is not None:
                main.bias = Payload.of(main.bias.array(np.float32) + bias_change, np.float32)
            if layer.feeds_the_llm_engine and program.document.llm and form != 32:
                program.document.llm.embeddings = as_embeddings(encoded)
        elif layer.role == "embedding":
            put_table(program.graphs[layer.place[0]], op, encoded)
        elif isinstance(main, Blob) and isinstance(form, int):
            op.main = float_blob(encoded.data, form, main.dims or [], main.dataFormat)
    program.commit()
    program.forget_graphs()
