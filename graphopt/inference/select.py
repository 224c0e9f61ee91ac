"""Ops that pick parts of tensors, or join them."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphopt.inference.base import Call, CannotTell, Fact, axis_in, if_known, infers, need
from graphopt.inference.reshape import sizes_in
from graphopt.inference.sizes import Shape, Size, Symbols, exact_quotient, fresh, is_positive
from graphopt.mnn import tables
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import NetSource, OpType
from graphopt.mnn.values import Array

# Exporters write "to the end" as a huge number. No axis is this long.
TO_THE_END = 1 << 30


@infers(OpType.Concat)
def _concat(call: Call) -> Fact:
    if any(fact.dims is None for fact in call.inputs):
        return call.result(None)
    shapes = [need(fact.dims) for fact in call.inputs]
    axis = axis_in(call.main(tables.Axis).axis, len(shapes[0]))
    dims = [next((size for size in sizes if isinstance(size, int)), sizes[0]) for sizes in zip(*shapes, strict=True)]
    dims[axis] = functools.reduce(call.symbols.add, (shape[axis] for shape in shapes))
    if len({fact.dtype for fact in call.inputs}) > 1:
        return call.result(dims, dtype=None)
    if call.inputs[0].dtype == "int32" and len(dims) == 1 and any(fact.constant is None for fact in call.inputs):
        return call.with_value(call.result(dims), lambda: np.concatenate([_elements(fact) for fact in call.inputs]))
    return call.result(dims, lambda *values: np.concatenate(values, axis))


def _elements(fact: Fact) -> Array:
    """A vector's elements, with a symbol for each that is unknown: the others of a shape are still of use."""
    if fact.value is not None:
        return fact.value.astype(object)
    return np.array([fresh(positive=False) for _ in range(need(fact.fixed_dims)[0])], object)


@infers(OpType.Pack)
def _pack(call: Call) -> Fact:
    dims = list(call.dims())
    axis = axis_in(call.main(tables.PackParam).axis, len(dims) + 1)
    dims.insert(axis, len(call.inputs))
    return call.result(dims, lambda *values: np.stack(values, axis))


@infers(OpType.Unpack)
def _unpack(call: Call) -> list[Fact]:
    dims = list(call.dims())
    axis = axis_in(call.main(tables.Axis).axis, len(dims))
    del dims[axis]
    parts = range(len(call.op.outputs))
    return [call.result(dims, functools.partial(np.take, indices=part, axis=axis)) for part in parts]


def gather_axis(main: object, inputs: Sequence[Fact]) -> int | None:
    if isinstance(main, tables.Axis):
        return main.axis
    if len(inputs) == 3:
        return None if inputs[2].constant is None else int(inputs[2].constant.flat[0])
    return 0 if len(inputs) == 2 else None


@infers(OpType.Gather, OpType.GatherV2)
def _gather(call: Call) -> Fact:
    listed = need(gather_axis(call.op.main, call.inputs))
    if call.inputs[0].dims is None or call.inputs[1].dims is None:
        return call.result(None)
    dims = call.dims()
    axis = axis_in(listed, len(dims))

    def compute(x: Array, indexes: Array, *_: Array) -> Array:
        if indexes.dtype != np.int32 or indexes.min(initial=0) < 0 or indexes.max(initial=0) >= x.shape[axis]:
            raise CannotTell
        return np.asarray(np.take(x, indexes, axis))

    return call.result([*dims[:axis], *call.dims(1), *dims[axis + 1 :]], compute)


@infers(OpType.GatherElements)
def _gather_elements(call: Call) -> Fact:
    return call.result(call.inputs[1].dims)


@infers(OpType.GatherND)
def _gather_nd(call: Call) -> Fact:
    batch_axes = call.op.main.axis if isinstance(call.op.main, tables.Axis) else 0

    def dims() -> Shape:
        *outer, width = call.dims(1)
        return *outer, *call.dims()[need(width if isinstance(width, int) else None) + batch_axes :]

    return call.result(if_known(dims))


