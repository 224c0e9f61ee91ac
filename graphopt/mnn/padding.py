"""The padding of convolutions and pools. The format has two ways to state it, and not every back end reads both."""

from collections.abc import Sequence

from graphopt.mnn.tables import Convolution2DCommon, PadMode, Pool, PoolPadType


def explicit_pads(common: Convolution2DCommon) -> list[int] | None:
    """Top, left, bottom and right, unless they depend on the input's size."""
    if common.padMode == PadMode.SAME:
        return [0] * 4 if common.kernelX == common.kernelY == 1 else None
    pads = stated_pads(common)
    # With VALID the runtime leaves the pads out of the size, but still shifts the window by them.
    return pads if len(pads) == 4 and not (common.padMode == PadMode.VALID and any(pads)) else None


def is_pointwise(common: Convolution2DCommon) -> bool:
    """Whether it is a 1x1 kernel that visits every pixel and no padding."""
    geometry = common.kernelX, common.kernelY, common.strideX, common.strideY
    return geometry == (1, 1, 1, 1) and explicit_pads(common) == [0] * 4


def stated_pads(window: Convolution2DCommon | Pool) -> list[int]:
    return [window.padY, window.padX] * 2 if window.pads is None else window.pads


def set_pads(window: Convolution2DCommon | Pool, pads: Sequence[int]) -> None:
    """`pads` is top, left, bottom and right."""
    window.padY, window.padX = pads[:2]
    window.pads = None if tuple(pads[:2]) == tuple(pads[2:]) else list(pads)


def states_pads_both_ways(window: Convolution2DCommon | Pool) -> bool:
    """Whether padY and padX shift the window as `pads` does. GPUs, and pools before MNN 3.6.1, read only those."""
    if isinstance(window, Pool):
        is_explicit = window.padType == PoolPadType.CAFFE and not window.isGlobal
    else:
        is_explicit = window.padMode == PadMode.CAFFE
    pads = stated_pads(window)
    return not is_explicit or len(pads) != 4 or pads[:2] == [window.padY, window.padX]
