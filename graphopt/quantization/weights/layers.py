"""Find the layers whose weights can be quantized."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from graphopt.errors import naming
from graphopt.external.placement import NEWER_FIELDS
from graphopt.graph.op_graph import Graph
from graphopt.graph.program import Program
from graphopt.mnn.contents import element_count, encoding_name, weights_in
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT16, FLOAT32, Encoding
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.records import Record, op_records, size_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Blob, Op, OpType
from graphopt.mnn.values import Values, segment_values
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, Weights
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.reports import UntouchedLayer
from graphopt.quantization.weights.embeddings import FLOAT_BLOBS, Embedding, embedding_of
from graphopt.quantization.weights.recurrent import matrices_in
from graphopt.storage.content import sample
from graphopt.storage.payload import Payload, same_bytes
from graphopt.wire.flatbuf.table import has_unknown

# Up to here a constant is not worth a line in the report, let alone its scales.
_SMALL = 1024
_NARROWEST_TABLE = 16


class Place(NamedTuple):
    """By number, and so the same in a copy of the model."""

    graph: int
    op: int


@dataclass(eq=False)
class Layer:
    """Anything whose weights can be encoded anew."""

    name: str
    role: Literal["convolution", "embedding", "recurrent", "constant"]
    place: Place
    op: Op
    shape: tuple[int, ...]
    values: Values
    encoding: Encoding
    nbytes: int
    stream: Payload | None = None  # for finding ties
    is_grouped: bool = False
    feeds_the_llm_engine: bool = False
    tied_to: "Layer | None" = None  # the embedding table that holds the same weights

    @property
    def kind(self) -> str:
        return self.role.capitalize() if self.is_decoded_by_ops else self.op.type.name

    @property
    def is_decoded_by_ops(self) -> bool:
        """As integers, rather than by the op that uses it."""
        return self.role in ("embedding", "recurrent")

    @property
    def is_a_table(self) -> bool:
        return self.role == "embedding" or self.feeds_the_llm_engine

    @property
    def rows(self) -> int:
        """What scales go by. For a deconvolution these are not its output channels, but back ends count on as many."""
        return self.shape[1] if self.op.type == OpType.Deconvolution else self.shape[0]

    @property
    def row_length(self) -> int:
        return self.values.size // self.rows


def find_layers(program: Program) -> tuple[list[Layer], list[UntouchedLayer]]:
    document = program.document
    found = [item for number, graph in enumerate(program.graphs) for item in _survey(document, graph, number)]
    layers = [item for item in found if isinstance(item, Layer)]
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.name] += 1
        if seen[layer.name] > 1:
            layer.name += f"#{seen[layer.name]}"
    _find_ties(layers)
    return layers, [item for item in found if isinstance(item, UntouchedLayer)]


def layers_by_tensor(program: Program, layers: Iterable[Layer]) -> dict[str, set[str]]:
    """The names of the layers that write each tensor, which may be some reshapes or changes of layout further on."""
    found: dict[str, set[str]] = {}
    for layer in layers:
        graph = program.graphs[layer.place.graph]
        waiting = graph.outputs(layer.op)
        if layer.role == "embedding" and (table := embedding_of(waiting[0])):
            waiting += [lookup.rows for lookup in table.lookups]
        elif layer.role != "convolution":  # it is an operand of the op that does the work
            waiting += [y for op in waiting[0].uses for y in graph.outputs(op)]
        while waiting:
            x = waiting.pop()
            found.setdefault(x.name, set()).add(layer.name)
            waiting += [
                y for op, positions in x.uses.items() if op.type in MOVERS and 0 in positions for y in graph.outputs(op)
            ]
    return found


def twins_among(layers: Iterable[Layer]) -> list[list[Layer]]:
    """The sets of convolutions that have the same float weights, as the branches of a Siamese net do."""
    found: dict[object, list[list[Layer]]] = {}
    for layer in layers:
        if layer.role == "convolution" and layer.stream and layer.encoding in (FLOAT16, FLOAT32):
            alike = found.setdefault((layer.op.type, layer.shape, layer.encoding, sample(layer.stream)), [])
            own = next((each for each in alike if each[0].stream and same_bytes(each[0].stream, layer.stream)), None)
            if own is None:
                alike.append(own := [])
            own.append(layer)
    return [twins for alike in found.values() for twins in alike if len(twins) > 1]


def _find_ties(layers: list[Layer]) -> None:
    tables: dict[object, dict[object, list[Layer]]] = {}
    for layer in layers:
        if layer.role == "embedding" and layer.stream:
            kind = (*layer.shape, 1, 1), layer.encoding
            tables.setdefault(kind, {}).setdefault(sample(layer.stream), []).append(layer)
    for layer in layers:
        of_its_kind = tables.get((layer.shape, layer.encoding))
        if of_its_kind and layer.op.type == OpType.Convolution and (stream := layer.stream) and not layer.is_grouped:
            candidates = of_its_kind.get(sample(stream), ())
            layer.tied_to = next(
                (table for table in candidates if table.stream and same_bytes(table.stream, stream)), None
            )


def _survey(document: Document, graph: Graph, number: int) -> Iterator[Layer | UntouchedLayer]:
    scope, in_int8 = graph.scope, int8_convolutions(graph.scope)
    tables = _tables(graph) if scope.is_rewritable() else {}
    scales = {table.scales for table in tables.values()} - {None}
    matrices = matrices_in(graph) if scope.is_rewritable() else {}
    matrices = {op: matrix for op, matrix in matrices.items() if matrix.values.size > _SMALL and op not in tables}
    their_parts = {op for matrix in matrices.values() for op in matrix.ops}
    for position, op in enumerate(scope.ops):
        name, place = scope.op_name(op), Place(number, position)
        if matrix := matrices.get(op):
            yield Layer(
                matrix.name, "recurrent", place, op, matrix.shape, matrix.values, matrix.encoding, matrix.nbytes
            )
        if op in their_parts:
            continue
        if table := tables.get(op):
            nbytes = table.stream.nbytes + size_of(table.scales)
            yield Layer(name, "embedding", place, op, table.shape, table.values, table.encoding, nbytes, table.stream)
            continue
        for record in op_records(scope, op):
            weights = weights_in(record) if op.type in CONVOLUTIONS | DECONVOLUTIONS else None
            if record.table in document.opaque or has_unknown(op):
                found: Layer | str = NEWER_FIELDS
            elif weights:
                with naming(document.name), naming(record):
                    found = _convolution(document, graph, weights, place, op in in_int8)
            elif (
                element_count(record) <= _SMALL
                or op.type in (OpType.LayerNorm, OpType.Scale)
                or record.segments[0].payload in scales
            ):
                continue
            else:
                found = _constant(record, place)
            if isinstance(found, str):
                yield UntouchedLayer(name, op.type.name, encoding_name(record), document.size_of(record), found)
            else:
                yield found


def _tables(graph: Graph) -> dict[Op, Embedding]:
    found = {op: embedding_of(graph.output(op)) for op in graph if op.type == OpType.Const and op.outputs}
    return {
        op: table
        for op, table in found.items()
        if table and table.shape[1] >= _NARROWEST_TABLE and table.values.size > _SMALL
    }


def _convolution(document: Document, graph: Graph, weights: Weights, place: Place, in_int8: bool) -> Layer | str:
    if weights.are_inputs:
        return "it takes its weights from its inputs"
    if in_int8 or weights.are_for_int8_activations:
        return "it computes in int8, and its activations were calibrated for these weights"
    if not weights.are_whole:
        return "its weights or bias do not fit its shape"
    return Layer(
        name=graph.scope.op_name(weights.op),
        role="convolution",
        place=place,
        op=weights.op,
        shape=weights.shape,
        values=weights.values(),
        encoding=weights.encoding,
        nbytes=weights.nbytes,
        stream=weights.stream,
        is_grouped=weights.op.type == OpType.Convolution and weights.is_grouped(graph.input(weights.op).fact.channels),
        feeds_the_llm_engine=document.is_token_table(weights),
    )


def _constant(record: Record, place: Place) -> Layer | str:
    blob = record.table
    if record.op.type != OpType.Const or not isinstance(blob, Blob):
        return "the runtime has no other encoding for this op's weights"
    if blob.dataType not in FLOAT_BLOBS or blob.dataFormat == Layout.NC4HW4:
        return "it is not a plain float constant"
    values, shape = segment_values(record.segments[0]), tuple(blob.dims or ())
    if values.size != math.prod(shape):
        return "its data does not fit its shape"
    return Layer(record.name, "constant", place, record.op, shape, values, FLOAT_BLOBS[blob.dataType], record.nbytes)