@infers(OpType.ScatterElements)
def _scatter_elements(call: Call) -> Fact:
    return call.result(call.inputs[0].dims)


@infers(OpType.Where)
def _nonzero(call: Call) -> Fact:
    rank = call.inputs[0].rank
    return call.result([fresh(), fresh() if rank is None else rank], dtype="int32")


@infers(OpType.ArgMax, OpType.ArgMin)
def _position_of_extreme(call: Call) -> Fact:
    x, listed = call.inputs[0], call.main(tables.ArgMax).axis
    if x.layout not in (Layout.NCHW, Layout.NHWC):  # Caffe's variant, which gives floats
        raise CannotTell
    dims = if_known(lambda: (size for axis, size in enumerate(call.dims()) if axis != axis_in(listed, need(x.rank))))
    return call.result(dims, dtype="int32")


@infers(OpType.TopKV2)
def _top_k(call: Call) -> list[Fact]:
    def with_k() -> list[Size]:
        dims = list(call.dims())
        dims[call.ints(2)[0] if len(call.inputs) > 2 else -1] = sizes_in(call, 1)[0]
        return dims

    dims = if_known(with_k)
    return [call.result(dims), call.result(dims, like=1, dtype="int32")]  # the indices take the layout of k


@infers(OpType.ScatterNd)
def _scatter(call: Call) -> Fact:
    def compute(indexes: Array, updates: Array, shape: Array, *base: Array) -> Array:
        places = indexes.ravel().tolist()
        simple = shape.size == 1 and indexes.dtype == np.int32 and len(set(places)) == len(places) == updates.size
        assigns = not isinstance(call.op.main, tables.BinaryOp) or call.op.main.opType < 0
        if base or not (simple and assigns and all(0 <= place < shape.flat[0] for place in places)):
            raise CannotTell
        result = np.zeros(shape.flat[0], updates.dtype)
        result[places] = updates.ravel()
        return result

    return call.result(if_known(lambda: sizes_in(call, 2)), compute, like=1)


class Span(NamedTuple):
    """What a slice takes from one axis. None for `start` or `stop` is the axis's own."""

    start: Size | None = None
    stop: Size | None = None
    step: Size = 1
    drops_axis: bool = False

    def reaches_the_end(self, size: Size) -> bool:
        return self.stop in (None, size) or (isinstance(self.stop, int) and self.stop >= TO_THE_END)

    def as_slice(self, size: Size) -> slice | None:
        """Python's equivalent, where the runtime is sure to agree with it."""
        start, stop, step = self.start or 0, size if self.stop is None else self.stop, self.step
        if not (isinstance(size, int) and isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)):
            return None
        if self.drops_axis:
            return slice(start % size, start % size + 1) if -size <= start < size and step == 1 else None
        sure = step > 0 and min(start, stop) >= -size and (step == 1 or range(size)[start:stop])
        return slice(start, stop, step) if sure else None

    def length(self, size: Size, symbols: Symbols) -> Size:
        if (part := self.as_slice(size)) and isinstance(size, int):
            return len(range(size)[part])
        if self.start in (None, 0) and self.step == 1 and self.reaches_the_end(size):
            return size
        return symbols.named("slice", size, self)


def strided_spans(call: Call) -> list[Span]:
    """A span for each axis of a StridedSlice's input."""
    main, rank = call.main(tables.StridedSliceParam), len(call.dims())
    starts, stops = call.sizes(1), call.sizes(2)
    spans = [Span()] * rank
    masked = main.beginMask or main.endMask or main.shrinkAxisMask
    if main.ellipsisMask or main.newAxisMask or main.fromType not in (0, 1) or (main.fromType and masked):
        raise CannotTell
    if main.fromType:
        axes = call.ints(3) if len(call.inputs) > 3 else list(range(len(starts)))
        steps = call.sizes(4) if len(call.inputs) > 4 else [1] * len(starts)
    else:
        axes, steps = list(range(len(starts))), call.sizes(3)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        axis = axis_in(axis, rank)
        from_start, to_end, drops = (mask >> axis & 1 for mask in (main.beginMask, main.endMask, main.shrinkAxisMask))
        spans[axis] = Span(None if from_start else start, None if to_end else stop, step, bool(drops))
    return spans


