"""Ops that give the same elements another shape, order or layout, and ops that report or create shapes."""

from collections.abc import Sequence

import numpy as np

from graphopt.inference.base import DTYPES, Call, CannotTell, Fact, axis_in, if_known, infers, need
from graphopt.inference.elementwise import broadcast
from graphopt.inference.sizes import Size, exact_quotient, fresh, is_positive, product
from graphopt.mnn import tables
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType

RESHAPES = (OpType.Reshape, OpType.Flatten, OpType.Squeeze, OpType.Unsqueeze, OpType.ExpandDims)
PERMUTES = (OpType.Permute, OpType.Transpose)
MAX_RANK = 8


def keeps_element_order(op: Op, layout: Layout | None) -> bool:
    """Whether the op is a plain reshape. One from TensorFlow goes through NHWC if its input is NC4HW4."""
    if op.type != OpType.Reshape or layout in (Layout.NCHW, Layout.NHWC):
        return op.type in RESHAPES
    return isinstance(op.main, tables.Reshape) and op.main.dimType != Layout.NHWC


def sizes_in(call: Call, position: int) -> list[Size]:
    """The shape that an input gives."""
    return [fresh() if size is None else size for size in lengths(call, position)]


def _reshaped(call: Call, dims: Sequence[Size]) -> Fact:
    fact, value = call.result(dims), call.inputs[0].value
    return fact if value is None else call.with_value(fact, lambda: value)


def lengths(call: Call, position: int) -> list[Size | None]:
    """The elements of a shape input. One that is unknown, or might be negative, is None."""
    fact = call.inputs[position]
    if fact.value is None:
        count = product(need(fact.fixed_dims))
        return [None] * need(count if isinstance(count, int) and count <= MAX_RANK else None)
    return [size if isinstance(size, int) or is_positive(size) else None for size in call.sizes(position)]


@infers(OpType.Reshape)
def _reshape(call: Call) -> Fact:
    x = call.inputs[0]
    if not keeps_element_order(call.op, x.layout) or (len(call.inputs) > 1 and call.inputs[1].fixed_dims is None):
        return call.result(None)
    wanted = lengths(call, 1) if len(call.inputs) > 1 else list[Size | None](need(call.main(tables.Reshape).dims))
    shape_layout = call.inputs[1].layout if len(call.inputs) > 1 else Layout.NCHW
    for axis, size in enumerate(wanted):
        if size == 0 and shape_layout != Layout.NHWC:  # 0 copies the input's length, except in TensorFlow's shapes
            wanted[axis] = x.dims[axis] if x.dims is not None and shape_layout is not None else None
    if wanted.count(-1) == 1 and None not in wanted and x.dims is not None:
        whole, rest = product(x.dims), product(need(size) for size in wanted if size != -1)
        wanted[wanted.index(-1)] = exact_quotient(whole, rest) or (
            call.symbols.named("quotient", whole, rest) if whole else 0
        )
    return _reshaped(
        call, [fresh() if size is None or (isinstance(size, int) and size < 0) else size for size in wanted]
    )


@infers(OpType.Flatten)
def _flatten(call: Call) -> Fact:
    main, dims = call.main(tables.Flatten), call.inputs[0].dims
    if dims is None:
        return call.result([fresh(), fresh()] if main.endAxis == 0 else None)
    first, last = (axis + len(dims) if axis < 0 else axis for axis in (main.axis, main.endAxis))
    if last == 0:
        return _reshaped(call, [product(dims[:first]), product(dims[first:])])
    if last != len(dims) - 1:  # the runtime misplaces the axes after `endAxis`
        raise CannotTell
    return _reshaped(call, [*dims[:first], product(dims[first:])])


def _has_open_axes(call: Call) -> bool:
    is_listed = isinstance(call.op.main, tables.SqueezeParam) and call.op.main.squeezeDims is not None
    return not is_listed and len(call.inputs) > 1 and call.inputs[1].constant is None


def _listed_axes(call: Call) -> list[int]:
    if call.op.type == OpType.ExpandDims:
        return call.ints(1)[:1] if len(call.inputs) > 1 else [call.main(tables.ExpandDims).axis]
    listed = call.main(tables.SqueezeParam).squeezeDims
    return listed if listed is not None else call.ints(1) if len(call.inputs) > 1 else []


@infers(OpType.Squeeze)
def _squeeze(call: Call) -> Fact:
    if _has_open_axes(call):
        return call.result(fresh() for _ in range(len(call.dims()) - need(call.inputs[1].size or None)))
    x, listed = call.inputs[0], _listed_axes(call)
    if x.dims is None or (not listed and x.fixed_dims is None):  # any dynamic dimension might be 1
        return call.result(None)
    axes = {axis_in(axis, len(x.dims)) for axis in listed} or {axis for axis, size in enumerate(x.dims) if size == 1}
    return _reshaped(call, [size for axis, size in enumerate(x.dims) if axis not in axes])


@infers(OpType.Unsqueeze, OpType.ExpandDims)
def _unsqueeze(call: Call) -> Fact:
    if call.inputs[0].dims is None:
        return call.result(None)
    if _has_open_axes(call):
        added = 1 if call.op.type == OpType.ExpandDims else need(call.inputs[1].size)
        return call.result(fresh() for _ in range(len(call.dims()) + added))
    dims, listed = list(call.dims()), _listed_axes(call)
    for axis in sorted(axis_in(axis, len(call.dims()) + len(listed)) for axis in listed):
        dims.insert(axis, 1)
    return _reshaped(call, dims)


