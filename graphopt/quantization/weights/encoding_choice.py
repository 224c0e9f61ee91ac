"""Turn what is asked of a layer into an encoding that every core gets right, in normal and in low-memory mode."""

import math
from typing import NamedTuple

from graphopt.compat.low_memory import Grouping, block_unit, breaks_dot_product_cores
from graphopt.compat.releases import BLOCKS_ON_A_KERNEL, ODD_CHANNELS
from graphopt.mnn.encodings import FLOAT16, FLOATS, BitPacked, Writable
from graphopt.mnn.padding import is_pointwise
from graphopt.mnn.tables import OpType
from graphopt.mnn.version import Release
from graphopt.mnn.weights import Weights
from graphopt.quantization.recipe import Setting
from graphopt.quantization.weights.layers import Layer

# Up to 4 bits, a row needs blocks to be of any use. Smaller ones gain less for their bytes than wider layers do.
_USUAL_BLOCK = 64
# The 4-bit kernels step by this many weights, and their code for a shorter run is where the known faults lie.
_NARROWEST = 32


class Choice(NamedTuple):
    encoding: Writable | None  # None leaves the layer as it is
    note: str | None = None


def block_of(layer: Layer, encoding: Writable) -> int | None:
    """The input channels that share a scale, unless all do."""
    if not isinstance(encoding, BitPacked) or encoding.group == layer.row_length:
        return None
    return encoding.group // math.prod(layer.shape[2:])


def choose(layer: Layer, setting: Setting, min_runtime: Release) -> Choice:
    bits = setting.bits
    if bits is None or bits > 8:
        return Choice(None if bits is None else FLOATS[bits])
    if layer.role == "constant":
        return Choice(None, "the runtime has no integer encoding for a constant that is not an embedding table")
    if layer.is_grouped:
        return Choice(FLOAT16, "a grouped convolution with integer weights gives wrong results in low-memory mode")
    if layer.op.type == OpType.Deconvolution and layer.values.size % layer.rows:
        return Choice(FLOAT16, "its weights do not divide among its output channels")
    note, block = None, _default_block(layer, bits) if setting.block is None else setting.block
    if layer.is_a_table or layer.is_decoded_by_ops:
        what = "an embedding table" if layer.is_a_table else "a recurrent layer's matrix"
        if bits != 8 and (bits > 4 or layer.shape[1] % 2):
            bits, note = 8, f"{what} can have 8 bits, or 4 if its rows are of even length"
        elif bits < 4:
            bits, note = 4, f"{what} can have only 4 or 8 bits"
        if layer.is_decoded_by_ops:
            block = 0 if bits == 8 else block or _USUAL_BLOCK
    group = layer.row_length
    if layer.op.type == OpType.Convolution or layer.is_decoded_by_ops:
        inputs, area = layer.shape[1], math.prod(layer.shape[2:])
        channels = _block_for(inputs, block, block_unit(area)) if block else inputs
        if channels != block < inputs and block == setting.block != 0:
            note = f"blocks of {block} do not suit its {inputs} input channels on every core"
        if channels < inputs and area > 1 and min_runtime < BLOCKS_ON_A_KERNEL.first:
            channels, note = inputs, f"blocks on a kernel larger than 1x1 need MNN {BLOCKS_ON_A_KERNEL.first}"
        group = channels * area
        if not layer.is_decoded_by_ops and inputs % 8 and min_runtime < ODD_CHANNELS.first:
            return Choice(FLOAT16, f"integer weights on {inputs} input channels need MNN {ODD_CHANNELS.first}")
        grouping = Grouping(bits, inputs, area, group)
        if bits == 4 and not layer.is_decoded_by_ops and (group < _NARROWEST or breaks_dot_product_cores(grouping)):
            bits, note = (
                8,
                f"8 bits were used, because 4 bits with {group} weights for each scale are wrong on some ARM cores",
            )
    centered = not setting.symmetric and (setting.fp16_scales or layer.feeds_the_llm_engine)
    encoding = BitPacked(bits, group, setting.symmetric, setting.fp16_scales, centered)
    if encoding.size(layer.rows, layer.values.size) >= 2 * layer.values.size and not layer.feeds_the_llm_engine:
        return Choice(FLOAT16, "float16 was used, because integers and their scales would be no smaller")
    return Choice(encoding, note)


def _default_block(layer: Layer, bits: int) -> int:
    """Only a pointwise convolution reads blocks rightly on every GPU and release."""
    is_portable = (weights := Weights.of(layer.op)) is None or is_pointwise(weights.common)
    return _USUAL_BLOCK if bits <= 4 and is_portable else 0


def _block_for(channels: int, wanted: int, unit: int) -> int:
    """The first multiple of `unit`, from `wanted` up, that divides the channels."""
    first = -(-wanted // unit) * unit
    return next((block for block in range(first, channels, unit) if channels % block == 0), channels)
