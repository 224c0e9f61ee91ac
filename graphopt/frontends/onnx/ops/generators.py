"""Ops that make a tensor from nothing but numbers."""

from onnx import TensorProto

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.frontends.onnx.protos import FLOAT_TYPES
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arithmetic import progression
from graphopt.graph.ops.arrange import fill, positions, reshape
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import equal, to_float


@lowers("Constant", limits="Not sparse, and not text")
def literal(node: Node) -> Tensor | Lowered:
    if isinstance(tensor := node.attribute("value"), TensorProto):
        return [node.context.tensor(tensor)]
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (numbers := node.attribute(name)) is not None:
            return constant(numbers, is_float="float" in name)
    raise Refusal("sparse tensors and text are not supported")


@lowers("ConstantOfShape")
def constant_of_shape(node: Node) -> Tensor:
    tensor = node.attribute("value")
    if any(isinstance(dim, int) and dim < 0 for dim in node[0].elements or ()):
        raise Refusal("its shape has a negative dimension")
    return fill(node[0], constant(0.0) if tensor is None else reshape(node.context.tensor(tensor).tensor, []))


@lowers("Range")
def sequence(node: Node) -> Tensor:
    node.ignore("stash_type")
    start, stop, stride = (value if value.shape == () else reshape(value, []) for value in node.operands)
    return progression(start, stop, stride)


@lowers("EyeLike")
def eye(node: Node) -> Tensor:
    x = node[0]
    ones = equal(positions(x, 1) - positions(x, 0), node.attribute("k", 0))
    return to_float(ones) if node.attribute("dtype", node.value(0).onnx_type) in FLOAT_TYPES else ones
