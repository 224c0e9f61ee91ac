"""FULLY_CONNECTED."""

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, activated, lowers
from graphopt.frontends.tflite.ops.convolution import bias_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import reshape
from graphopt.graph.ops.compute import floats_only, matmul
from graphopt.graph.ops.dense import dense


@lowers("FULLY_CONNECTED", limits="Weights that are not shuffled")
def fully_connected(node: Node) -> Tensor:
    x, weights, options = node[0], node[1], node.options(t.FullyConnectedOptions)
    if options.weights_format:
        raise Refusal("its weights are shuffled")
    floats_only(x, weights)
    outputs, inputs = weights.fixed_dims("weights")
    if not options.keep_num_dims and x.dims[1:] != (inputs,):
        x = reshape(x, [-1, inputs])
    if isinstance(x.dims[-1], int) and x.dims[-1] != inputs:
        raise Refusal("its weights do not fit its input")
    bias = bias_of(node, 2, outputs)
    if weights.is_constant:
        y = dense(x, weights, bias)
    else:
        y = matmul(x, weights, transpose_b=True)
        y = y if bias is None else y + bias
    return activated(y, options.fused_activation_function)
