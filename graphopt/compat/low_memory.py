"""The groupings of integer weights that go wrong in low-memory mode, where the runtime computes on them directly."""

from typing import NamedTuple

from graphopt.mnn.encodings import Integers
from graphopt.mnn.tables import Convolution2D, Op, OpType
from graphopt.mnn.weights import Weights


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
    is_encoded = op.type == OpType.Convolution and isinstance(op.main, Convolution2D) and op.main.quanParameter
    weights = Weights.of(op) if is_encoded else None
    if weights is None or not isinstance(encoding := weights.encoding, Integers) or weights.have_integer_scales:
        return None
    common, count, groups = weights.common, weights.count, encoding.groups(weights.table)
    if min(common.outputCount, common.kernelX, common.kernelY, groups) < 1:
        return None
    # The header that gives the count is out of reach when only the model file is read.
    inputs = common.inputCount if count is None else count // (common.outputCount * weights.area)
    return Grouping(encoding.bits or 8, inputs, weights.area, common.outputCount * inputs * weights.area // groups)


def fault_everywhere(weights: Weights, grouping: Grouping) -> str | None:
    if weights.is_grouped():
        return "it is grouped"
    if weights.common.inputCount <= 0:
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
