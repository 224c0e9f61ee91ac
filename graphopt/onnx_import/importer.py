"""An ONNX model as a document of plain MNN ops."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from graphopt.errors import FormatError, OptionError, UnsupportedError
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.model_file import about
from graphopt.mnn.releases import Release
from graphopt.mnn.tables import DataType, OpType
from graphopt.onnx_import.assembly import Assembly, input_table
from graphopt.onnx_import.inference import FLOAT_TYPES, shape_in
from graphopt.onnx_import.lowering import Blocked, Conversion, Scope
from graphopt.onnx_import.outline import INPUT_TYPES, fed_inputs, original_of
from graphopt.onnx_import.reading import OnnxModel, opsets_of, type_name
from graphopt.onnx_import.values import INT_MAX, Refusal, Result, Shape, Value, constant, emit, spill, step
from graphopt.storage.spill import Spill

Shapes = Mapping[str, Sequence[int]]


def import_onnx(source: Path | onnx.ModelProto, input_shapes: Shapes, floor: Release) -> Document:
    token = spill.set(Spill())
    try:
        with about(source if isinstance(source, Path) else "the model"), np.errstate(all="ignore"):
            model = OnnxModel(source)
            model.check_opset()
            net = _convert(model, input_shapes, floor)
    finally:
        spill.reset(token)
    data_files = model.external_files.sources
    # A model that came external is saved external. No record is marked, so each is placed by the usual rules.
    return Document(net, {net: True} if data_files else {}, original=original_of(model), weight_sources=data_files)


def _convert(model: OnnxModel, input_shapes: Shapes, floor: Release) -> t.Net:
    proto = _without_functions(model.proto)
    graph, conversion = proto.graph, Conversion(model, floor)
    scope = Scope(conversion, opsets_of(proto))
    scope.add_initializers(graph)
    declared = fed_inputs(graph)
    names = [entry.name for entry in declared]
    output_names = list(dict.fromkeys(entry.name for entry in graph.output))
    if not output_names:
        raise FormatError("its graph has no outputs")
    if strangers := input_shapes.keys() - names:
        raise OptionError(f"--input-shape names '{min(strangers)}', but the model's inputs are {_quoted(names)}")
    for name in dict.fromkeys([*names, *output_names]):
        conversion.names.unique(name)

    inputs, results = [], []
    for entry in declared:
        try:
            inputs.append(_input(entry, input_shapes.get(entry.name), conversion))
            scope.values[entry.name] = _as_computed(inputs[-1])
        except Refusal as refusal:
            conversion.refuse("the input", entry.name, refusal)
            scope.values[entry.name] = None
    try:
        with suppress(Blocked):
            results = scope.lower_all(graph.node, output_names)
        for value in results:
            _check_output(value)
    except Refusal as refusal:
        conversion.refuse("the outputs", "', '".join(output_names), refusal)
    if conversion.refused:
        reasons = "; ".join(f"{op} {_quoted(nodes)}: {reason}" for (op, reason), nodes in conversion.refused.items())
        raise UnsupportedError(
            f"cannot be converted faithfully: {reasons}. Try MNNConvert followed by `graphopt optimize`"
        )

    assembly = Assembly(conversion.names.unique)
    assembly.add(results, inputs)
    assembly.outputs(results, output_names)
    return t.Net(
        oplists=assembly.ops,
        tensorName=assembly.tensors,
        outputName=output_names,
        subgraphs=assembly.subgraphs or None,
        sourceType=t.NetSource.ONNX,
        bizCode="graphopt",
    )


def _without_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not proto.functions:
        return proto
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(proto, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"its functions cannot be inlined: {' '.join(str(error).split())[:200]}") from None


def _input(entry: onnx.ValueInfoProto, given: Sequence[int] | None, conversion: Conversion) -> Value:
    if not entry.type.HasField("tensor_type"):
        raise Refusal("it is not a tensor")
    onnx_type = entry.type.tensor_type.elem_type
    if onnx_type not in INPUT_TYPES:
        raise Refusal(f"MNN has no {type_name(onnx_type)} tensors")
    declared = shape_in(entry.type)
    if given is not None:
        declared = _given_shape(entry.name, declared, given)
    if declared is None:
        raise Refusal("it declares no shape; pass --input-shape")
    if any(isinstance(dim, int) and dim > INT_MAX for dim in declared):
        raise Refusal("a dimension does not fit MNN's int32")
    # Exporters give one name to dimensions that differ, so the model's own names prove nothing.
    shape = tuple(dim if isinstance(dim, int) else next(conversion.dim_names) for dim in declared)
    made = step(OpType.Input, [], input_table(shape, INPUT_TYPES[onnx_type]))
    made.names[0] = entry.name
    is_wide = onnx_type in (TensorProto.INT32, TensorProto.INT64)
    return Value(Result(made, 0), onnx_type in FLOAT_TYPES, shape, onnx_type=onnx_type, is_wide=is_wide)


def _given_shape(name: str, declared: Shape | None, given: Sequence[int]) -> Shape:
    if any(size < 1 and size != -1 for size in given) or (declared is not None and len(declared) != len(given)):
        takes = [dim if isinstance(dim, int) else -1 for dim in declared or ()]
        raise OptionError(f"--input-shape gives '{name}' {list(given)}, but it takes {takes}")
    return tuple(None if size == -1 else int(size) for size in given)


def _as_computed(value: Value) -> Value:
    if value.size == 0:
        return replace(constant(np.zeros(value.fixed_dims()), value.is_float), onnx_type=value.onnx_type)
    if value.onnx_type in (TensorProto.UINT8, TensorProto.INT8):
        widened = emit(OpType.Cast, [value], t.CastParam(dstT=DataType.DT_INT32), value.shape)
        return replace(widened, onnx_type=value.onnx_type, is_wide=True)
    return value


def _check_output(value: Value) -> None:
    if value.is_clamped:
        raise Refusal("one holds an integer that does not fit MNN's int32")
    if value.onnx_type in (TensorProto.UINT8, TensorProto.INT8):
        raise Refusal(f"MNN does not compute on {type_name(value.onnx_type)}")
    if value.is_constant:
        _ = value.payload  # refuses what does not fit


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
