"""Shapes at which an op goes wrong, most of them in OpenCL's image mode. Writers avoid them; `check` warns."""

from collections.abc import Sequence

from graphopt.graph.inference import Fact
from graphopt.graph.sizes import Shape
from graphopt.mnn.tables import Op, StridedSliceParam

_WIDEST_PACK = 16
_SMALLEST_SUBGROUP = 4
RANK_THAT_VULKAN_DECLINES = 5


def softmax_may_overflow(dims: Shape, axis: int) -> bool:
    """Along a short axis that is not the last, the CPU forgets to subtract the maximum, and clips logits to ±87."""
    size = dims[axis]
    return any(inner != 1 for inner in dims[axis + 1 :]) and not (isinstance(size, int) and size >= _WIDEST_PACK)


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


def steps_backwards_wrongly(op: Op, inputs: Sequence[Fact]) -> bool:
    """With a negative step and more than three axes, a StridedSlice repeats its copies beyond the end of its output."""
    position = 4 if isinstance(op.main, StridedSliceParam) and op.main.fromType else 3
    steps = inputs[position].constant if position < len(inputs) else None
    return steps is not None and steps.min(initial=0) < 0 and inputs[0].rank not in (1, 2, 3)


def lacks_a_width_scale(inputs: Sequence[Fact]) -> bool:
    """An Interp of three axes by float scales takes the scale of a fourth from memory that was never written."""
    return len(inputs) == 2 and inputs[0].rank == 3 and inputs[1].dtype == "float32"
