"""MNN's ops that move elements or measure tensors, each as a function on tensors."""

import math
from collections.abc import Sequence

import numpy as np

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Operand, Tensor
from graphopt.graph.ops.builder import (
    as_tensors,
    broadcast_shape,
    builder,
    constant,
    emit,
    emit_several,
    inferred,
    integers,
)
from graphopt.graph.ops.constants import Constant
from graphopt.inference.base import INT_MAX
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from graphopt.storage.transposed import transposed


def shape_of(x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    if start == 0 and stop is None:
        return emit(OpType.Shape, [x])
    wanted = x.dims[start:stop]
    lengths = [dim for dim in wanted if isinstance(dim, int)]
    if len(lengths) == len(wanted):
        return integers(lengths)
    first, last, _ = slice(start, stop).indices(x.rank)
    return cut(shape_of(x), 0, first, last)


def length(x: Tensor, axis: int) -> Tensor:
    """One dimension, as a scalar."""
    dim = x.dims[axis]
    return constant(dim) if isinstance(dim, int) else item(shape_of(x), x.axis(axis))


def item(values: Tensor, index: int) -> Tensor:
    return gather(values, constant(index), 0)


def vector(*parts: Operand) -> Tensor:
    """Scalars and vectors of integers, end to end."""
    tensors = [part if isinstance(part, Tensor) else constant([part]) for part in parts]
    return concat([x if x.rank else unsqueeze(x, [0]) for x in tensors], 0)


def convert(x: Tensor, layout: Layout) -> Tensor:
    return emit(OpType.ConvertTensor, [x], t.TensorConvertInfo(source=x.layout or Layout.NCHW, dest=layout))


def _relabel(kind: OpType, inputs: list[Tensor], main: t.Reshape | t.SqueezeParam) -> Tensor:
    """An op that changes only the shape. A constant of any size keeps its bytes."""
    x = inputs[0]
    dims = None if x.size is None else inferred(kind, inputs, main).fixed_dims
    if dims is not None and x.size != math.prod(dims):
        raise Refusal(f"{x.size} elements cannot take the shape {list(dims)}")
    return x.with_bytes(x.stored, dims) if isinstance(x, Constant) and dims is not None else emit(kind, inputs, main)


def literal(shape: Tensor) -> Tensor:
    """A Reshape's target in which a 0 is a length, not a copy. MNN reads those in TensorFlow's layout so."""
    if shape.is_constant or shape.layout != Layout.NCHW or shape.fact.rank != 1:
        return shape
    return convert(unsqueeze(shape, [0]), Layout.NHWC)  # a conversion scrambles a vector, but not a row


def reshape(x: Tensor, shape: Tensor | Sequence[int]) -> Tensor:
    """A 0 keeps the dimension in that place, and a -1 takes what is left."""
    shape = shape if isinstance(shape, Tensor) else integers(shape)
    if x.shape is not None and 0 in (shape.elements or [])[x.rank :]:
        raise Refusal("its shape keeps a dimension that the input lacks")
    if (0 in (x.shape or ()) and not shape.is_constant) or (x.size == 0 and 0 in shape.ints("shape")):
        raise Refusal("one of its tensors is always empty")  # so a 0 may be meant as a length
    if not shape.is_constant:
        return _relabel(OpType.Reshape, [x, shape], t.Reshape(dimType=Layout.NCHW))
    wanted = shape.ints("shape")
    if max(wanted, default=0) > INT_MAX or min(wanted, default=0) < -1:
        raise Refusal(f"{wanted} is not a shape that MNN can hold")
    return _relabel(OpType.Reshape, [x], t.Reshape(dims=wanted, dimType=Layout.NCHW)) if wanted else _scalar(x)


def as_scalar(x: Tensor) -> Tensor:
    return x if x.shape == () else reshape(x, [])


def _scalar(x: Tensor) -> Tensor:
    # A subgraph loses its empty vectors when it is loaded, and a Reshape without `dims` crashes.
    return squeeze(reshape(x, [1]), [0]) if x.shape is None else squeeze(x, range(x.rank))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = list(axes) if x.shape is None else sorted(axis % (x.rank + len(axes)) for axis in axes)
    return _relabel(OpType.Unsqueeze, [x], t.SqueezeParam(squeezeDims=axes)) if axes else x


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = list(axes) if x.shape is None else sorted(map(x.axis, axes))
    return _relabel(OpType.Squeeze, [x], t.SqueezeParam(squeezeDims=axes)) if axes else x


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Shape `values` to broadcast against a tensor of `rank` dimensions, starting at its `axis`."""
    return unsqueeze(values, range(values.rank, rank - axis))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order)
    if order == sorted(order):
        return x
    if isinstance(x, Constant) and x.is_float and order == [1, 0]:
        (rows, columns), spill = x.fixed_dims(), builder().graph.program.spill
        return Constant(transposed(x.payload, rows, columns), "float32", (columns, rows), spill)
    return emit(OpType.Permute, [x], t.Permute(dims=order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return permute(x, order)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [x for x in parts if not x.shape or x.shape[x.axis(axis)] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return emit(OpType.Concat, parts, t.Axis(axis=axis if parts[0].shape is None else parts[0].axis(axis)))


def split(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if x.is_constant or x.elements or len(lengths) == 1 or 0 in lengths:
        ends = np.cumsum(lengths).tolist()
        return [cut(x, axis, end - size, end) for size, end in zip(lengths, ends, strict=True)]
    main = t.Slice(axis=axis, slicePoints=list(lengths), sourceType=t.NetSource.TENSORFLOW)
    return emit_several(OpType.Slice, [x], main, len(lengths))


def cut(x: Tensor, axis: int, start: Operand, stop: Operand, stride: Operand = 1) -> Tensor:
    """x[start:stop:stride] along one axis.

    MNN gets it right only if neither bound is negative, and the stride is 1 wherever the result is empty.
    """
    axis = x.axis(axis)
    bounds = [vector(bound) for bound in (start, stop, stride)]
    (first, last, every), dim = (bound.number for bound in bounds), x.dims[axis]
    if first == 0 and every == 1 and last is not None and last >= (dim if isinstance(dim, int) else INT_MAX):
        return x
    if isinstance(x, Constant) and every == 1 and None not in (first, last):
        dims = x.fixed_dims()
        if math.prod(dims[:axis]) == 1 and (size := len(range(dims[axis])[first:last])):
            row, dims[axis] = x.stored.nbytes // dims[axis], size
            return x.with_bytes(x.stored.slice(first * row, size * row), tuple(dims))
    return emit(OpType.StridedSlice, [x, *bounds[:2], integers([axis]), bounds[2]], t.StridedSliceParam(fromType=1))


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """MNN takes no negative index."""
    return emit(OpType.GatherV2, [x, indices, constant(x.axis(axis) if x.shape is not None or axis < 0 else axis)])


def flipped(x: Tensor, axis: int) -> Tensor:
    size = length(x, axis)
    return gather(x, size - 1 - arange(0, size), axis)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """GPUs crash if the op is given an axis, so bring that one first."""
    return move_axis(emit(OpType.GatherElements, [move_axis(x, axis, 0), move_axis(indices, axis, 0)]), 0, axis)


def arange(start: Operand, stop: Operand, stride: Operand = 1) -> Tensor:
    """Of integers."""
    inputs = [as_tensors(bound, 0)[0] for bound in (start, stop, stride)]
    if inputs[2].number == 0:
        raise Refusal("its step is 0")
    return emit(OpType.Range, inputs, t.Range(Tidx=t.DataType.DT_INT32))


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along an axis of `x`, shaped to broadcast against it."""
    return along(arange(0, length(x, axis)), x.axis(axis), x.rank)


def expand(x: Tensor, shape: Tensor) -> Tensor:
    if shape.size == 0:
        return x
    if x.shape is not None and shape.elements and broadcast_shape(x.shape, tuple(shape.elements)) == x.shape:
        return x
    return emit(OpType.BroadcastTo, [x, shape])


def fill(shape: Tensor, value: Tensor) -> Tensor:
    """`value` is a scalar."""
    return value if shape.size == 0 else emit(OpType.Fill, [shape, value])


def nonzero(mask: Tensor) -> Tensor:
    """The coordinates of each 1 in a mask, a row each."""
    # Without a parameter table the op keeps a row for every element.
    return emit(OpType.Where, [mask], t.Extra())
