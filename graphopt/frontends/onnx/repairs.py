"""What exporters write, and whose meaning is plain, but onnxruntime rejects. The reference is mended for `verify`."""

import copy

import onnx

from graphopt.frontends.onnx.protos import graphs_in

TAKE_INT64_INDICES = "GatherND", "ScatterND"  # PyTorch gives them int32 ones in its `istft`


def with_int64_indices(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it has none of those ops. Otherwise a copy, in which their indices are cast first."""
    if not any(node.op_type in TAKE_INT64_INDICES for graph in graphs_in(proto.graph) for node in graph.node):
        return proto
    proto = copy.deepcopy(proto)
    for graph in list(graphs_in(proto.graph)):
        for at, node in reversed(list(enumerate(graph.node))):
            if node.op_type in TAKE_INT64_INDICES and len(node.input) > 1 and node.output:
                given, node.input[1] = node.input[1], f"{node.output[0]}#indices"
                graph.node.insert(
                    at, onnx.helper.make_node("Cast", [given], [node.input[1]], to=onnx.TensorProto.INT64)
                )
    return proto
