"""Normalizations."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.onnx.empties import axes_that_may_be_empty
from graphopt.frontends.onnx.node import Lowered, Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import along, reshape, shape_of
from graphopt.graph.ops.compute import layer_norm, unary
from graphopt.graph.ops.empties import lengthened, shortened
from graphopt.graph.ops.normalization import normalized, scale_channels
from graphopt.mnn import tables as t


def _epsilon(node: Node) -> float:
    return float(node.attribute("epsilon", np.float32(1e-5)))


@lowers("BatchNormalization", limits="Not in training mode")
def batch_normalization(node: Node) -> Tensor:
    node.ignore("momentum")
    node.choice("spatial", 1)
    if node.attribute("training_mode", 0) or any(node.proto.output[1:]):
        raise Refusal("it is in training mode")
    x, gamma, beta, mean, variance = node.operands
    scale = gamma / unary("SQRT", variance + _epsilon(node))
    offset = beta - mean * scale
    return scale_channels(x, scale, offset)


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization(node: Node) -> Tensor | Lowered:
    if node.opset >= 17 and node.op != "SimplifiedLayerNormalization" and (node.wants(1) or node.wants(2)):
        return node.context.expand(node)
    node.ignore("stash_type")
    axis, is_rms = node.attribute("axis", -1), node.op != "LayerNormalization"
    empty = axes_that_may_be_empty(node, range(node[0].axis(axis))) if node[0].shape else []
    y = normalized(lengthened(node[0], empty, 0), node[1], node.optional(2), _epsilon(node), axis, is_rms)
    return shortened(y, empty, like=node[0])


@lowers("InstanceNormalization", "GroupNormalization")
def group_normalization(node: Node) -> Tensor:
    node.ignore("stash_type")
    empty = axes_that_may_be_empty(node, [0])
    x = lengthened(node[0], empty, 0)
    rows = reshape(x, [0, node.attribute("num_groups", 0), -1])
    normal = layer_norm(rows, t.LayerNorm(axis=[-1], epsilon=_epsilon(node)))
    if node.op == "GroupNormalization" and node.opset < 21:  # it then had a scale for each group
        if not node[1].shape == node[2].shape == (node.attribute("num_groups"),):
            raise Refusal("before opset 21 it needs a scale and a bias for each group")
        y = reshape(normal * along(node[1], 1, 3) + along(node[2], 1, 3), shape_of(x))
    else:
        y = reshape(normal, shape_of(x)) * along(node[1], 1, x.rank) + along(node[2], 1, x.rank)
    return shortened(y, empty, like=node[0])
