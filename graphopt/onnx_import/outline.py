"""An ONNX model as something to run: the reference for its conversion."""

from pathlib import Path

import onnx
from onnx import TensorProto

from graphopt.errors import RunError
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document, Original
from graphopt.mnn.interface import Interface, Node, Port, describe
from graphopt.mnn.model_file import about
from graphopt.mnn.records import BLOB_TYPES
from graphopt.mnn.tables import DataType
from graphopt.onnx_import.inference import COMPUTED_TYPES, FLOAT_TYPES, shape_in
from graphopt.onnx_import.reading import OnnxModel

INPUT_TYPES: dict[int, DataType] = {
    **dict.fromkeys(COMPUTED_TYPES, DataType.DT_INT32),
    **dict.fromkeys(FLOAT_TYPES, DataType.DT_FLOAT),
    TensorProto.UINT8: DataType.DT_UINT8,
    TensorProto.INT8: DataType.DT_INT8,
}


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list every weight as an input too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in weights]


def read_original(path: Path) -> Document:
    """A document that stands for the ONNX file, only to be run."""
    with about(path):
        model = OnnxModel(path)
        model.open_external_data()
        for entry in fed_inputs(model.proto.graph):
            if entry.type.tensor_type.elem_type not in INPUT_TYPES:
                raise RunError(f"its input '{entry.name}' has a type that MNN lacks")
    return Document(t.Net(), original=original_of(model), weight_sources=model.external_files.sources)


def original_of(model: OnnxModel) -> Original:
    return Original(model.file, model.proto.SerializeToString, lambda: _interface(model.proto.graph))


def _interface(graph: onnx.GraphProto) -> Interface:
    ports = [
        Port(
            entry.name,
            tuple(dim if isinstance(dim, int) else -1 for dim in shape_in(entry.type) or ()),
            BLOB_TYPES[INPUT_TYPES[entry.type.tensor_type.elem_type]].dtype,
        )
        for entry in fed_inputs(graph)
    ]
    nodes = [Node(node.op_type, list(node.input), list(filter(None, node.output))) for node in graph.node]
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    return describe(ports, (entry.name for entry in graph.output), nodes, rows, _has_loop(graph))


def _has_loop(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type == "Loop" or any(_has_loop(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
        for node in graph.node
    )
