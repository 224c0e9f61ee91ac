"""The sliding windows of convolutions and pools."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, arange, gather, length, reshape, shape_of, unsqueeze, vector
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, reduce, select
from graphopt.graph.ops.padding import zero_padded
from graphopt.inference.sizes import Size


class Window(NamedTuple):
    """How a kernel slides along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    # SAME_UPPER or SAME_LOWER, where the padding depends on a length that is not known
    same: str | None = None

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def taps(self, count: Tensor) -> Tensor:
        """The positions that `count` windows read: a row for each window, and a column for each of its taps."""
        starts = arange(0, count) * self.stride - self.before
        return unsqueeze(starts, [1]) + constant(np.arange(self.kernel) * self.dilation)

    def padded(self, total: int, mode: str) -> "Window":
        """Share `total` between the two ends. An odd one goes after the data only for SAME_UPPER."""
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before, same=None)

    def settled(self, size: Size) -> "Window":
        """With explicit padding, if that can be known."""
        if self.same is None or not (isinstance(size, int) or self.stride == 1):
            return self
        overhang = (size - 1) % self.stride + 1 if isinstance(size, int) else 1
        return self.padded(max(0, self.extent - overhang), self.same)


def same_padding(x: Tensor, axis: int, window: Window) -> tuple[Tensor, Tensor]:
    """The padding that `Window.settled` could not know, computed at run time."""
    total = maximum(window.extent - 1 - (length(x, axis) - 1) % window.stride, 0)
    half = total / 2
    return (half, total - half) if window.same == "SAME_UPPER" else (total - half, half)


def pads_of(rows: Window, columns: Window) -> list[int]:
    return [rows.before, columns.before, rows.after, columns.after]


def padded_first(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, list[Window]]:
    """`x` with the windows' padding as zeros, and the windows without it."""
    padded = {axis: window for axis, window in enumerate(windows, 2) if window.before or window.after}
    amounts = {axis: (constant(window.before), constant(window.after)) for axis, window in padded.items()}
    return zero_padded(x, amounts), [window._replace(before=0, after=0) for window in windows]


def overlap_add(x: Tensor, axis: int, window: Window, size: Tensor) -> Tensor:
    """The reverse of gathering taps. `x` has windows along `axis` and their taps along the next; those become one."""
    count, taps = length(x, axis), constant(np.arange(window.kernel))
    # For each position and each tap: where the window would start that puts this tap there.
    starts = unsqueeze(arange(0, size) + window.before, [1]) - taps * window.dilation
    exists = (starts >= 0) * (starts % window.stride < 1) * (starts < count * window.stride)
    flat = reshape(x, vector(*[0] * axis, -1, shape_of(x, axis + 2)))
    terms = gather(flat, (starts / window.stride * window.kernel + taps) * exists, axis)
    return reduce("SUM", select(along(exists, axis, terms.rank), terms, 0), [axis + 1], keep=False)
