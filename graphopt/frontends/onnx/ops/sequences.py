"""Sequences of tensors. MNN has none, so each is followed while converting, and only its items become tensors."""

from collections.abc import Sequence

from onnx import TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.integers import magnitude_of
from graphopt.frontends.onnx.node import Items, Lowered, Magnitude, Node, Value, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    concat,
    cut,
    gather,
    length,
    move_axis,
    reshape,
    shape_of,
    split,
    squeeze,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import exact_product, running_sum
from graphopt.graph.ops.slices import is_natural

_LIMITS = "[Inside the model](#sequences)"
_MOST_LISTED = 1024  # a longer split is cut only where an item is asked for


def _listed(items: Sequence[Value], onnx_type: int) -> Value:
    return Value(constant(len(items)), onnx_type, items=Items(listed=tuple(items)))


def sequence_of_rows(rows: Value, is_uniform: bool) -> Value:
    """The sequence of the rows of a tensor. Unless `is_uniform`, they may have had different shapes."""

    def pick(position: Tensor) -> Value:
        return _made_of(gather(rows.tensor, position, 0), [rows])

    items = Items(pick=pick if is_uniform else None, rows=rows)
    return Value(length(rows.tensor, 0), rows.onnx_type, items=items)


def _made_of(x: Tensor, sources: Sequence[Value]) -> Value:
    """`x`, whose elements come from the sources."""
    magnitude = None
    if not x.is_float and any(value.magnitude for value in sources):
        bounds, assumed, products, *_ = zip(*map(magnitude_of, sources), strict=True)
        magnitude = Magnitude(max(bounds), any(assumed), any(products))
    return Value(
        x,
        sources[0].onnx_type,
        magnitude,
        may_be_empty=any(value.may_be_empty for value in sources),
        is_fed=any(value.is_fed for value in sources),
        may_wrap=any(value.may_wrap for value in sources),
    )


def _items(node: Node) -> Items:
    if (items := node.value(0).items) is None:
        raise Refusal("its input is not a sequence")
    return items


def _list(node: Node) -> list[Value]:
    if (listed := _items(node).listed) is None:
        raise Refusal("the length of its sequence is not known")
    return list(listed)


def _position(given: Tensor, count: int, last: int) -> int:
    if given.number is None:
        raise Refusal("its position is not constant")
    if not -count <= given.number <= last:
        raise Refusal(f"its position {given.number} is out of range for a sequence of {count}")
    return int(given.number + (count if given.number < 0 else 0))


@lowers("SequenceEmpty", limits=_LIMITS)
def empty(node: Node) -> Lowered:
    return [_listed([], node.attribute("dtype", TensorProto.FLOAT))]


@lowers("SequenceConstruct", limits=_LIMITS)
def construct(node: Node) -> Lowered:
    return [_listed([value for value in node.values if value], node.value(0).onnx_type)]


@lowers("SequenceInsert", limits=_LIMITS)
def insert(node: Node) -> Lowered:
    items = _list(node)
    items.insert(_position(node.optional(2) or constant(len(items)), len(items), len(items)), node.value(1))
    return [_listed(items, node.value(1).onnx_type)]


@lowers("SequenceErase", limits=_LIMITS)
def erase(node: Node) -> Lowered:
    items = _list(node)
    del items[_position(node.optional(1) or constant(-1), len(items), len(items) - 1)]
    return [_listed(items, node.value(0).onnx_type)]


@lowers("SequenceLength", limits=_LIMITS)
def counted(node: Node) -> Lowered:
    _items(node)
    return [Value(node[0], TensorProto.INT64)]


@lowers("SequenceAt", limits=_LIMITS)
def picked(node: Node) -> Lowered:
    (listed, pick, _), position = _items(node), reshape(node[1], [])
    if listed is not None and position.number is not None:
        return [listed[_position(position, len(listed), len(listed) - 1)]]
    position = position if is_natural(position) else position % node[0]
    if pick:
        return [pick(position)]
    if not listed or any(value.tensor.dims != listed[0].tensor.dims for value in listed):
        raise Refusal("the items of its sequence may differ in shape")
    return [_made_of(gather(concat([unsqueeze(value.tensor, [0]) for value in listed], 0), position, 0), listed)]


@lowers("SplitToSequence", limits=_LIMITS)
def split_up(node: Node) -> Lowered:
    whole, x, sizes = node.value(0), node[0], node.optional(1)
    axis, keeps_axis = x.axis(node.attribute("axis", 0)), node.attribute("keepdims", 1) or sizes is not None
    sizes, total = sizes or constant(1), length(x, axis)
    if sizes.is_constant and (sizes.array < (0 if sizes.rank else 1)).any():
        raise Refusal("it splits into parts of a length that is not positive")
    count = length(sizes, 0) if sizes.rank else (total + sizes - 1) / sizes

    def part(y: Tensor) -> Value:
        return _made_of(y if keeps_axis else squeeze(y, [axis]), [whole])

    def pick(position: Tensor) -> Value:
        if not keeps_axis:
            return _made_of(gather(x, position, axis), [whole])
        if not sizes.rank:
            start = exact_product(position, sizes)
            return part(cut(x, axis, start, start + sizes))
        stop = gather(running_sum(sizes, 0), position, 0)
        return part(cut(x, axis, stop - gather(sizes, position, 0), stop))

    listed, rows = None, None
    if count.number is not None and count.number <= _MOST_LISTED:
        numbers = range(count.number)
        if sizes.is_constant and total.number is not None:
            each = sizes.number
            lengths = sizes.ints("split") if sizes.rank else [min(each, total.number - each * at) for at in numbers]
            if sum(lengths) != total.number:
                raise Refusal(f"its parts do not add up to the length {total.number}")
            listed = tuple(map(part, split(x, axis, lengths)))
        else:
            listed = tuple(pick(constant(at)) for at in numbers)
    elif node.optional(1) is None:
        rows = _made_of(move_axis(unsqueeze(x, [axis + 1]) if keeps_axis else x, axis, 0), [whole])
    return [Value(count, whole.onnx_type, items=Items(listed, pick, rows))]


@lowers("ConcatFromSequence", limits=_LIMITS)
def joined(node: Node) -> Lowered:
    (listed, pick, rows), axis, is_new = _items(node), node.attribute("axis"), node.attribute("new_axis", 0)
    if listed:
        parts = [unsqueeze(value.tensor, [axis]) if is_new else value.tensor for value in listed]
        return [_made_of(concat(parts, axis), listed)]
    if rows is None:
        raise Refusal("its sequence is empty, or has a length that is not known")
    if is_new:  # which needs items of one shape
        return [_made_of(move_axis(rows.tensor, 0, axis), [rows])]
    if pick is None:
        raise Refusal("the items of its sequence may differ in shape")
    axis %= rows.tensor.rank - 1
    x = move_axis(rows.tensor, 0, axis)
    return [_made_of(reshape(x, vector(*[0] * axis, -1, shape_of(x, axis + 2))), [rows])]
