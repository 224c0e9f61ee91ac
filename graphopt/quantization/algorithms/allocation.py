"""Spend bytes where they remove the most error."""

from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    nbytes: int
    damage: float  # the squared output error that it is expected to add


Allocation = tuple[int, ...]
"""For each layer, the number of its chosen option."""


def frontier(layers: Sequence[Sequence[Option]]) -> list[Allocation]:
    """From the smallest model to the most accurate: each buys the one upgrade that removes most damage for a byte.

    With errors that add up, no allocation is both smaller and better than one of these.
    """
    hulls = [_worthwhile(options) for options in layers]
    upgrades = [
        (-_rate(options[hull[step - 1]], options[hull[step]]), step, layer)
        for layer, (options, hull) in enumerate(zip(layers, hulls, strict=True))
        for step in range(1, len(hull))
    ]
    chosen = [hull[0] for hull in hulls]
    allocations = [tuple(chosen)]
    for _, step, layer in sorted(upgrades):
        chosen[layer] = hulls[layer][step]
        allocations.append(tuple(chosen))
    return allocations


def size_of(layers: Sequence[Sequence[Option]], allocation: Allocation) -> int:
    return sum(options[choice].nbytes for options, choice in zip(layers, allocation, strict=True))


def filled(layers: Sequence[Sequence[Option]], allocations: Sequence[Allocation], budget: int) -> Allocation | None:
    """The last of a frontier that fits, with whichever later upgrades still do. None if not even the first fits."""
    chosen, room = list(allocations[0]), budget - size_of(layers, allocations[0])
    for allocation in allocations[1:] if room >= 0 else ():
        for layer, (options, choice) in enumerate(zip(layers, allocation, strict=True)):
            if 0 < (cost := options[choice].nbytes - options[chosen[layer]].nbytes) <= room:
                chosen[layer], room = choice, room - cost
    return tuple(chosen) if room >= 0 else None


def _rate(smaller: Option, larger: Option) -> float:
    return (smaller.damage - larger.damage) / (larger.nbytes - smaller.nbytes)


def _worthwhile(options: Sequence[Option]) -> list[int]:
    """The options on the lower convex hull, by size."""
    hull: list[int] = []
    for number in sorted(range(len(options)), key=options.__getitem__):
        option = options[number]
        if hull and option.damage >= options[hull[-1]].damage:
            continue
        while len(hull) > 1 and _rate(options[hull[-2]], options[hull[-1]]) <= _rate(options[hull[-1]], option):
            hull.pop()
        hull.append(number)
    return hull
