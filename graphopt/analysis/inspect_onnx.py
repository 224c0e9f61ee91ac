"""What an ONNX model holds, and whether it will convert."""

import math
from collections import Counter
from dataclasses import replace

import onnx

from graphopt.analysis.inspect import InputInfo, InspectReport, OnnxInfo, RecordInfo, weight_fields
from graphopt.compat.releases import oldest_runtime
from graphopt.errors import UnsupportedError, WeightFileError
from graphopt.files.onnx_file import ELEMENT_TYPES, is_in_another_file
from graphopt.frontends.common.refusals import NotConvertible
from graphopt.frontends.onnx.importer import import_onnx
from graphopt.frontends.onnx.model import OnnxModel
from graphopt.frontends.onnx.protos import fed_inputs, graphs_in, lengths_in, opsets_of, type_name
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME
from graphopt.storage.elements import ITEMSIZES


def inspect_onnx(model: OnnxModel) -> InspectReport:
    proto, graphs = model.proto, list(graphs_in(model.proto.graph))
    counts = Counter(node.op_type for graph in graphs for node in graph.node)
    tensors = [_record(tensor.name, tensor) for graph in graphs for tensor in graph.initializer]
    constants = (node for graph in graphs for node in graph.node if node.op_type == "Constant" and node.output)
    tensors += [
        _record(node.output[0], entry.t) for node in constants for entry in node.attribute if entry.HasField("t")
    ]
    info = OnnxInfo(opsets_of(proto).get(""), f"{proto.producer_name} {proto.producer_version}".strip(), True, [], "")
    report = InspectReport(
        model=str(model.file.path) if model.file.path else None,
        model_bytes=model.file.nbytes,
        weights=None,
        weight_bytes=None,
        fingerprinted=False,
        mnn_version=None,
        inputs=[_input(entry) for entry in fed_inputs(proto.graph)],
        outputs=[entry.name for entry in proto.graph.output],
        subgraphs=[str(graph.name) for graph in graphs[1:]],
        ops=counts.total(),
        op_counts=dict(counts.most_common()),
        unknown_fields=[],
        metadata={str(entry.key): str(entry.value) for entry in proto.metadata_props},
        **weight_fields(tensors),
    )
    try:
        release, reason = oldest_runtime(import_onnx(model, {}, DEFAULT_MIN_RUNTIME))
    except NotConvertible as error:
        return replace(report, onnx=replace(info, converts=False, refusals=list(error.reasons), advice=error.advice))
    except (UnsupportedError, WeightFileError) as error:
        return replace(report, onnx=replace(info, converts=False, refusals=[str(error)]))
    return replace(report, onnx=info, min_runtime=release, min_runtime_reason=reason)


def _dtype(onnx_type: int) -> str:
    return ELEMENT_TYPES.get(onnx_type) or type_name(onnx_type)


def _input(entry: onnx.ValueInfoProto) -> InputInfo:
    return InputInfo(entry.name, lengths_in(entry.type) or [], _dtype(entry.type.tensor_type.elem_type), "NCHW")


def _record(name: str, tensor: onnx.TensorProto) -> RecordInfo:
    dtype = _dtype(tensor.data_type)
    nbytes = math.prod(tensor.dims) * ITEMSIZES[dtype] if dtype in ITEMSIZES else tensor.ByteSize()
    is_external = any(entry.key == "location" and is_in_another_file(entry.value) for entry in tensor.external_data)
    return RecordInfo(name, "Constant", list(tensor.dims), dtype, nbytes, is_external)
