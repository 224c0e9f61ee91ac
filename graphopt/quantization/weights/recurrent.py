"""The weights of LSTM, GRU and RNN, which those ops take as inputs.

As integers they are a uint8 Const and a few ops that decode it, once, when the model is loaded. So they save disk only.
"""

import math
from typing import NamedTuple

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import reshape
from graphopt.graph.ops.builder import Builder
from graphopt.inference import Call, Fact, constant_fact
from graphopt.mnn.encodings import BitPacked, Encoded, Writable
from graphopt.mnn.encodings.base import Encoding
from graphopt.mnn.records import segments
from graphopt.mnn.tables import Blob, DataType, Op, OpType
from graphopt.mnn.values import Values, array_values, segment_values
from graphopt.quantization.weights.embeddings import FLOAT_BLOBS, decoded, stored_table

_DECODING_OPS = 32  # more than `decoded` writes


class Matrix(NamedTuple):
    """With a row for each place along all its axes but the last."""

    shape: tuple[int, int]
    encoding: Encoding
    values: Values
    nbytes: int
    ops: list[Op]  # all that make it up
    name: str


def matrices_in(graph: Graph) -> dict[Op, Matrix]:
    """By the op that gives each."""
    found = {}
    for x in dict.fromkeys(x for op in graph for x in _weights_of(graph, op)):
        is_suitable = x.is_float and not x.is_exposed and len(x.fact.fixed_dims or ()) > 1
        if x.producer and is_suitable and (matrix := _matrix(x)):
            found[x.producer] = matrix
    return found


def _weights_of(graph: Graph, op: Op) -> list[Tensor]:
    if op.type in (OpType.LSTM, OpType.RNN):
        return graph.inputs(op)[1:3] if len(op.outputs) > 1 else []  # Caffe's variant has one output
    inputs = graph.inputs(op)[:-1] if op.type == OpType.RNNSequenceGRU else []
    return inputs[1::5] + inputs[3::5]  # each direction has two matrices and three biases


def _matrix(x: Tensor) -> Matrix | None:
    graph, dims, ops = x.graph, x.fixed_dims(), list[Op]()

    def value_of(y: Tensor) -> Fact:
        if (op := y.definition) is None or len(ops) > _DECODING_OPS:
            return y.fact._replace(value=None)
        ops.append(op)
        if isinstance(op.main, Blob):
            return constant_fact(op.main, math.prod(dims) if op.type == OpType.Const else -1)
        return Call(op, list(map(value_of, y.operands)), graph.facts.context, math.prod(dims)).facts()[0]

    shape, op = (math.prod(dims[:-1]), dims[-1]), x.definition
    if op and op.type == OpType.Const and isinstance(blob := op.main, Blob) and blob.dataType in FLOAT_BLOBS:
        (data,) = segments(blob)
        encoding, name = FLOAT_BLOBS[blob.dataType], graph.scope.op_name(op)
        is_whole = data.nbytes * 8 == math.prod(dims) * encoding.bits > 0
        return Matrix(shape, encoding, segment_values(data), data.nbytes, [op], name) if is_whole else None
    value = value_of(x).constant
    blobs = {each: each.main for each in ops if isinstance(each.main, Blob)}
    tables = [each for each, blob in blobs.items() if blob.dataType == DataType.DT_UINT8]
    if value is None or len(tables) != 1:
        return None
    sizes = {each: segments(blob)[0].nbytes for each, blob in blobs.items()}
    bits = 8 * sizes[tables[0]] // value.size
    # Its groups are not told, so it never counts as having the encoding that is asked for.
    return Matrix(
        shape, BitPacked(bits, 0), array_values(value), sum(sizes.values()), ops, graph.scope.op_name(tables[0])
    )


def put_matrix(x: Tensor, name: str, encoded: Encoded) -> None:
    op, dims, encoding = x.producer, x.fixed_dims(), encoded.encoding
    assert op is not None and isinstance(encoding, Writable)
    with Builder(x.graph) as build:
        build.move_to(op)
        table, scales = stored_table(encoded, math.prod(dims[:-1]), dims[-1], x.layout)
        assert table.producer is not None
        if scales is None or not isinstance(encoding, BitPacked):
            assert isinstance(table.producer.main, Blob)
            table.producer.main.dims, op.name = dims, name
            build.replace(op, table)
        else:
            table.producer.name, op.name = name, f"{name}#decoded"
            build.replace(op, reshape(decoded(table, scales, encoding), dims))
