"""Build small ONNX models."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype("float32")


def ints(*values):
    return np.array(values, "int64")


def narrowed(sample):
    """As MNN takes it."""
    types = {"int64": "int32", "bool": "int32", "float16": "float32", "float64": "float32"}
    return {name: value.astype(types.get(value.dtype.name, value.dtype)) for name, value in sample.items()}


def parsed(graph, opset=21, functions="", **initializers):
    """A model from ONNX's text form of a graph."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> main {graph} {functions}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in initializers.items())
    return model


def one_node(op, operands, samples, outputs=1, opset=21, **attributes):
    """An operand is an array, None, or the name of an input. A dimension in which the samples differ is open."""
    names = [x if isinstance(x, str) else "" if x is None else f"w{at}" for at, x in enumerate(operands)]
    weights = [numpy_helper.from_array(x, name) for name, x in zip(names, operands, strict=True) if hasattr(x, "shape")]
    inputs = []
    for name, value in samples[0].items():
        columns = zip(*(sample[name].shape for sample in samples), strict=True)
        shape = [column[0] if len(set(column)) == 1 else None for column in columns]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape))
    results = [f"y{number}" for number in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    # Where shapes are fixed this is folded, so it checks what was inferred.
    measure = helper.make_node("Shape", ["y0"], ["shape"])
    results.append("shape")
    graph = helper.make_graph(
        [node, measure], "main", inputs, [onnx.ValueInfoProto(name=name) for name in results], weights
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
