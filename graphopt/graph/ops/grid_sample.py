"""GridSample. MNN's own op takes `align_corners` from a stray register in float16 on ARM, so gather the neighbors."""

import functools
import itertools
from typing import NamedTuple

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, arange, gather, length, move_axis, unsqueeze
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import absolute, clamp, maximum, minimum, round_to_even, to_float, to_int, unary
from graphopt.graph.ops.indexing import by_offsets
from graphopt.graph.ops.resize import tap_weights

_CUBIC = -0.75


class _Tap(NamedTuple):
    position: Tensor
    weight: Tensor


class GridSampler(NamedTuple):
    mode: str
    padding: str
    aligns_corners: bool

    def in_pixels(self, coordinates: Tensor, size: Tensor) -> Tensor:
        """Of coordinates that run from -1 to 1."""
        return coordinates * ((size - 1 if self.aligns_corners else size) * 0.5) + (size - 1) * 0.5

    def taps(self, at: Tensor, size: Tensor) -> list[_Tap]:
        """Along one axis."""
        if self.padding == "zeros":
            at = clamp(at, -3, size + 2)  # beyond which no tap is inside
        elif self.mode != "cubic":  # whose taps are brought back one by one
            at = self._inside(at, size)
        if self.mode == "nearest":
            start, weights = round_to_even(at), {0: constant(1.0)}
        else:
            start = unary("FLOOR", at)
            weights = tap_weights(at - start, _CUBIC if self.mode == "cubic" else None)
        taps = []
        for distance, weight in weights.items():
            position = start + distance
            inside = self._inside(position, size)
            if self.padding == "zeros":
                weight = weight * (1 - minimum(absolute(position - inside), 1))
            taps.append(_Tap(to_int(inside + 0.5), weight))
        return taps

    def _inside(self, at: Tensor, size: Tensor) -> Tensor:
        if self.padding == "reflection":
            edge, span = (0.0, maximum(size - 1, 1)) if self.aligns_corners else (-0.5, size)
            distance = absolute(at - edge)
            phase = distance - unary("FLOOR", distance / (span * 2)) * (span * 2)
            at = span - absolute(phase - span) + edge
        return clamp(at, 0, size - 1)


def grid_sample(x: Tensor, grid: Tensor, sampler: GridSampler) -> Tensor:
    places = [  # the grid gives the last axis first
        sampler.in_pixels(gather(grid, constant(x.rank - 1 - axis), -1), to_float(length(x, axis)))
        for axis in range(2, x.rank)
    ]
    return sample_at(x, places, sampler)


def sample_at(x: Tensor, places: list[Tensor], sampler: GridSampler) -> Tensor:
    """`places` has a tensor for each axis of the image, in pixels. Their first axis is the batch."""
    taps = [sampler.taps(at, to_float(length(x, axis))) for axis, at in enumerate(places, 2)]
    pixels, items = move_axis(x, 1, -1), along(arange(0, length(x, 0)), 0, places[0].rank)

    def term(corner: tuple[_Tap, ...]) -> Tensor:
        values = by_offsets(pixels, [items, *(tap.position for tap in corner)])
        weight = functools.reduce(Tensor.__mul__, (tap.weight for tap in corner))
        return values if weight.number == 1 else values * unsqueeze(weight, [-1])

    return move_axis(functools.reduce(Tensor.__add__, map(term, itertools.product(*taps))), -1, 1)
