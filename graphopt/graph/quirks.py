"""Shapes at which OpenCL's image mode, the default on Adreno, gets an op wrong. Writers avoid them; `check` warns."""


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