def permutation(op: Op, inputs: Sequence[Fact]) -> list[int] | None:
    order = None
    if op.type == OpType.Transpose and len(inputs) == 2 and inputs[1].constant is not None:
        order = inputs[1].constant.ravel().tolist()
    elif op.type == OpType.Permute and isinstance(op.main, tables.Permute):
        order = op.main.dims if op.main.dims is not None else list(reversed(range(inputs[0].rank or 0)))
    is_sound = order and sorted(order) == list(range(len(order))) and inputs[0].rank in (None, len(order))
    return order if is_sound else None


@infers(*PERMUTES)
def _permute(call: Call) -> Fact:
    order, dims = permutation(call.op, call.inputs), call.inputs[0].dims
    if order is None:
        return call.result(None)
    return call.result((dims[axis] if dims else fresh() for axis in order), lambda x, *_: x.transpose(order))


def layout_order(rank: int, source: Layout, dest: Layout) -> list[int]:
    """For each axis of a ConvertTensor's output, the axis of its input."""
    if rank <= 2 or (source == Layout.NHWC) == (dest == Layout.NHWC):
        return list(range(rank))
    return [0, *range(2, rank), 1] if dest == Layout.NHWC else [0, rank - 1, *range(1, rank - 1)]


def converts_faithfully(rank: int | None, *layouts: Layout | None) -> bool:
    """To or from NHWC, the runtime scrambles tensors of other ranks. We leave those conversions just as they are."""
    return None not in layouts and (rank in (2, 4) or len({layout == Layout.NHWC for layout in layouts}) == 1)


@infers(OpType.ConvertTensor)
def _convert(call: Call) -> Fact:
    x, dest = call.inputs[0], call.main(tables.TensorConvertInfo).dest
    if dest not in (Layout.NCHW, Layout.NHWC, Layout.NC4HW4):
        raise CannotTell
    if x.dims is None or x.layout is None or (len(x.dims) < 2 and Layout.NHWC in (x.layout, dest) and x.layout != dest):
        return call.result(None, layout=dest)
    order = layout_order(len(x.dims), x.layout, dest)
    compute = (lambda value: value.transpose(order)) if converts_faithfully(x.rank, x.layout, dest) else None
    return call.result((x.dims[axis] for axis in order), compute, layout=dest)


@infers(OpType.Shape)
def _shape(call: Call) -> Fact:
    x, layout = call.inputs[0], call.op.defaultDimentionFormat
    as_nhwc = layout == Layout.NHWC and x.layout == Layout.NC4HW4
    if x.dims is None or (layout == Layout.NHWC and x.layout is None) or (as_nhwc and x.rank != 4):
        return Fact((fresh(),), "int32", layout)
    dims = [x.dims[axis] for axis in (0, 2, 3, 1)] if as_nhwc else list(x.dims)
    if isinstance(part := call.op.main, tables.ShapeParam):
        dims = dims[part.start if part.hasStart else None : part.end if part.hasEnd else None]
    return call.with_value(Fact((len(dims),), "int32", layout), lambda: np.array(dims, object))


@infers(OpType.Rank, OpType.Size)
def _count(call: Call) -> Fact:
    def compute() -> object:
        if call.op.type == OpType.Size and call.inputs[0].layout not in (Layout.NCHW, Layout.NHWC):
            raise CannotTell
        return np.array(len(call.dims()) if call.op.type == OpType.Rank else product(call.dims()), object)

    return call.with_value(Fact((), "int32", call.op.defaultDimentionFormat), compute)


@infers(OpType.Fill)
def _fill(call: Call) -> Fact:
    dims = if_known(lambda: sizes_in(call, 0))
    return call.result(
        dims, lambda shape, value: np.broadcast_to(value.ravel()[:1].reshape(()), shape.tolist()), like=1
    )


@infers(OpType.BroadcastTo)
def _broadcast_to(call: Call) -> Fact:
    if isinstance(call.op.main, tables.Axis) and call.op.main.axis:  # aligns the leading axes instead
        raise CannotTell
    dims = broadcast(call.symbols, [call.dims(), sizes_in(call, 1)])
    return call.result(dims, lambda x, _: np.broadcast_to(x, [need(s if isinstance(s, int) else None) for s in dims]))


@infers(OpType.Tile)
def _tile(call: Call) -> Fact:
    times = sizes_in(call, 1)
    return call.result(
        map(product, zip(call.dims(), times, strict=True)), lambda x, counts: np.tile(x, counts.tolist())
    )


@infers(OpType.Range)
def _range(call: Call) -> Fact:
    if any(fact.value is None or fact.dtype != "int32" for fact in call.inputs):
        return call.result([fresh()])
    start, stop, step = (call.sizes(position)[0] for position in range(3))
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        steps = range(start, stop, step)
        if steps or call.is_ideal:
            return call.result([len(steps)], lambda *_: np.array(steps))
    return call.result(
        [stop if (start, step) == (0, 1) and is_positive(stop) else call.symbols.named("range", start, stop, step)]
    )


@infers(OpType.RandomUniform, OpType.RandomNormal, pure=False)
def _random(call: Call) -> Fact:
    return Fact(if_known(lambda: sizes_in(call, 0)), DTYPES.get(call.main(tables.RandomUniform).type), Layout.NCHW)
