"""The range of pixels that a model was trained on. Its first layers show it."""

import numpy as np

from graphopt.graph.op_graph import Graph
from graphopt.mnn.tables import OpType
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Outputs

CENTERED = Preprocessing((127.5,), (127.5,))
RAW = Preprocessing()

_LAYERS = OpType.Convolution, OpType.ConvolutionDepthwise, OpType.ConvInt8, OpType.MatMul, OpType.InnerProduct
# Training leaves a first layer's deviation near 1. With pixels 127 times too small, it is far below this.
_LEAST_DEVIATION = 0.04


def first_layers(graph: Graph, name: str) -> list[str]:
    """The outputs of the layers that an input reaches before any other."""
    reached, found = {name}, []
    for op in graph.ops_in_order():
        if any(x.name in reached for x in graph.inputs(op)):
            outputs = [y.name for y in graph.outputs(op) if y.is_data]
            if op.type in _LAYERS:
                found += outputs
            else:
                reached.update(outputs)
    return found[:1]


def pixel_range(seen: list[Outputs]) -> Preprocessing:
    """From the first layers' outputs on centered pictures."""
    deviations = []
    for outputs in seen:
        for name, values in outputs.items():
            axis = 1 if values.ndim == 4 and outputs.layouts[name] != "NHWC" else -1
            by_channel = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
            deviations.append(np.sqrt(by_channel.var(1).mean()))
    return RAW if 0 < np.mean(deviations) < _LEAST_DEVIATION else CENTERED
