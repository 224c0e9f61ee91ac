"""The groupings of integer weights that go wrong in low-memory mode, where the runtime computes on them directly."""

from typing import NamedTuple

from graphopt.mnn.encodings import integer_width, scale_groups, stored_count
from graphopt.mnn.tables import Convolution2D, Op, OpType


class Grouping(NamedTuple):
    """Of a plain Convolution. The other kinds are always decoded to floats."""

    bits: int
    inputs: int
    area: int  # of the kernel
    group: int  # the weights that share a scale

    @property
    def block(self) -> int:
        return self.group // self.area

    @property
    def has_blocks(self) -> bool:
        return self.group < self.inputs * self.area


def grouping_of(op: Op) -> Grouping | None:
    """None unless the op is a plain Convolution of floats with sound integer weights."""
    conv = op.main
    if op.type != OpType.Convolution or not isinstance(conv, Convolution2D) or not (groups := scale_groups(conv)):
        return None
    common, count = conv.common, stored_count(conv)
    if common is None or min(common.outputCount, common.kernelX, common.kernelY) < 1:
        return None
    area = common.kernelX * common.kernelY
    # The header that gives the count is out of reach when only the model file is read.
    inputs = common.inputCount if count is None else count // (common.outputCount * area)
    return Grouping(integer_width(conv), inputs, area, common.outputCount * inputs * area // groups)


def fault_everywhere(conv: Convolution2D, grouping: Grouping) -> str | None:
    assert conv.common is not None
    if conv.common.group > 1:
        return "it is grouped"
    if conv.common.inputCount <= 0:
        return "its inputCount is not set"
    if not grouping.group or grouping.inputs * grouping.area % grouping.group:
        return "its scales span several output channels"
    if grouping.has_blocks and grouping.group % (4 * grouping.area):
        return "its blocks are not a multiple of 4 input channels"
    return None


def block_unit(area: int) -> int:
    """Blocks are right everywhere if they are a multiple of this. NEON steps by 16, and Metal's 1x1 kernels by 32."""
    return 32 if area == 1 else 16


def breaks_dot_product_cores(grouping: Grouping) -> bool:
    """Two faults of the 4-bit code for cores with dot products and no i8mm: in its last tile, and in loading."""
    is_narrow = 4 <= grouping.area * -(-grouping.block // 4) <= 7
    return grouping.bits == 4 and (is_narrow or (grouping.area == 1 and grouping.block % 16 == 4))
