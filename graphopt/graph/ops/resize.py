"""Resizing. MNN's Interp takes the resizes that it gets right, and the rest gather along each axis."""

import functools
from dataclasses import dataclass

import numpy as np

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, arange, gather, length, vector
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import (
    clamp,
    exact_product,
    floats_only,
    maximum,
    packed,
    select,
    to_float,
    to_int,
    unary,
)
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

_MODES = t.CoordinateTransformationMode
LINEAR_MODES = {"half_pixel": _MODES.HalfPixels, "align_corners": _MODES.AlignCorners, "asymmetric": _MODES.Asymmetric}
_NEAREST, _LINEAR = 1, 2
ROUNDS_BY_SCALE = "down when enlarging, and otherwise up"
# Where the length is dynamic, two ways of choosing the nearest pixel are compared on this many outputs.
_COMPARED_OUTPUTS = 1 << 14


@dataclass(frozen=True)
class ResizedAxis:
    size: Tensor
    new_size: Tensor
    scale: Tensor
    is_by_scale: bool

    @property
    def is_exact(self) -> bool:
        """Whether the scale is the ratio of the two sizes, whatever they are."""
        if not self.is_by_scale or (self.scale.number or 0.5) % 1 == 0:
            return True
        return bool((to_float(self.size) * self.scale % 1).number == 0)


@dataclass(frozen=True)
class ResizeMethod:
    """The modes have the names that ONNX gives them."""

    mode: str
    coordinates: str
    rounding: str
    cubic: float
    excludes_outside: bool

    def sources(self, axis: ResizedAxis, count: Tensor) -> Tensor:
        """Where in the input each of the first `count` outputs lies."""
        at, size, new_size = to_float(arange(0, count)), to_float(axis.size), to_float(axis.new_size)
        if self.coordinates == "asymmetric":
            return at / axis.scale
        if self.coordinates == "align_corners":
            return at * (size - 1) / maximum(new_size - 1, 1)
        if self.coordinates == "tf_half_pixel_for_nn":
            return (at + 0.5) / axis.scale
        centered = (at + 0.5) / axis.scale - 0.5
        if self.coordinates == "half_pixel_symmetric":
            return size * 0.5 * (1 - new_size / (size * axis.scale)) + centered
        return select(new_size > 1, centered, 0) if self.coordinates == "pytorch_half_pixel" else centered

    def nearest(self, axis: ResizedAxis, count: Tensor) -> Tensor:
        """The pixel of the input for each of the first `count` outputs."""
        if self.rounding.startswith("round") and not axis.is_by_scale:  # in integers, so that a half is exactly one
            above, below = self._exact_sources(axis, count)
            return (above + above + below - int(self.rounding == "round_prefer_floor")) / (below * 2)
        sources = self.sources(axis, count)
        if self.rounding == ROUNDS_BY_SCALE:
            return to_int(select(axis.scale < 1, unary("CEIL", sources), unary("FLOOR", sources)))
        if self.rounding.startswith("round"):
            down = self.rounding == "round_prefer_floor"
            return to_int(unary("CEIL", sources - 0.5) if down else unary("FLOOR", sources + 0.5))
        return to_int(unary(self.rounding.upper(), sources))

    def _exact_sources(self, axis: ResizedAxis, count: Tensor) -> tuple[Tensor, Tensor]:
        """`sources` as numerators and a denominator."""
        at, size, new_size = arange(0, count), axis.size, axis.new_size
        if self.coordinates == "asymmetric":
            return exact_product(at, size), new_size
        if self.coordinates == "align_corners":
            return exact_product(at, size - 1), maximum(new_size - 1, 1)
        centers = exact_product(at * 2 + 1, size)
        if self.coordinates == "tf_half_pixel_for_nn":
            return centers, new_size * 2
        above = centers - new_size
        return select(new_size > 1, above, 0) if self.coordinates == "pytorch_half_pixel" else above, new_size * 2


def tap_weights(fraction: Tensor, cubic: float | None = None) -> dict[int, Tensor]:
    """By the distance of a tap from the pixel at or before the source. Without `cubic`, they are linear."""
    if (a := cubic) is None:
        return {0: 1 - fraction, 1: fraction}
    rest = 1 - fraction
    near = {tap: (d * (a + 2) - (a + 3)) * d * d + 1 for tap, d in ((0, fraction), (1, rest))}
    # As products: the terms of the usual polynomial reach 8 and cancel, which float16 does not survive well.
    shared = fraction * rest * a
    return near | {-1: shared * rest, 2: shared * fraction}