def _sliced(call: Call, spans: list[Span]) -> Fact:
    pairs = list(zip(spans, call.dims(), strict=True))
    fact = call.result(span.length(size, call.symbols) for span, size in pairs if not span.drops_axis)
    value = call.inputs[0].value
    if value is None:
        return fact
    return call.with_value(fact, lambda: value[tuple(need(span.as_slice(size)) for span, size in pairs)])


@infers(OpType.StridedSlice)
def _strided_slice(call: Call) -> Fact:
    main, dims = call.main(tables.StridedSliceParam), call.inputs[0].dims
    if dims is None or (main.fromType == 0 and len(call.inputs) == 5):  # the latter writes into a slice
        return call.result(dims)
    try:
        return _sliced(call, strided_spans(call))
    except CannotTell:
        if main.newAxisMask or main.shrinkAxisMask:
            return call.result(None)
        listed = call.inputs[3].constant if main.fromType == 1 and len(call.inputs) > 3 else None
        cut = range(len(dims)) if listed is None else {axis_in(axis, len(dims)) for axis in listed.ravel().tolist()}
        return call.result(fresh() if axis in cut else size for axis, size in enumerate(dims))


@infers(OpType.SliceTf)
def _box_slice(call: Call) -> Fact:
    dims = call.inputs[0].dims
    if dims is None or call.inputs[1].value is None or call.inputs[2].value is None:
        return call.result(None if dims is None else [fresh() for _ in dims])
    starts, counts = call.sizes(1), call.sizes(2)
    spans, sizes = [], []
    for size, start, count in zip(dims, starts, counts, strict=True):
        start = call.symbols.add(start, size) if isinstance(start, int) and start < 0 else start
        spans.append(Span(start, None if count == -1 else call.symbols.add(start, count)))
        sizes.append(count if count == 0 or is_positive(count) else spans[-1].length(size, call.symbols))
    return call.result(
        sizes, lambda x, *_: x[tuple(need(span.as_slice(n)) for span, n in zip(spans, dims, strict=True))]
    )


@infers(OpType.Slice)
def _split(call: Call) -> list[Fact]:
    main, count = call.main(tables.Slice), len(call.op.outputs)
    if call.inputs[0].dims is None:
        return [call.result(None)] * count
    dims = call.dims()
    axis = axis_in(main.axis, len(dims))
    points, size = call.ints(1) if len(call.inputs) > 1 else main.slicePoints, dims[axis]
    parts: Sequence[Size]
    if main.sourceType == NetSource.CAFFE:
        edges = [0, *need(main.slicePoints)]
        parts = [*(b - a for a, b in itertools.pairwise(edges)), call.symbols.add(size, -edges[-1])]
    elif points and (len(call.inputs) > 1 or len(points) > 1):
        parts = [call.symbols.add(size, -sum(points) - 1) if point == -1 else point for point in points]
    elif points and (
        main.sourceType == NetSource.TORCH or (main.sourceType == NetSource.TENSORFLOW and points != [count])
    ):
        parts = [points[0] if main.sourceType == NetSource.TORCH else fresh()] * count
    else:
        parts = [exact_quotient(size, count) or call.symbols.named("part", size, count)] * count
    return [call.result([*dims[:axis], part if is_positive(part) else fresh(), *dims[axis + 1 :]]) for part in parts]


@infers(OpType.Padding)
def _padding(call: Call) -> Fact:
    dims = call.inputs[0].dims
    if dims is None or call.inputs[1].value is None:
        return call.result(None if dims is None else [fresh() for _ in dims])
    pads, add = call.sizes(1), call.symbols.add
    grown = [add(size, add(pads[2 * axis], pads[2 * axis + 1])) for axis, size in enumerate(dims)]
    return call.result(size if is_positive(size) else fresh() for size in grown)
