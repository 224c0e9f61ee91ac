"""An ONNX model as a document of plain MNN ops."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx

from graphopt.errors import FormatError, OptionError, Refusal, option
from graphopt.frontends.common.assembly import Assembly
from graphopt.frontends.common.float16 import store_halves
from graphopt.frontends.common.refusals import not_convertible
from graphopt.frontends.onnx.functions import without_functions
from graphopt.frontends.onnx.integers import MAY_WRAP, TOO_WIDE, overflows
from graphopt.frontends.onnx.lowering import Blocked, Conversion, GraphLowering
from graphopt.frontends.onnx.model import OnnxModel
from graphopt.frontends.onnx.node import Value
from graphopt.frontends.onnx.protos import (
    COMPUTED_TYPES,
    HELD_AS,
    QUANTIZED_RANGES,
    fed_inputs,
    last_sound_tensors,
    lengths_in,
    opsets_of,
    type_name,
)
from graphopt.frontends.onnx.quantized.dequantize import is_quantized, unrounded
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.inference.base import INT_MAX
from graphopt.inference.sizes import fresh
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.metadata import FINGERPRINT_KEY, label
from graphopt.mnn.tables import DataType, OpType
from graphopt.mnn.version import Release
from graphopt.options import Shapes
from graphopt.passes.simplify.constants import hold_input
from graphopt.text import some_names


def import_onnx(model: OnnxModel, input_shapes: Shapes, min_runtime: Release) -> Document:
    model.check_opset()
    net = t.Net(oplists=[], tensorName=[], sourceType=t.NetSource.ONNX)
    program = Program(Document(net, source=model.as_source()))
    program.min_runtime, conversion = min_runtime, Conversion(model, program)
    floating = unrounded(model.proto, model.tensor) if is_quantized(model.proto) else None
    with Assembly(program.graphs[0], conversion.names.unique) as assembly, np.errstate(all="ignore"):
        net.outputName = _convert(conversion, assembly, floating.proto if floating else model.proto, input_shapes)
    net.subgraphs = conversion.subgraphs or None
    program.drop_uncalled_subgraphs()
    if floating:
        from graphopt.frontends.common.requantize import requantize  # a float model is spared importing the quantizer

        source = program.document.source
        source.notes = [*source.notes, *requantize(program, conversion.quantizations, floating.grids)]
    if model.has_float16:
        store_halves(program.document)
    own = {entry.key: entry.value for entry in model.proto.metadata_props}
    texts = {key: text for key, text in own.items() if isinstance(key, str) and isinstance(text, str)}
    texts.pop(FINGERPRINT_KEY, None)
    label(net, "graphopt", texts)
    return program.document


def _convert(conversion: Conversion, assembly: Assembly, proto: onnx.ModelProto, input_shapes: Shapes) -> list[str]:
    """Returns the names of the outputs."""
    proto = without_functions(proto)
    graph, lowering = proto.graph, GraphLowering(conversion, assembly, opsets_of(proto))
    lowering.add_initializers(graph)
    declared = fed_inputs(graph)
    names = [entry.name for entry in declared]
    output_names = list(dict.fromkeys(entry.name for entry in graph.output))
    if not output_names:
        raise FormatError("its graph has no outputs")
    if unknown := input_shapes.keys() - names:
        raise OptionError(
            f"{option('input_shapes')} names '{min(unknown)}', but the model's inputs are {some_names(names, 20)}"
        )
    for name in dict.fromkeys([*names, *output_names]):
        conversion.names.unique(name)

    inputs, results = [], []
    for entry in declared:
        try:
            assembly.node = entry.name
            inputs.append(assembly.add_input(entry.name, _declared(entry, input_shapes.get(entry.name))))
            lowering.values[entry.name] = _as_computed(inputs[-1], entry.type.tensor_type.elem_type)
        except Refusal as refusal:
            conversion.refuse("the input", entry.name, refusal)
            lowering.values[entry.name] = None
            conversion.lost.add(entry.name)
    try:
        with suppress(Blocked):
            results = lowering.lower_all(graph.node, output_names)
    except Refusal as refusal:
        conversion.refuse("an output among", "', '".join(output_names), refusal)
    for name, value in zip(output_names, results, strict=False):
        try:
            _check_output(value)
        except Refusal as refusal:
            conversion.refuse("the output", name, refusal)
    if conversion.refused:
        ends = last_sound_tensors(graph, conversion.lost, lambda name: _can_be_output(lowering.values.get(name)))
        raise not_convertible(conversion.refused, [] if ends == output_names else ends)
    conversion.program.document.source.notes = [
        f"the output '{name}' is {type_name(value.onnx_type)} in ONNX; MNN gives the same values as int32"
        for name, value in zip(output_names, results, strict=True)
        if value.onnx_type in QUANTIZED_RANGES
    ]
    assembly.finish([value.tensor for value in results], output_names, inputs)
    for x in inputs:
        hold_input(x)
    return output_names


def _declared(entry: onnx.ValueInfoProto, given: Sequence[int] | None) -> Fact:
    if not entry.type.HasField("tensor_type"):
        raise Refusal("it is not a tensor")
    onnx_type, lengths = entry.type.tensor_type.elem_type, lengths_in(entry.type)
    if onnx_type not in HELD_AS:
        raise Refusal(f"MNN has no {type_name(onnx_type)} tensors")
    if given is not None:
        if any(size < 1 and size != -1 for size in given) or (lengths is not None and len(lengths) != len(given)):
            raise OptionError(
                f"{option('input_shapes')} gives '{entry.name}' {list(given)}, but it takes {lengths or []}"
            )
        lengths = list(map(int, given))
    if lengths is None:
        raise Refusal(f"it declares no shape; pass {option('input_shapes')}")
    if max(lengths, default=0) > INT_MAX:
        raise Refusal("a dimension does not fit MNN's int32")
    # Exporters give one name to dimensions that differ, so the model's own names prove nothing.
    return Fact(tuple(fresh() if size < 0 else size for size in lengths), HELD_AS[onnx_type])


def _as_computed(x: Tensor, onnx_type: int) -> Value:
    if x.size == 0:
        return Value(constant(np.zeros(x.fixed_dims()), x.is_float), onnx_type)
    if x.dtype in ("uint8", "int8"):
        x = emit(OpType.Cast, [x], t.CastParam(dstT=DataType.DT_INT32))
    return Value(x, onnx_type, is_fed=onnx_type == onnx.TensorProto.INT64)


def _check_output(value: Value) -> None:
    if value.is_clamped:
        raise Refusal("it holds an integer that does not fit MNN's int32")
    if overflows(value):
        raise Refusal(TOO_WIDE)
    if value.may_wrap:
        raise Refusal(MAY_WRAP)
    if value.items:
        raise Refusal("it is a sequence, and MNN has none; join it with ConcatFromSequence")
    if value.tensor.is_constant:
        _ = value.tensor.payload  # refuses what does not fit


def _can_be_output(value: Value | Refusal | None) -> bool:
    if not isinstance(value, Value) or not value.tensor.is_data or value.onnx_type not in COMPUTED_TYPES:
        return False
    try:
        _check_output(value)
    except Refusal:
        return False
    return True
