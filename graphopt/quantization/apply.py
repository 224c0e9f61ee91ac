"""The last stage: put the rounded weights into the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.records import blob_of
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Blob, OpType
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.weights.embeddings import put_table
from graphopt.quantization.weights.recurrent import put_matrix
from graphopt.quantization.weights.reencode import put
from graphopt.wire.flatbuf.table import drop_defaults

if TYPE_CHECKING:
    from graphopt.quantization.weights.layers import Layer


def put_weights(program: Program, results: Mapping[Layer, Rounded]) -> None:
    """`program` is the one that the layers were found in, or an unedited copy of it."""
    document = program.document
    all_ops = [list(scope.ops) for scope in scopes(document.net)]
    tables = []
    for layer, rounded in results.items():
        op, encoded = all_ops[layer.place.graph][layer.place.op], rounded.encoded
        if weights := Weights.of(op):
            put_convolution(document, layer, weights, rounded)
        elif layer.is_decoded_by_ops:
            tables.append((layer, op, encoded))
        elif isinstance(op.main, Blob):
            op.main = blob_of(encoded.data, encoded.encoding.name, layer.shape, op.main.dataFormat)
    if tables:
        with program.rewriting() as graphs:
            for layer, op, encoded in tables:
                x = graphs[layer.place.graph].output(op)
                if layer.role == "embedding":
                    put_table(x, encoded)
                else:
                    put_matrix(x, layer.name.rpartition(":")[2] if layer.place.graph else layer.name, encoded)
    program.tables_may_change()


def put_convolution(document: Document, layer: Layer, weights: Weights, rounded: Rounded) -> None:
    put(document, weights, rounded.encoded)
    if weights.op.type == OpType.Convolution and not layer.is_grouped:
        weights.common.inputCount = layer.shape[1]  # low-memory mode gives garbage without it
    drop_defaults(weights.common)
    if rounded.bias_change is not None and rounded.bias_change.any():
        weights.bias += rounded.bias_change
