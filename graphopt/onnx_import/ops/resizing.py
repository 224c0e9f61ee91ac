"""Resize and GridSample.

MNN's Interp takes the resizes in which it agrees with ONNX, and the rest gather along each axis.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from graphopt.errors import Refusal
from graphopt.graph.build.arrange import along, arange, gather, item, length, permute, unsqueeze, vector
from graphopt.graph.build.builder import constant
from graphopt.graph.build.compute import (
    absolute,
    clamp,
    floats_only,
    maximum,
    minimum,
    packed,
    select,
    to_float,
    to_int,
    unary,
)
from graphopt.graph.tensor import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.onnx_import.node import Node, lowers
from graphopt.onnx_import.ops.indexing import by_offsets

_MODES = t.CoordinateTransformationMode
_LINEAR_MODES = {"half_pixel": _MODES.HalfPixels, "align_corners": _MODES.AlignCorners, "asymmetric": _MODES.Asymmetric}
_NEAREST, _LINEAR = 1, 2
# Where the length is open, two ways of choosing the nearest pixel are compared on this many outputs.
_COMPARED_OUTPUTS = 1 << 14


@dataclass(frozen=True)
class _Axis:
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
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic: float
    excludes_outside: bool

    def sources(self, axis: _Axis, count: Tensor) -> Tensor:
        """Where in the input each of the first `count` outputs lies."""
        at, size, new_size = to_float(arange(0, count)), to_float(axis.size), to_float(axis.new_size)
        if self.coordinates == "asymmetric":
            return at / axis.scale
        if self.coordinates == "align_corners":
            return at * (size - 1) / maximum(new_size - 1, 1)
        if self.coordinates == "tf_half_pixel_for_nn":
            return (at + 0.5) / axis.scale
        centred = (at + 0.5) / axis.scale - 0.5
        if self.coordinates == "half_pixel_symmetric":
            return size * 0.5 * (1 - new_size / (size * axis.scale)) + centred
        return select(new_size > 1, centred, 0) if self.coordinates == "pytorch_half_pixel" else centred

    def nearest(self, sources: Tensor) -> Tensor:
        if self.rounding.startswith("round"):
            down = self.rounding == "round_prefer_floor"
            return to_int(unary("CEIL", sources - 0.5) if down else unary("FLOOR", sources + 0.5))
        return to_int(unary(self.rounding.upper(), sources))

    def weights(self, fraction: Tensor) -> dict[int, Tensor]:
        """By the distance of a tap from the pixel at or before the source."""
        if self.mode == "linear":
            return {0: 1 - fraction, 1: fraction}
        a = self.cubic
        near = {tap: (d * (a + 2) - (a + 3)) * d * d + 1 for tap, d in ((0, fraction), (1, 1 - fraction))}
        return near | {tap: (((d - 5) * d + 8) * d - 4) * a for tap, d in ((-1, fraction + 1), (2, 2 - fraction))}


@lowers("Resize", limits="No `antialias`, `tf_crop_and_resize` or `keep_aspect_ratio_policy`")
def resize(node: Node) -> Tensor:
    node.ignore("extrapolation_value")  # of tf_crop_and_resize
    node.choice("antialias", 0)
    node.choice("keep_aspect_ratio_policy", "stretch")
    coordinates = (*_LINEAR_MODES, "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn")
    method = _Method(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice("coordinate_transformation_mode", *coordinates),
        node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("exclude_outside", 0)),
    )
    x, axes = node[0], _changed_axes(node)
    if method.coordinates == "align_corners" and not all(axis.is_exact for axis in axes.values()):
        raise Refusal("runtimes disagree on align_corners with scales that may give a fractional size")
    if axes and x.is_float and x.rank == 4 and min(axes) >= 2 and (y := _by_mnn(x, axes, method)):
        return y
    for number, axis in axes.items():
        x = _by_gathering(x, number, axis, method)
    return x


def _changed_axes(node: Node) -> dict[int, _Axis]:
    x, sizes, axes = node[0], node.optional(3), {}
    for position, number in enumerate(map(x.axis, node.attribute("axes") or range(x.rank))):
        size = length(x, number)
        if sizes is None or sizes.size == 0:
            scale = item(node[2], position)
            if scale.number != 1:
                axes[number] = _Axis(size, to_int(to_float(size) * scale), scale, True)
        elif item(sizes, position).elements != [x.dims[number]]:
            new_size = item(sizes, position)
            axes[number] = _Axis(size, new_size, to_float(new_size) / to_float(size), False)
    return axes


def _by_mnn(x: Tensor, axes: dict[int, _Axis], method: _Method) -> Tensor | None:
    if not all(axis.is_exact for axis in axes.values()):
        return None
    if method.mode == "nearest" and all(_picks_as_mnn(axis, method) for axis in axes.values()):
        main = t.Interp(resizeType=_NEAREST, ctm=_MODES.Asymmetric)
    elif method.mode == "linear" and method.coordinates in _LINEAR_MODES:
        main = t.Interp(resizeType=_LINEAR, ctm=_LINEAR_MODES[method.coordinates])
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


def _grows(axis: _Axis) -> bool:
    """Whether the output has more than one pixel, which is where PyTorch's half pixels are the usual ones."""
    return (axis.new_size.number or 0) > 1 or (axis.scale.number or 0) >= 2


