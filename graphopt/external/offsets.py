"""Plan a weight file: give each record an offset, and store equal bytes once."""

from collections.abc import Sequence
from typing import NamedTuple

from graphopt.storage.content import content_numbers
from graphopt.storage.payload import Payload, Zeros


class Extent(NamedTuple):
    """Pieces that must lie back to back. Another extent may use any run of them as its own."""

    pieces: Sequence[Payload]
    align: int = 1
    min_offset: int = 0


class WeightLayout(NamedTuple):
    offsets: list[int]  # of each extent
    payloads: list[Payload]  # the whole file, padding included
    size: int
    guests: list[int]  # the extents that lie in the bytes of another


def plan_weight_file(extents: Sequence[Extent]) -> WeightLayout:
    """Lay the extents out in order, which is the order in which the runtime reads them."""
    pieces = [[piece for piece in extent.pieces if piece.nbytes] for extent in extents]
    number_of = content_numbers(piece for group in pieces for piece in group)

    # Longest first, so that a constant finds the convolution that holds its bytes wherever that stands.
    runs: dict[tuple[int, ...], tuple[int, int]] = {}  # content -> the extent that holds it, and how far in
    guests: dict[int, tuple[int, int]] = {}
    min_offsets = [extent.min_offset for extent in extents]
    for index in sorted(range(len(extents)), key=lambda index: -len(pieces[index])):
        content = tuple(number_of[piece.origin] for piece in pieces[index])
        host = runs.get(content)
        if host and host[1] % extents[index].align == 0:
            guests[index] = host
            min_offsets[host[0]] = max(min_offsets[host[0]], min_offsets[index] - host[1])
            continue
        distance = 0
        for start, piece in enumerate(pieces[index]):
            for stop in range(start + 1, len(content) + 1):
                if distance % extents[index].align == 0:
                    runs[content[start:stop]] = index, distance  # of use to any guest
                else:
                    runs.setdefault(content[start:stop], (index, distance))
            distance += piece.nbytes

    offsets, payloads, size = [0] * len(extents), list[Payload](), 0
    for index, extent in enumerate(extents):
        if index not in guests:
            start = max(size, min_offsets[index])
            offsets[index] = start = start + -start % extent.align
            payloads += [Zeros(start - size), *pieces[index]] if start > size else pieces[index]
            size = start + sum(piece.nbytes for piece in pieces[index])
    for index, (host_index, distance) in guests.items():
        offsets[index] = offsets[host_index] + distance
    return WeightLayout(offsets, payloads, size, list(guests))
