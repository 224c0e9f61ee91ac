"""ONNX's element types, and questions about the messages of the `onnx` package."""

from collections.abc import Callable, Iterable, Iterator

import onnx
from onnx import TensorProto

FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
COMPUTED_TYPES = {*FLOAT_TYPES, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
# The types that an input or a constant may have, and what MNN takes such an input as.
HELD_AS: dict[int, str] = {
    **dict.fromkeys(COMPUTED_TYPES, "int32"),
    **dict.fromkeys(FLOAT_TYPES, "float32"),
    TensorProto.UINT8: "uint8",
    TensorProto.INT8: "int8",
}
# The types of quantized tensors, with their lowest and highest values.
QUANTIZED_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.UINT4: (0, 15),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767),
}
RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial"}


def type_name(onnx_type: int) -> str:
    known = onnx_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(onnx_type).lower() if known else f"type {onnx_type}"


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


def lengths_in(type_proto: onnx.TypeProto) -> list[int] | None:
    """-1 for each dynamic dimension."""
    if not type_proto.tensor_type.HasField("shape"):
        return None
    return [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in type_proto.tensor_type.shape.dim]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list every weight as an input too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in weights]


def names_read(proto: onnx.NodeProto) -> Iterator[str]:
    """With those that its subgraphs read."""
    yield from filter(None, proto.input)
    for attribute in proto.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from (output.name for output in attribute.g.output)
            for inner in attribute.g.node:
                yield from names_read(inner)


def needed_nodes(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], dict[str, set[str]]]:
    """Those that the outputs need, and the ops among them that read each tensor. "" stands for the outputs."""
    needed, read_by = [], {name: {""} for name in outputs}
    for proto in reversed(list(nodes)):
        if any(name in read_by for name in proto.output):
            for name in names_read(proto):
                read_by.setdefault(name, set()).add(proto.op_type)
            needed.append(proto)
    return needed[::-1], read_by


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """It, and its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def last_sound_tensors(graph: onnx.GraphProto, lost: Iterable[str], can_be_output: Callable[[str], bool]) -> list[str]:
    """The computed tensors that owe nothing to those `lost`, and that the rest of the model reads."""
    lost, wanted = set(lost), [entry.name for entry in graph.output]
    nodes, _ = needed_nodes(graph.node, wanted)
    for node in nodes:
        if not lost.isdisjoint((*node.output, *names_read(node))):
            lost.update(filter(None, node.output))
            wanted += names_read(node)
    sound = {name for node in nodes for name in node.output} - lost
    return [name for name in dict.fromkeys(wanted) if name in sound and can_be_output(name)]