def resize(x: Tensor, axes: dict[int, ResizedAxis], method: ResizeMethod) -> Tensor:
    if axes and x.is_float and x.rank == 4 and min(axes) >= 2 and (y := _by_mnn(x, axes, method)):
        return y
    for number, axis in axes.items():
        x = _by_gathering(x, number, axis, method)
    return x


def _by_mnn(x: Tensor, axes: dict[int, ResizedAxis], method: ResizeMethod) -> Tensor | None:
    if not all(axis.is_exact for axis in axes.values()):
        return None
    if method.mode == "nearest" and all(_picks_as_mnn(axis, method) for axis in axes.values()):
        main = t.Interp(resizeType=_NEAREST, ctm=_MODES.Asymmetric)
    elif method.mode == "linear" and method.coordinates in LINEAR_MODES:
        main = t.Interp(resizeType=_LINEAR, ctm=LINEAR_MODES[method.coordinates])
    elif method.mode == "linear" and method.coordinates == "pytorch_half_pixel" and all(map(_grows, axes.values())):
        main = t.Interp(resizeType=_LINEAR, ctm=_MODES.HalfPixels)
    else:
        return None
    height, width = (axes[number].new_size if number in axes else length(x, number) for number in (2, 3))
    scales = [axes[number].scale.number if number in axes else 1.0 for number in (2, 3)]
    if all(axis.is_by_scale for axis in axes.values()) and all(scale and scale % 1 == 0 for scale in scales):
        main.heightScale, main.widthScale = scales
    elif height.number and width.number:
        main.outputHeight, main.outputWidth = height.number, width.number
    else:
        return packed(OpType.Interp, [x, vector(height, width)], main)
    return packed(OpType.Interp, [x], main)


def _grows(axis: ResizedAxis) -> bool:
    """Whether the output has more than one pixel, which is where PyTorch's half pixels are the usual ones."""
    return (axis.new_size.number or 0) > 1 or (axis.scale.number or 0) >= 2


def _picks_as_mnn(axis: ResizedAxis, method: ResizeMethod) -> bool:
    """Whether rounding leads both to the same pixels. MNN multiplies by the inverse of the scale, and rounds down."""
    count, size = axis.new_size.number, axis.size.number
    if count and size:
        inverse = np.float32(size) / np.float32(count)
    elif axis.scale.number:
        count, size, inverse = _COMPARED_OUTPUTS, _COMPARED_OUTPUTS, np.float32(1) / np.float32(axis.scale.number)
    else:
        return False
    rounds_down = method.coordinates == "asymmetric" and method.rounding in ("floor", ROUNDS_BY_SCALE)
    if rounds_down and axis.scale.number in (2, 4, 8, 16, 32) and count <= _COMPARED_OUTPUTS:
        return True  # the usual case, in which neither has a rounding error
    theirs = method.nearest(axis, constant(count))
    ours = np.floor(np.arange(count, dtype=np.float32) * inverse)
    return theirs.is_constant and np.array_equal(theirs.array.clip(0, size - 1), ours.clip(0, size - 1))


def _by_gathering(x: Tensor, number: int, axis: ResizedAxis, method: ResizeMethod) -> Tensor:
    last = axis.size - 1
    if method.mode == "nearest":
        return gather(x, clamp(method.nearest(axis, axis.new_size), 0, last), number)
    floats_only(x)
    sources = method.sources(axis, axis.new_size)
    floor = unary("FLOOR", sources)
    base, weights = to_int(floor), tap_weights(sources - floor, method.cubic if method.mode == "cubic" else None)
    if method.excludes_outside:
        weights = {tap: select((base >= -tap) * (base + tap <= last), weight, 0) for tap, weight in weights.items()}
        total = functools.reduce(Tensor.__add__, weights.values())
        weights = {tap: weight / total for tap, weight in weights.items()}
    terms = (gather(x, clamp(base + tap, 0, last), number) * along(w, number, x.rank) for tap, w in weights.items())
    return functools.reduce(Tensor.__add__, terms)
