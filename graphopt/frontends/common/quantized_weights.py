"""Store weights quantized as they were in the source file. Lowering sees only floats, and may rearrange them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from graphopt.compat.low_memory import Grouping, breaks_dot_product_cores
from graphopt.compat.releases import BLOCKS_ON_A_KERNEL, ODD_CHANNELS
from graphopt.frontends.common.quantization import Quantization, signature_of
from graphopt.graph.program import Program
from graphopt.mnn.encodings import BitPacked, Encoded
from graphopt.mnn.encodings.affine import AffineParams
from graphopt.mnn.tables import OpType
from graphopt.mnn.values import Array
from graphopt.mnn.version import Release
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.apply import put_weights
from graphopt.quantization.weights.layers import Layer, find_layers

_SMALLEST_BLOCK = 16


def restore_weights(program: Program, known: Iterable[Quantization]) -> list[str]:
    """Returns the names of the layers that have to stay float."""
    by_signature = defaultdict(list)
    for quantization in known:
        by_signature[quantization.signature].append(quantization)
    results, left = {}, []
    for layer in find_layers(program)[0] if by_signature else ():
        weights = layer.values.array()
        if layer.role == "constant" and len(layer.shape) > 1:  # ops can decode it, as they do an LSTM's
            layer = replace(layer, role="recurrent", shape=(weights.size // layer.shape[-1], layer.shape[-1]))
        candidates = by_signature.get(signature_of(weights), ())
        if encoded := next((found for each in candidates for found in _encoded(layer, weights, each, program)), None):
            results[layer] = Rounded(encoded, None, 0)
        elif candidates and len(layer.shape) > 1:  # a bias is not worth a word
            left.append(layer.name)
    put_weights(program, results)
    return left


def _encoded(layer: Layer, weights: Array, known: Quantization, program: Program) -> Iterator[Encoded]:
    low, high = known.limits
    for pairs in known.orders if high - low <= 255 and layer.role != "constant" else ():
        count = math.lcm(pairs.shape[1], layer.rows)
        if weights.size % count:
            continue
        scales, zeros = pairs.repeat(count // pairs.shape[1], 1).astype(np.float32)
        groups = weights.reshape(count, -1)
        steps = np.rint(groups / np.where(scales, scales, 1)[:, None] + zeros[:, None]).clip(low, high)
        bits = _bit_width(layer, (high - low).bit_length(), groups.shape[1], program.min_runtime)
        if bits is None or not np.array_equal((steps - zeros[:, None]) * scales[:, None], groups):
            continue
        middle = (low + high + 1) // 2
        encoding = BitPacked(bits, groups.shape[1], symmetric=bool((zeros == middle).all()))
        lowest = middle - encoding.middle  # the quantized value that index 0 stands for
        offsets = (lowest - zeros) * scales
        stored = scales[:, None] if encoding.symmetric else np.stack([offsets, scales], -1)
        data, alpha = encoding.pack(steps - lowest, AffineParams(scales, offsets, stored))
        header = encoding.header(layer.rows, weights.size)
        yield Encoded(encoding, program.spill.store([header, data]), len(header), program.spill.store([alpha]), 0.0)


def _bit_width(layer: Layer, bits: int, group: int, min_runtime: Release) -> int | None:
    """A bit width that holds the values and is right on every core, if there is one."""
    bits, row = 4 if bits <= 4 else 8, layer.values.size // layer.rows
    if layer.is_decoded_by_ops:
        return 4 if bits == 4 and group % 2 == 0 else 8 if group == row >= _SMALLEST_BLOCK else None
    if layer.op.type != OpType.Convolution:
        return 8 if group == row else None
    inputs, area = layer.shape[1], math.prod(layer.shape[2:])
    if (inputs % 8 and min_runtime < ODD_CHANNELS.first) or (
        area > 1 and group < row and min_runtime < BLOCKS_ON_A_KERNEL.first
    ):
        return None
    if layer.is_grouped or (group < row and group % (_SMALLEST_BLOCK * area)):
        return None
    return 8 if breaks_dot_product_cores(Grouping(bits, inputs, area, group)) else bits
