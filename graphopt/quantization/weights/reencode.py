"""Give a convolution new weights, and keep an LLM folder's token table in step with them."""

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT32, Encoded, Integers, SparseFloat, Writable
from graphopt.mnn.values import Array, array_values
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.nearest import encode, refuse_unfit
from graphopt.storage.spill import Spill


def put(document: Document, weights: Weights, encoded: Encoded) -> None:
    if document.companions and encoded.encoding != FLOAT32 and document.is_token_table(weights):
        document.companions.replace_token_table(encoded)
    weights.replace(encoded)


def put_float32(weights: Weights, values: Array, spill: Spill) -> None:
    weights.replace(encode(array_values(values), 1, FLOAT32, spill))


def reencode(document: Document, weights: Weights, values: Array) -> None:
    """Replace the weights with as many others. Bit width, groups and scale type stay; sparse integers become dense."""
    flat, encoding = values.astype(np.float32, copy=False).ravel(), weights.encoding
    if weights.int8_data:
        raise UnsupportedError(
            "its int8 weights are scaled together with its activations, and cannot be read as floats"
        )
    if isinstance(encoding, SparseFloat):
        refuse_unfit(flat, FLOAT32)
        encoding.refill(weights.table, flat)
        return
    encoding = encoding.as_packed() if isinstance(encoding, Integers) else encoding
    assert isinstance(encoding, Writable)
    put(document, weights, encode(array_values(flat), weights.common.outputCount, encoding, document.spill))
