"""Spend bytes where they remove the most error."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A search ends once it is within this share of the smallest size.
_CLOSE_ENOUGH = 0.01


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


def damage_of(layers: Sequence[Sequence[Option]], allocation: Allocation) -> float:
    return sum(options[choice].damage for options, choice in zip(layers, allocation, strict=True))


def first_within(
    layers: Sequence[Sequence[Option]],
    allocations: Sequence[Allocation],
    measure: Callable[[Allocation], float],
    limit: float,
) -> Allocation | None:
    """About the first of a frontier whose measured error is within `limit`. None if not even the last one's is.

    Measuring is slow, so each try aims where the errors so far say that the limit lies.
    """
    errors = {0: measure(allocations[0])}
    if errors[0] <= limit:
        return allocations[0]

    def size(at: int) -> int:
        return size_of(layers, allocations[at])

    def damage(at: int) -> float:
        return damage_of(layers, allocations[at])

    def aimed(low: int, high: int) -> int:
        wanted = damage(low) * (limit / errors[low]) ** 2
        if high in errors:  # the squared error is taken as linear in the damage
            share = (limit**2 - errors[high] ** 2) / (errors[low] ** 2 - errors[high] ** 2)
            wanted = damage(high) + share * (damage(low) - damage(high))
        return bisect_left(range(high), True, low, key=lambda at: damage(at) <= wanted)

    low, high, misses = 0, len(allocations), 0  # `low` fails, and `high` passes unless it is past the end
    while high - low > 1 and (high not in errors or size(high) - size(low) > _CLOSE_ENOUGH * size(high)):
        # Where the aim keeps falling on one side, halving is quicker.
        at = aimed(low, high) if abs(misses) < 3 and math.isfinite(errors[low]) else (low + high) // 2
        at = min(max(at, low + 1), high - 1)
        errors[at] = measure(allocations[at])
        if errors[at] <= limit:
            high, misses = at, min(misses, 0) - 1
        else:
            low, misses = at, max(misses, 0) + 1
    return allocations[high] if high in errors else None


def filled(layers: Sequence[Sequence[Option]], allocations: Sequence[Allocation], budget: int) -> Allocation | None:
    """The last of a frontier that fits, with whichever later upgrades still do. None if not even the first fits."""
    chosen, room = list(allocations[0]), budget - size_of(layers, allocations[0])
    for allocation in allocations[1:] if room >= 0 else ():
        for layer, (options, choice) in enumerate(zip(layers, allocation, strict=True)):
            if 0 < (cost := options[choice].nbytes - options[chosen[layer]].nbytes) <= room:
                chosen[layer], room = choice, room - cost
    return tuple(chosen) if room >= 0 else None


def best_that_fits(
    layers: Sequence[Sequence[Option]],
    allocations: Sequence[Allocation],
    real_size: Callable[[Allocation], int],
    limit: int,
    overhead: int,
) -> tuple[Allocation, int]:
    """The best from a frontier whose real size is within `limit`, and the budget for the layers that gave it.

    The first allocation must fit, and `overhead` is what it takes beside its layers. Tables and padding vary a little
    with the choice, so the real size has the last word.
    """
    budget = limit - overhead
    while True:
        best = filled(layers, allocations, budget) or allocations[0]
        if (excess := real_size(best) - limit) <= 0:
            return best, budget
        budget = min(budget, size_of(layers, best)) - excess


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
