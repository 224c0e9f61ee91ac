"""Tensors that have a scale and a zero point.

Ops are lowered on their real values, in float. A clip marks each quantized activation, and `finish` then puts the ops
between those marks in int8.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphopt.errors import FormatError, Refusal
from graphopt.frontends.common.grids import Bounds, Grid, as_stored
from graphopt.frontends.common.quantization import Quantization
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import clipped, rectified
from graphopt.graph.ops.builder import builder, constant
from graphopt.graph.ops.compute import floats_only, to_float
from graphopt.graph.ops.constants import Constant
from graphopt.graph.program import Program
from graphopt.mnn.tables import OpType, Relu6
from graphopt.mnn.values import Array

_LIMITS = {
    t.TensorType.INT4: (-8, 7),
    t.TensorType.INT8: (-128, 127),
    t.TensorType.UINT8: (0, 255),
    t.TensorType.INT16: (-32768, 32767),
}
# A mark after these would only stand in the optimizer's way, as between a padding and its convolution.
_UNMARKED = {"EXPAND_DIMS", "PAD", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
# LiteRT runs these on the quantized values, without a look at their scale.
_BLIND_TO_SCALES = {
    *_UNMARKED,
    *("AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "GATHER", "GATHER_ND", "MAXIMUM"),
    *("MAX_POOL_2D", "MINIMUM", "MIRROR_PAD", "PACK", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("REVERSE_V2", "SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "STRIDED_SLICE"),
    *("TILE", "UNPACK"),
}
_FUSE_ACTIVATIONS = {"ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL", "SUB", "TRANSPOSE_CONV"}


def is_quantized(info: t.TensorDef) -> bool:
    """Old files give a scale of 0 to plain integers."""
    return "INT" in info.type.name and bool(_scales(info).any())


def _scales(info: t.TensorDef) -> Array:
    return np.array((info.quantization and info.quantization.scale) or (), np.float32)


def _scales_and_zeros(info: t.TensorDef) -> tuple[Array, Array]:
    own, scales = info.quantization, _scales(info)
    zeros = np.array((own and own.zero_point) or [0], np.int64)
    low, high = _LIMITS.get(info.type, (0, 0))
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise FormatError(f"'{info.name}' has a scale that is negative or not finite")
    if zeros.size not in (1, scales.size):
        raise FormatError(f"'{info.name}' has {scales.size} scales and {zeros.size} zero points")
    if info.type in _LIMITS and not low <= zeros.min() <= zeros.max() <= high:
        raise FormatError(f"'{info.name}' has a zero point that {info.type.name.lower()} cannot hold")
    return scales, np.broadcast_to(zeros, scales.shape)


def real_values(info: t.TensorDef, stored: Array) -> tuple[Array, Array, Array]:
    """Of a quantized constant, with its scales and its zero points shaped to broadcast against them."""
    assert info.quantization is not None
    (scales, zeros), dims = _scales_and_zeros(info), stored.shape
    axis = info.quantization.quantized_dimension if len(dims) > 1 else 0  # a bias may name its weights' axis
    if scales.size > 1 and not (0 <= axis < len(dims) and dims[axis] == scales.size):
        raise FormatError(f"'{info.name}' has {scales.size} scales for axis {axis} of the shape {list(dims)}")
    along = [scales.size if each == axis else 1 for each in range(len(dims))]
    scales, zeros = scales.reshape(along), zeros.reshape(along).astype(np.float32)
    weights = np.asarray((stored.astype(np.float32) - zeros) * scales)
    if not np.isfinite(weights).all():
        raise FormatError(f"'{info.name}' has a scale of {scales.max():.3g}, so its values overflow float32")
    return weights, scales, zeros


def grid_of(info: t.TensorDef) -> Grid:
    scales, zeros = _scales_and_zeros(info)
    if info.type not in _LIMITS or scales.size > 1:
        raise Refusal(f"'{info.name}' is an activation that has {scales.size} scales, in {info.type.name.lower()}")
    grid = Grid(float(scales[0]), int(zeros[0]), _LIMITS[info.type])
    if grid.overflows:
        raise FormatError(f"'{info.name}' has a scale of {grid.scale:.3g}, so its values overflow float32")
    return grid


def from_bytes(info: t.TensorDef, x: Tensor) -> Tensor:
    """Have ops decode a quantized constant that is no layer's weights, so that it is stored as small as it was."""
    if not (x.is_constant and is_quantized(info) and _scales(info).size == 1 and info.type.name in ("INT8", "UINT8")):
        return x
    grid = grid_of(info)
    zero = grid.zero - grid.limits[0]
    steps = builder().place(constant(np.rint(x.array / grid.scale) + zero, False))
    return (to_float(steps) - zero) * grid.scale


def _is_within(inner: Grid, outer: Grid) -> bool:
    """To the nearest step."""
    return outer.ends[0] - outer.scale <= inner.ends[0] and inner.ends[1] <= outer.ends[1] + outer.scale


