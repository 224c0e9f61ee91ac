"""Ops that measure tensors or rearrange them whole."""

import numpy as np

from graphopt.frontends.onnx.node import Lowered, Node, Value, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops import arrange
from graphopt.graph.ops.arrange import item, length, literal, permute, reshape, shape_of
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.shapes import flatten, move_blocks, product_of
from graphopt.graph.ops.slices import split_at_run_time
from graphopt.inference.base import INT_MAX, INT_MIN, fits_int32
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


@lowers("Shape")
def shape(node: Node) -> Tensor:
    return shape_of(node[0], node.attribute("start", 0), node.attribute("end"))


@lowers("Size")
def size(node: Node) -> Tensor:
    return product_of(node[0], 0, None)


@lowers("Reshape")
def reshaped(node: Node) -> Tensor:
    x, wanted = node[0], node[1]
    # `allowzero` makes a difference only to an empty tensor.
    if node.attribute("allowzero", 0) and 0 in (wanted.elements or ()):
        return constant(np.zeros(wanted.ints("shape")), x.is_float)
    return reshape(x, literal(wanted) if node.attribute("allowzero", 0) else wanted)


@lowers("Flatten")
def flattened(node: Node) -> Tensor:
    axis = node.attribute("axis", 1)
    return flatten(node[0], node[0].axis(axis) if axis < 0 else axis)


@lowers("Squeeze", "Unsqueeze")
def squeezed(node: Node) -> Tensor:
    x, given, adds = node[0], node.optional(1), node.op == "Unsqueeze"
    if given is not None and not given.is_constant:
        return emit(OpType[node.op], [x, given], t.SqueezeParam())
    axes = node.ints("axes", 1)
    if adds:
        return arrange.unsqueeze(x, axes or [])
    if not axes and x.size is None:
        return emit(OpType.Squeeze, [x], t.SqueezeParam())
    return arrange.squeeze(x, axes or [axis for axis, dim in enumerate(x.dims) if dim == 1])


@lowers("Transpose")
def transpose(node: Node) -> Tensor:
    return permute(node[0], node.attribute("perm") or range(node[0].rank)[::-1])


@lowers("Concat")
def concatenated(node: Node) -> Lowered:
    parts = [value for value in node.values if value]
    if not all(part.tensor.is_constant for part in parts):
        # The bounds of a slice are often put together from dimensions and a sentinel for "to the end".
        parts = [_clamped(part) for part in parts]
    joined = arrange.concat([part.tensor for part in parts], node.attribute("axis"))
    return [Value(joined, is_clamped=any(part.is_clamped for part in parts))]


def _clamped(part: Value) -> Value:
    x = part.tensor
    if x.is_float or x.fact.constant is None or fits_int32(x.array):
        return part
    return Value(constant(x.array.clip(INT_MIN, INT_MAX)), is_clamped=True)


@lowers("Split")
def split(node: Node) -> Lowered:
    x, count, given = node[0], len(node.proto.output), node.optional(1)
    axis = x.axis(node.attribute("axis", 0))
    node.ignore("num_outputs")
    if given is not None and not given.is_constant:
        lengths = [item(given, position) for position in range(count)]
    elif fixed := node.ints("split", 1):
        return arrange.split(x, axis, fixed)
    elif isinstance(total := x.dims[axis], int):
        each = -(-total // count)
        return arrange.split(x, axis, [max(0, min(each, total - each * position)) for position in range(count)])
    else:
        lengths = [(length(x, axis) + (count - 1)) / count] * count
    return split_at_run_time(x, axis, lengths)


@lowers("Expand")
def expanded(node: Node) -> Tensor:
    return arrange.expand(node[0], node[1])


@lowers("Tile")
def tile(node: Node) -> Tensor:
    return emit(OpType.Tile, node.operands) if node[0].rank else node[0]


@lowers("DepthToSpace", "SpaceToDepth")
def blocks_moved(node: Node) -> Tensor:
    x, block = node[0], node.attribute("blocksize")
    blocks_first = node.choice("mode", "DCR", "CRD") == "DCR"
    return move_blocks(x, block, to_depth=node.op == "SpaceToDepth", blocks_first=blocks_first)
