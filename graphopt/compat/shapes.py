"""Shapes at which an op goes wrong, most of them in OpenCL's image mode.

The builder asks here before it writes an op, and the detectors ask here about an op that exists.
"""

from graphopt.inference.sizes import Shape, product

WIDEST_PACK = 16  # channels in a group of NC4HW4, on AVX-512
_SMALLEST_SUBGROUP = 4
RANK_THAT_VULKAN_DECLINES = 5
# In float16 a pool rounds its sum after each term. On ARM the error is 0.005 at 800 terms, and 0.4 at 12,000.
MOST_POOLED = 512


def pool_loses_terms(dims: Shape | None) -> bool:
    """Whether a global average pool may have too many."""
    area = product(dims[2:]) if dims else None
    return not isinstance(area, int) or area > MOST_POOLED


def softmax_may_overflow(dims: Shape, axis: int) -> bool:
    """Along a short axis that is not the last, the CPU forgets to subtract the maximum, and clips logits to ±87."""
    size = dims[axis]
    return any(inner != 1 for inner in dims[axis + 1 :]) and not (isinstance(size, int) and size >= WIDEST_PACK)


def softmax_may_race(dims: Shape, axis: int) -> bool:
    """Vulkan's first thread overwrites the maximum with its sum, while those of other subgroups may yet read it."""
    size = dims[axis]
    per_thread = 4 if len(dims) <= 2 and axis in (-1, len(dims) - 1) else 1  # channels, whatever the layout
    fits_a_subgroup = isinstance(size, int) and size <= _SMALLEST_SUBGROUP * per_thread
    return len(dims) < RANK_THAT_VULKAN_DECLINES and not fits_a_subgroup


def norm_is_portable(rank: int, axes: int) -> bool:
    """For a LayerNorm over the last `axes`."""
    return (rank, axes) in ((3, 1), (4, 1), (4, 2))


def softmax_is_portable(rank: int, axis: int) -> bool:
    return rank <= 4 or axis == rank - 1


def reduction_is_portable(rank: int, axis: int, keeps_axis: bool) -> bool:
    """For a Reduction over one axis."""
    if rank > 4 and axis >= 3:
        return False
    return keeps_axis or rank <= 2 or axis == rank - 1
