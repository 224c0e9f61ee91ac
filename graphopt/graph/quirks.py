"""Shapes at which an op goes wrong, most of them in OpenCL's image mode. Writers avoid them; `check` warns."""

from collections.abc import Callable

from graphopt.graph.inference import Fact
from graphopt.graph.inference.reshaping import PERMUTES, RESHAPES
from graphopt.graph.sizes import Shape
from graphopt.mnn.tables import MNN_DATA_FORMAT, Op, OpType, StridedSliceParam

_WIDEST_PACK = 16
_ONLY_COPY = {
    *RESHAPES,
    *PERMUTES,
    OpType.ConvertTensor,
    OpType.Identity,
    OpType.StridedSlice,
    OpType.Slice,
    OpType.Concat,
}
_LONGEST_RUN = 32


def softmax_may_overflow(dims: Shape, axis: int) -> bool:
    """Along a short axis that is not the last, the CPU forgets to subtract the maximum, and clips logits to ±87."""
    size = dims[axis]
    return any(inner != 1 for inner in dims[axis + 1 :]) and not (isinstance(size, int) and size >= _WIDEST_PACK)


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


def reverses_a_packed_tensor(op: Op, producer: Callable[[int], Op | None], fact: Callable[[int], Fact]) -> bool:
    """Whether a StridedSlice steps backwards through what was packed. In a batch, the CPU then writes out of bounds."""
    position = 4 if isinstance(op.main, StridedSliceParam) and op.main.fromType else 3
    steps = fact(op.inputs[position]).constant if position < len(op.inputs) else None
    if steps is None or steps.min(initial=0) >= 0:
        return False
    tensor = op.inputs[0]
    for _ in range(_LONGEST_RUN):
        source = producer(tensor)
        if fact(tensor).layout == MNN_DATA_FORMAT.NC4HW4 or not (
            source and source.inputs and source.type in _ONLY_COPY
        ):
            break
        tensor = source.inputs[0]
    return fact(tensor).layout == MNN_DATA_FORMAT.NC4HW4 and fact(tensor).dtype == "float32"
