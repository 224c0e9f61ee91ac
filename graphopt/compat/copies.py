"""Where the runtime scrambles a run of reshapes and permutes.

It joins such a run into one strided copy. If one end is NC4HW4, and the copy is a transposition whose three lengths
equal that tensor's batch, channels and area, it takes the copy for the conversion to or from NHWC without a look at
the strides. Lengths can be equal by chance, and dynamic ones can be anything.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from graphopt.inference.sizes import Shape, Size, exact_quotient, may_be_equal, product, symbols_in, with_ones

_MOST_SYMBOLS = 6


class _Run(NamedTuple):
    """Elements that lie evenly spaced in the NC4HW4 tensor, if that is taken in NCHW order."""

    size: Size
    stride: Size


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    joined: list[_Run] = []
    for run in runs:
        if joined and joined[-1].stride == product(run):
            joined[-1] = _Run(product([joined[-1].size, run.size]), run.stride)
        elif run.size != 1:
            joined.append(run)
    return joined


class View(NamedTuple):
    """The order in which a tensor holds the elements of an NC4HW4 one. None is unknown."""

    nc4hw4_shape: Shape | None
    runs: Sequence[_Run] | None

    @classmethod
    def of(cls, shape: Shape | None) -> Self:
        return cls(shape, None if shape is None else _joined([_Run(product(shape), 1)]))

    @property
    def is_always_safe(self) -> bool:
        """As the ends of a dense layer are."""
        return self.nc4hw4_shape is not None and 1 in (product(self.nc4hw4_shape[1:2]), product(self.nc4hw4_shape[2:]))

    def permuted(self, dims: Shape | None, order: Sequence[int] | None) -> "View":
        """After a reshape to `dims`, and then a permute."""
        if dims is None or order is None or self.runs is None:
            return View(self.nc4hw4_shape, None)
        axes = _regrouped(list(self.runs), dims)
        if axes is None:
            dims, order = _in_blocks(dims, order, product(run.size for run in self.runs))
            is_in_order = len(self.runs) == 1 and self.runs[0].stride == 1  # and so can be cut up in any way
            axes = _regrouped([_Run(product(dims), 1)] if is_in_order else list(self.runs), dims)
        if axes is None:
            return View(self.nc4hw4_shape, None)
        return View(self.nc4hw4_shape, _joined(run for axis in order for run in axes[axis]))

    @property
    def may_be_scrambled(self) -> bool:
        if self.nc4hw4_shape is None or self.runs is None:
            return True
        lengths = self.nc4hw4_shape[0], self.nc4hw4_shape[1], product(self.nc4hw4_shape[2:])
        symbols = symbols_in([*lengths, *(run.size for run in self.runs)])
        if len(symbols) > _MOST_SYMBOLS:
            return True
        for count in range(len(symbols) + 1):
            for ones in itertools.combinations(symbols, count):
                runs = _joined(_Run(with_ones(size, ones), with_ones(stride, ones)) for size, stride in self.runs)
                if _misleads(runs, *(with_ones(size, ones) for size in lengths)):
                    return True
        return False


def _in_blocks(dims: Shape, order: Sequence[int], count: Size) -> tuple[Shape, list[int]]:
    """The same permute of `count` elements, with the axes that stay together joined.

    A reshape to a computed shape has lengths that inference cannot relate to the others. If they all lie in one
    block, that block has what the others leave.
    """
    starts = sorted(axis for at, axis in enumerate(order) if at == 0 or order[at - 1] != axis - 1)
    blocks = [product(dims[start:stop]) for start, stop in itertools.pairwise([*starts, len(dims)])]
    unrelated = [at for at, size in enumerate(blocks) if not symbols_in([size]) <= symbols_in([count])]
    if len(unrelated) == 1:
        (at,) = unrelated
        blocks[at] = exact_quotient(count, product(blocks[:at] + blocks[at + 1 :])) or blocks[at]
    return tuple(blocks), [starts.index(axis) for axis in order if axis in starts]


def _regrouped(runs: list[_Run], dims: Shape) -> list[list[_Run]] | None:
    """The runs that make up each axis."""
    axes: list[list[_Run]] = []
    for wanted in dims:
        axes.append([])
        while wanted != 1 and runs:
            size, stride = run = runs.pop(0)
            if (rest := exact_quotient(size, wanted)) not in (None, 1):
                run = _Run(wanted, product([stride, rest or 1]))
                runs.insert(0, _Run(rest or 1, stride))
            if (missing := exact_quotient(wanted, run.size)) is None:
                return None
            axes[-1].append(run)
            wanted = missing
    return None if runs else axes


def _misleads(runs: list[_Run], batch: Size, channels: Size, area: Size) -> bool:
    if len(runs) not in (2, 3) or runs[-1].stride == 1:
        return False
    last, inner = runs[-1].size, next(run.size for run in runs if run.stride == 1)
    kept = next((run for run in runs[:-1] if run.stride != 1), None)
    if kept is None and batch != 1:  # the runtime may have left either run in two parts, of which one equals the batch
        return any(may_be_equal(size, length) for size in (last, inner) for length in (channels, area))
    if not may_be_equal(kept.size if kept else 1, batch):
        return False
    is_swapped = may_be_equal(inner, channels) and may_be_equal(last, area)
    if kept is None or (kept is runs[0] and kept.stride == product([last, inner])):  # the batch stays outermost
        return is_swapped and inner != area
    return is_swapped or (may_be_equal(inner, area) and may_be_equal(last, channels))