def _picks_as_mnn(axis: _Axis, method: _Method) -> bool:
    """Whether rounding leads both to the same pixels. MNN multiplies by the inverse of the scale, and rounds down."""
    count, size = axis.new_size.number, axis.size.number
    if count and size:
        inverse = np.float32(size) / np.float32(count)
    elif axis.scale.number:
        count, size, inverse = _COMPARED_OUTPUTS, _COMPARED_OUTPUTS, np.float32(1) / np.float32(axis.scale.number)
    else:
        return False
    theirs = method.nearest(method.sources(axis, constant(count)))
    ours = np.floor(np.arange(count, dtype=np.float32) * inverse)
    return theirs.is_constant and np.array_equal(theirs.array.clip(0, size - 1), ours.clip(0, size - 1))


def _by_gathering(x: Tensor, number: int, axis: _Axis, method: _Method) -> Tensor:
    sources, last = method.sources(axis, axis.new_size), axis.size - 1
    if method.mode == "nearest":
        return gather(x, clamp(method.nearest(sources), 0, last), number)
    floats_only(x)
    floor = unary("FLOOR", sources)
    base, weights = to_int(floor), method.weights(sources - floor)
    if method.excludes_outside:
        weights = {tap: select((base >= -tap) * (base + tap <= last), weight, 0) for tap, weight in weights.items()}
        total = functools.reduce(Tensor.__add__, weights.values())
        weights = {tap: weight / total for tap, weight in weights.items()}
    terms = (gather(x, clamp(base + tap, 0, last), number) * along(w, number, x.rank) for tap, w in weights.items())
    return functools.reduce(Tensor.__add__, terms)


@lowers("GridSample", limits="2-D and linear, with `zeros` or `border` padding")
def grid_sample(node: Node) -> Tensor:
    node.choice("mode", "linear", "bilinear")
    is_zero_padded = node.choice("padding_mode", "zeros", "border") == "zeros"
    x, grid = node[0], node[1]
    if x.rank != 4:
        raise Refusal(f"it is {x.rank - 2}-D")
    # MNN's own op takes `align_corners` from a stray register in float16 on ARM, so gather the four neighbours.
    aligns_corners = bool(node.attribute("align_corners", 0))

    def neighbours(coordinate: int, axis: int) -> list[tuple[Tensor, Tensor]]:
        """The position and the weight of each of the two along an axis."""
        size, at = to_float(length(x, axis)), gather(grid, constant(coordinate), 3)
        at = at * ((size - 1 if aligns_corners else size) * 0.5) + (size - 1) * 0.5
        at = clamp(at, -1, size) if is_zero_padded else clamp(at, 0, size - 1)
        floor, found = unary("FLOOR", at), []
        for position, weight in ((floor, 1 - (at - floor)), (floor + 1, at - floor)):
            inside = clamp(position, 0, size - 1)
            is_outside = minimum(absolute(position - inside), 1)
            found.append((to_int(inside), weight * (1 - is_outside) if is_zero_padded else weight))
        return found

    pixels, items = permute(x, [0, 2, 3, 1]), along(arange(0, length(x, 0)), 0, 3)
    terms = (
        by_offsets(pixels, [items, row, column]) * unsqueeze(row_weight * column_weight, [3])
        for (row, row_weight), (column, column_weight) in itertools.product(neighbours(1, 2), neighbours(0, 3))
    )
    return permute(functools.reduce(Tensor.__add__, terms), [0, 3, 1, 2])