def check_scales(kind: str, tensors: Sequence[t.TensorDef]) -> None:
    """Refuse an op that would give quantized values another meaning. `tensors` are its inputs and outputs."""
    # A table that is gathered from may have a scale for each row.
    whole = [info for info in tensors if kind in _BLIND_TO_SCALES and is_quantized(info) and _scales(info).size == 1]
    grids = list(map(grid_of, whole))
    if not all(_is_within(grid, grids[0]) and _is_within(grids[0], grid) for grid in grids):
        raise Refusal("its inputs and its output are quantized differently")


def _with_its_activation(x: Tensor, grid: Grid) -> Tensor:
    """The converter drops a ReLU or a clip, since quantizing clips too. A GPU does not quantize, and needs it."""
    (low, high), last = grid.ends, x.producer and x.producer.type
    if last == OpType.ReLU6:
        return x
    if low == 0 and math.isclose(high, 6, abs_tol=grid.scale / 2):
        return clipped(x, 0, 6)
    if grid.is_round:
        return clipped(x, round(low, 6), round(high, 4))
    return rectified(x) if low == 0 and last != OpType.ReLU else x


class Quantized:
    def __init__(self, program: Program) -> None:
        self._program, self._is_used = program, False
        self._weights: list[Quantization] = []
        self._marks: dict[Bounds, Grid] = {}  # by the bounds of the clip, as float32

    def constant(self, info: t.TensorDef, stored: Constant) -> Tensor:
        """The real values of a quantized constant."""
        weights, scales, zeros = real_values(info, stored.array)
        if info.type in _LIMITS and weights.ndim:
            self._weights.append(Quantization.of(weights, scales, zeros, _LIMITS[info.type]))
        self._is_used = True
        return constant(weights)

    def note_stacked(self, parts: Sequence[t.TensorDef], whole: Tensor) -> None:
        """Let a matrix that holds the rows of several quantized ones be stored quantized too."""
        if not all(is_quantized(info) and info.type == t.TensorType.INT8 for info in parts) or not whole.is_constant:
            return
        rows, pairs = whole.fixed_dims()[0] // len(parts), list(map(_scales_and_zeros, parts))
        if all(scales.size in (1, rows) for scales, _ in pairs):
            scales, zeros = np.concatenate([np.broadcast_to(np.array(pair), (2, rows)) for pair in pairs], 1)[..., None]
            self._weights.append(Quantization.of(whole.array, scales, zeros, _LIMITS[t.TensorType.INT8]))

    def with_one_scale(self, info: t.TensorDef, weights: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
        """Split weights that have a scale for each output, along `axis`, into some with one scale, and factors."""
        own = info.quantization
        if not (own and is_quantized(info) and weights.is_constant and info.type in _LIMITS):
            return None
        scales, zeros = _scales_and_zeros(info)
        if scales.size == 1 or own.quantized_dimension or zeros.any() or not scales.all():
            return None
        along, largest = [-1 if each == axis else 1 for each in range(weights.rank)], scales.max(keepdims=True)
        values = np.rint(weights.array / scales.reshape(along)) * largest + np.float32(0)  # which leaves no -0
        self._weights.append(Quantization.of(values, largest, np.zeros(1, np.float32), _LIMITS[info.type]))
        return constant(values), constant(scales / largest)

    def input(self, info: t.TensorDef, fed: Tensor) -> Value:
        """The real values of a quantized input. `fed` is an integer if the input is uint8, and otherwise float."""
        grid = grid_of(info)
        return Value(self._marked(fed if fed.is_float else (to_float(fed) - grid.zero) * grid.scale, grid))

    def result(self, info: t.TensorDef, value: Value, kind: str, source: t.TensorDef | None) -> Value:
        """What an op of this kind leaves in a quantized tensor. `source` is the op's first input."""
        x, grid = value.held, grid_of(info)
        floats_only(x)
        if kind in _UNMARKED:
            return value
        if kind in _FUSE_ACTIVATIONS:
            x = _with_its_activation(x, grid)
        elif kind == "QUANTIZE" and source and is_quantized(source) and not _is_within(grid_of(source), grid):
            x = clipped(x, *grid.bounds())  # two marks in a row would count as the wider one
        return Value(self._marked(x, grid), value.order)

    def _marked(self, x: Tensor, grid: Grid) -> Tensor:
        self._is_used = True
        self._marks[as_stored(grid.marker)] = grid
        return clipped(x, *grid.marker)

    def finish(self) -> list[str]:
        """Called once the graph is whole. Returns notes for the report."""
        if not self._is_used:
            return []
        from graphopt.frontends.common.requantize import requantize  # a float model is spared importing the quantizer

        in_int8 = {bounds: params for bounds, grid in self._marks.items() if (params := grid.int8_params)}
        notes = requantize(self._program, self._weights, in_int8, recenters=True)
        # The marks that are left have done their job, and can clip exactly where their grids end.
        for clip in (op.main for graph in self._program.graphs for op in graph if isinstance(op.main, Relu6)):
            if grid := self._marks.get(as_stored((clip.minValue, clip.maxValue))):
                clip.minValue, clip.maxValue = grid.bounds()
        return notes
