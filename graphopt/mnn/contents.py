"""What a record holds, as far as tables and headers tell."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphopt.mnn.encodings import FLOAT32
from graphopt.mnn.records import Record, Segment, size_of
from graphopt.mnn.tables import Blob, Convolution2D
from graphopt.mnn.weights import Weights

if TYPE_CHECKING:
    from graphopt.mnn.values import Values


def weights_in(record: Record) -> Weights | None:
    return Weights(record.op, record.table) if isinstance(record.table, Convolution2D) else None


def _encoded_weights(record: Record) -> Weights | None:
    weights = weights_in(record)
    return weights if weights and weights.encoding != FLOAT32 else None


def _largest(record: Record) -> Segment:
    return max(record.segments, key=lambda segment: segment.nbytes)


def encoding_name(record: Record) -> str:
    weights = _encoded_weights(record)
    return weights.encoding.name if weights else _largest(record).dtype


def main_values(record: Record) -> Values:
    """A convolution's weights, or the largest vector of any other record."""
    from graphopt.mnn.values import segment_values

    weights = _encoded_weights(record)
    return weights.values() if weights else segment_values(_largest(record))


def main_shape(record: Record) -> tuple[int, ...]:
    """The shape of the record's main tensor."""
    if isinstance(record.table, Blob):
        return tuple(record.table.dims or ())
    if (weights := weights_in(record)) and weights.shape:
        return weights.shape
    return (max(segment.nbytes // segment.itemsize for segment in record.segments),)


def element_count(record: Record) -> int:
    """The record's parameters: weights and biases count, scales and indexes do not."""
    table = record.table
    if isinstance(table, Blob):
        return math.prod(main_shape(record))
    if isinstance(table, Convolution2D):
        return math.prod(main_shape(record)) + size_of(table.bias) // 4
    return sum(segment.nbytes // segment.itemsize for segment in record.segments)
