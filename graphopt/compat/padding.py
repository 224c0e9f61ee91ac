"""The padding that the fast paths of GPUs overlook."""

from collections.abc import Sequence

from graphopt.mnn.tables import Convolution2DCommon


def gpus_miss(common: Convolution2DCommon, pads: Sequence[int], *, is_depthwise: bool) -> bool:
    """Whether a GPU's fast path for this convolution would overlook the padding at the end."""
    top, left, bottom, right = pads
    is_only_at_the_end = not (top or left) and bool(bottom or right)
    if common.kernelX == common.kernelY == 1:
        return is_only_at_the_end and not is_depthwise
    if (common.strideX, common.strideY, common.dilateX, common.dilateY) != (1, 1, 1, 1):
        return False
    if (common.kernelY, common.kernelX, top, left) == (3, 3, 1, 1):
        return max(bottom, right) >= 3  # a window that lies wholly in the padding
    return is_only_at_the_end and not is_depthwise and common.kernelX > 1 and common.kernelX % 2 == 1
