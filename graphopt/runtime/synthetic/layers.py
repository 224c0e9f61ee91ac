"""Find the layers whose outputs show how a model takes its inputs."""

from graphopt.runtime.runnable import Runnable

# By MNN's names and by ONNX's.
_LAYERS = {"Convolution", "ConvolutionDepthwise", "InnerProduct", "MatMul", "Conv", "Gemm"}
SHAPE_OPS = {"Shape", "Size", "Rank"}


def layers_of(model: Runnable, input_name: str | None = None) -> list[str]:
    """In order, the outputs of the layers with weights that the values of this input, or of any, reach."""
    reached = {port.name for port in model.inputs if input_name in (None, port.name)}
    layers = []
    for name, operands in model.operands.items():
        if model.op_types[name] not in SHAPE_OPS and reached.intersection(operands):
            if model.op_types[name] in _LAYERS and not reached.intersection(operands[1:]):
                layers.append(name)
            reached.add(name)
    return layers
