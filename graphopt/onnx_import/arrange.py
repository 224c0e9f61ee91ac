"""MNN's ops that move elements or measure tensors, each as a function on values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.mnn.values import Array
from graphopt.onnx_import.values import (
    INT_MAX,
    Constant,
    Dim,
    Operand,
    Refusal,
    Result,
    Value,
    alike,
    broadcast,
    constant,
    emit,
    integers,
    step,
    stored,
)
from graphopt.storage.transposed import transposed

_NCHW = t.MNN_DATA_FORMAT.NCHW


def shape_of(x: Value, start: int = 0, stop: int | None = None) -> Value:
    if x.shape is None and start == 0 and stop is None:
        return emit(OpType.Shape, [x], None, [None], is_float=False)
    wanted = x.dims[start:stop]
    lengths = [dim for dim in wanted if isinstance(dim, int)]
    if len(lengths) == len(wanted):
        return integers(lengths)
    whole = replace(emit(OpType.Shape, [x], None, [x.rank], is_float=False), elements=np.array(x.dims, object))
    first, last, _ = slice(start, stop).indices(x.rank)
    return cut(whole, 0, first, last)


def length(x: Value, axis: int) -> Value:
    """One dimension, as a scalar."""
    dim = x.dims[axis]
    return constant(dim) if isinstance(dim, int) else item(shape_of(x), x.axis(axis))


def item(values: Value, index: int) -> Value:
    return gather(values, constant(index), 0)


def vector(*parts: Operand) -> Value:
    """Scalars and vectors of integers, end to end."""
    values = [part if isinstance(part, Value) else constant([part]) for part in parts]
    return concat([value if value.rank else unsqueeze(value, [0]) for value in values], 0)


def dims_in(shape: Value) -> list[Dim] | None:
    """What is known of the elements of a vector."""
    known = shape.known()
    return None if known is None else list(known.flat)


def _relabel(op_type: OpType, inputs: list[Value], main: t.Reshape | t.SqueezeParam, shape: list[Dim] | None) -> Value:
    """An op that changes only the shape. A constant of any size keeps its bytes."""
    x = inputs[0]
    dims = tuple(dim for dim in shape or () if isinstance(dim, int))
    if shape is None or len(dims) < len(shape):
        return emit(op_type, inputs, main, shape)
    if x.size not in (None, math.prod(dims)):
        raise Refusal(f"{x.size} elements cannot take the shape {list(dims)}")
    if isinstance(x.source, Constant):
        return stored(replace(x.source, dims=dims, name=None))
    return emit(op_type, inputs, main, shape, fold=lambda array, *_: array.reshape(dims), moves=x.size is not None)


def reshape(x: Value, shape: Value | Sequence[int]) -> Value:
    """A 0 keeps the dimension in that place, and a -1 takes what is left."""
    shape = shape if isinstance(shape, Value) else integers(shape)
    dims = dims_in(shape)
    if dims is not None:
        if x.shape is not None and 0 in dims[x.rank :]:
            raise Refusal("its shape keeps a dimension that the input lacks")
        dims = [(x.shape[axis] if x.shape else None) if dim == 0 else dim for axis, dim in enumerate(dims)]
        dims = [_remainder(x, dims) if dim == -1 else dim for dim in dims]
    if shape.is_constant:
        wanted = shape.ints("shape")
        if max(wanted, default=0) > INT_MAX or min(wanted, default=0) < -1:
            raise Refusal(f"{wanted} is not a shape that MNN can hold")
        return _relabel(OpType.Reshape, [x], t.Reshape(dims=wanted, dimType=_NCHW), dims) if wanted else _scalar(x)
    return _relabel(OpType.Reshape, [x, shape], t.Reshape(dimType=_NCHW), dims)


def _scalar(x: Value) -> Value:
    # A subgraph loses its empty vectors when it is loaded, and a Reshape without `dims` crashes.
    return squeeze(reshape(x, [1]), [0]) if x.shape is None else squeeze(x, range(x.rank))


def _remainder(x: Value, dims: list[Dim]) -> Dim:
    """The dimension that the -1 among `dims` stands for."""
    if x.shape is None or None in x.shape or None in dims:
        return None
    names = [dim for dim in x.shape if isinstance(dim, str)]
    for dim in dims:
        if isinstance(dim, str):
            if dim not in names:
                return None
            names.remove(dim)
    have, taken = (math.prod(d for d in shape if isinstance(d, int) and d >= 0) for shape in (x.shape, dims))
    if names:
        return names[0] if len(names) == 1 and have == taken else None
    return have // taken if taken else None


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    shape = None
    if x.shape is not None:
        shape = list(x.shape)
        axes = sorted(axis % (x.rank + len(axes)) for axis in axes)
        for axis in axes:
            shape.insert(axis, 1)
    return _relabel(OpType.Unsqueeze, [x], t.SqueezeParam(squeezeDims=list(axes)), shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    shape = None
    if x.shape is not None:
        axes = sorted(map(x.axis, axes))
        shape = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    return _relabel(OpType.Squeeze, [x], t.SqueezeParam(squeezeDims=list(axes)), shape)


def along(values: Value, axis: int, rank: int) -> Value:
    """Shape `values` to broadcast against a tensor of `rank` dimensions, starting at its `axis`."""
    return unsqueeze(values, range(values.rank, rank - axis))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = list(order)
    if order == sorted(order):
        return x
    if x.is_constant and x.is_float and order == [1, 0]:
        rows, columns = x.fixed_dims()
        return stored(Constant(transposed(x.payload, rows, columns), "float32", (columns, rows)))
    shape = [x.shape[axis] if x.shape else None for axis in order]
    return emit(OpType.Permute, [x], t.Permute(dims=order), shape, fold=lambda a: a.transpose(order), moves=True)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return permute(x, order)


def concat(values: Sequence[Value], axis: int) -> Value:
    values = [value for value in values if not value.shape or value.shape[value.axis(axis)] != 0] or values[:1]
    if len(values) == 1:
        return values[0]
    shape: list[Dim] | None = None
    if all(value.shape is not None for value in values):
        axis = values[0].axis(axis)
        columns = list(zip(*(value.dims for value in values), strict=True))
        shape = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns]
        lengths = [dim for dim in columns[axis] if isinstance(dim, int)]
        shape[axis] = sum(lengths) if len(lengths) == len(values) else None
    return emit(OpType.Concat, values, t.Axis(axis=axis), shape, fold=lambda *a: np.concatenate(a, axis), moves=True)


def split(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    if x.is_constant or x.elements is not None or len(lengths) == 1 or 0 in lengths:
        ends = np.cumsum(lengths).tolist()
        return [cut(x, axis, end - size, end) for size, end in zip(lengths, ends, strict=True)]
    main = t.Slice(axis=axis, slicePoints=list(lengths), sourceType=t.NetSource.TENSORFLOW)
    made = step(OpType.Slice, [x], main, len(lengths))
    shapes = [(*x.dims[:axis], size, *x.dims[axis + 1 :]) for size in lengths]
    return [Value(Result(made, position), x.is_float, shape) for position, shape in enumerate(shapes)]


def cut(x: Value, axis: int, start: Operand, stop: Operand, stride: Operand = 1) -> Value:
    """x[start:stop:stride] along one axis.

    MNN gets it right only if neither bound is negative, and the stride is 1 wherever the result is empty.
    """
    axis = x.axis(axis)
    bounds = [vector(bound) for bound in (start, stop, stride)]
    first, last, every = (bound.number for bound in bounds)
    dim, size = x.dims[axis], None
    if first == 0 and every == 1 and last is not None and last >= (dim if isinstance(dim, int) else INT_MAX):
        return x
    if isinstance(dim, int) and None not in (first, last, every):
        size = len(range(dim)[first:last:every])
    shape = [*x.dims[:axis], size, *x.dims[axis + 1 :]]
    if isinstance(x.source, Constant) and size and every == 1 and math.prod(x.source.dims[:axis]) == 1:
        row = x.source.payload.nbytes // x.source.dims[axis]
        dims = (*x.source.dims[:axis], size, *x.source.dims[axis + 1 :])
        return stored(Constant(x.source.payload.slice(first * row, size * row), x.source.dtype, dims))

    def fold(array: Array, *_: Array) -> Array:
        return array[(slice(None),) * axis + (slice(first, last, every),)]

    inputs = [x, *bounds[:2], integers([axis]), bounds[2]]
    main = t.StridedSliceParam(fromType=1)
    return emit(OpType.StridedSlice, inputs, main, shape, fold=fold, moves=True)


def gather(x: Value, indices: Value, axis: int) -> Value:
    """MNN takes no negative index."""
    shape = None
    if x.shape is not None or axis < 0:
        axis = x.axis(axis)
        shape = None if indices.shape is None else (*x.dims[:axis], *indices.shape, *x.dims[axis + 1 :])

    def fold(array: Array, at: Array, _: Array) -> object:
        return np.take(array, at.astype(np.int64), axis)

    return emit(OpType.GatherV2, [x, indices, constant(axis)], None, shape, fold=fold, moves=indices.is_constant)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """GPUs crash if the op is given an axis, so bring that one first."""
    x, first = move_axis(x, axis, 0), move_axis(indices, axis, 0)
    return move_axis(emit(OpType.GatherElements, [x, first], None, first.shape), 0, axis)


def arange(start: Operand, stop: Operand, stride: Operand = 1) -> Value:
    """Of integers."""
    inputs = [alike(bound, 0)[0] for bound in (start, stop, stride)]
    first, last, every = (bound.number for bound in inputs)
    if every == 0:
        raise Refusal("its step is 0")
    size: Dim = None
    if None not in (first, last, every):
        size = max(0, -((first - last) // every))
    elif first == 0 and every == 1 and inputs[1].elements is not None:
        size = inputs[1].elements.item()
    return emit(
        OpType.Range, inputs, t.Range(Tidx=t.DataType.DT_INT32), [size], fold=lambda *_: range(first, last, every)
    )


def positions(x: Value, axis: int) -> Value:
    """0, 1, 2... along an axis of `x`, shaped to broadcast against it."""
    return along(arange(0, length(x, axis)), x.axis(axis), x.rank)


def expand(x: Value, shape: Value) -> Value:
    if shape.size == 0:
        return x
    dims = dims_in(shape)
    result = broadcast(x.shape, None if dims is None else tuple(dims))
    if result is not None and result == x.shape and None not in result:
        return x
    return emit(OpType.BroadcastTo, [x, shape], None, result, fold=lambda a, s: a * np.ones(s, a.dtype))


def fill(shape: Value, value: Value) -> Value:
    """`value` is a scalar."""
    if shape.size == 0:
        return value
    return emit(OpType.Fill, [shape, value], None, dims_in(shape), is_float=value.is_float, fold=np.full)


def nonzero(mask: Value) -> Value:
    """The coordinates of each 1 in a mask, a row each."""
    # Without a parameter table the op keeps a row for every element.
    return emit(OpType.Where, [mask], t.Extra(), [None, mask.rank])
