"""Guard an op that crashes on an empty tensor: add an element before it, and cut that off afterward."""

from collections.abc import Iterable

from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import concat, cut, fill, length, shape_of, vector
from graphopt.graph.ops.builder import constant


def lengthened(x: Tensor, axes: Iterable[int], filler: float) -> Tensor:
    """With one more element at the end of each of these axes."""
    for axis in axes:
        shape = vector(shape_of(x, 0, axis), 1, shape_of(x, axis + 1))
        x = concat([x, fill(shape, constant(filler, x.is_float))], axis)
    return x


def shortened(y: Tensor, axes: Iterable[int], like: Tensor) -> Tensor:
    """Undo `lengthened`."""
    for axis in axes:
        y = cut(y, axis, 0, length(like, axis))
    return y
