"""A TFLite model as a document of plain MNN ops."""

from collections.abc import Sequence

import numpy as np

import graphopt.frontends.tflite.ops  # noqa: F401 (registers the lowerings)
from graphopt.errors import FormatError, OptionError, Refusal, option
from graphopt.frontends.common.assembly import Assembly
from graphopt.frontends.common.float16 import store_halves
from graphopt.frontends.common.refusals import Refused, not_convertible
from graphopt.frontends.tflite.conversion import Conversion
from graphopt.frontends.tflite.lowering import Blocked, GraphLowering
from graphopt.frontends.tflite.metadata import metadata_of
from graphopt.frontends.tflite.model import TfliteModel, clean, lengths_of, name_of
from graphopt.frontends.tflite.ports import fed_as, layout_of
from graphopt.frontends.tflite.quantized import is_quantized
from graphopt.frontends.tflite.reference import source_of
from graphopt.frontends.tflite.tables import TensorDef, TensorType
from graphopt.frontends.tflite.value import Opaque, Value, channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import convert
from graphopt.graph.ops.builder import emit
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.inference.sizes import fresh
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.metadata import label
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.version import Release
from graphopt.options import Shapes
from graphopt.passes.simplify.constants import hold_input
from graphopt.text import some_names


def import_tflite(model: TfliteModel, input_shapes: Shapes, min_runtime: Release) -> Document:
    net = t.Net(oplists=[], tensorName=[], sourceType=t.NetSource.ONNX)
    program = Program(Document(net, source=source_of(model)))
    program.min_runtime, conversion = min_runtime, Conversion(model, program)
    with Assembly(program.graphs[0], conversion.names.unique) as assembly, np.errstate(all="ignore"):
        net.outputName = _convert(conversion, assembly, input_shapes)
    net.subgraphs = conversion.subgraphs.tables or None
    program.drop_uncalled_subgraphs()
    texts, notes = metadata_of(model)
    notes += _notes_on_signatures(model)
    program.document.source.notes = [
        *conversion.notes,
        *conversion.state.notes(),
        *conversion.quantized.finish(),
        *notes,
    ]
    if any(tensor.type == TensorType.FLOAT16 for graph in model.graphs for tensor in graph.tensors or ()):
        store_halves(program.document)
    label(net, "graphopt", texts)
    return program.document


def _notes_on_signatures(model: TfliteModel) -> list[str]:
    others = [clean(each.signature_key) for each in model.root.signature_defs or () if each.subgraph_index]
    if not others:
        return []
    return [f"only its first graph is converted, which leaves out the signature {some_names(others, 3)}"]


def _convert(conversion: Conversion, assembly: Assembly, input_shapes: Shapes) -> list[str]:
    """Returns the names of the outputs."""
    model, lowering = conversion.model, GraphLowering(conversion, conversion.model.main)
    if not model.outputs:
        raise FormatError("its graph has no outputs")
    if unknown := input_shapes.keys() - model.inputs:
        names = some_names(list(model.inputs), 20)
        raise OptionError(f"{option('input_shapes')} names '{min(unknown)}', but the model's inputs are {names}")
    for name in model.inputs | model.outputs:
        conversion.names.unique(name)

    inputs, results = [], {}
    for name, number in model.inputs.items():
        info, assembly.node, lowering.values[number] = model.tensors[number], name, None
        try:
            fact, layout = _declared(name, info, input_shapes.get(name)), layout_of(model, number)
            inputs.append(assembly.add_input(name, fact._replace(layout=layout), layout))
            lowering.values[number] = _as_computed(conversion, info, inputs[-1])
        except Refusal as refusal:
            conversion.refused.append(Refused("the input", name, str(refusal)))
    lowering.lower_all()
    for name, number in model.outputs.items():
        try:
            assembly.node = name
            results[name] = assembly.place(_as_output(lowering.read(number)))
        except Refusal as refusal:
            conversion.refused.append(Refused("the output", name, str(refusal)))
        except Blocked:
            pass
    if conversion.refused:
        raise not_convertible(conversion.refused, _last_sound_tensors(lowering), _hint_on_shapes(model, input_shapes))
    inputs += conversion.state.inputs
    results |= conversion.state.outputs()
    assembly.finish(list(results.values()), list(results), inputs)
    for x in inputs:
        hold_input(x)
    return list(results)


def _hint_on_shapes(model: TfliteModel, input_shapes: Shapes) -> str:
    """If a fixed dimension was replaced, that may be why ops are refused."""
    for name, given in input_shapes.items():
        lengths = lengths_of(model.tensors[model.inputs[name]])
        if any(0 < own != size for own, size in zip(lengths, given, strict=False)):
            order = ", and TFLite's images are NHWC" if len(lengths) == 4 else ""
            return (
                f"First check {option('input_shapes')}: it gives '{name}' {list(given)}, "
                f"but the model declares {lengths}{order}. If the shape is right: "
            )
    return ""


def _declared(name: str, info: TensorDef, given: Sequence[int] | None) -> Fact:
    if (dtype := fed_as(info)) is None:
        raise Refusal(f"MNN has no {info.type.name.lower()} tensors")
    lengths = lengths_of(info)
    if given is not None:
        if any(size < 1 and size != -1 for size in given) or (lengths and len(lengths) != len(given)):
            raise OptionError(f"{option('input_shapes')} gives '{name}' {list(given)}, but it takes {lengths}")
        lengths = list(map(int, given))
    return Fact(tuple(fresh() if size < 0 else size for size in lengths), dtype)


def _as_computed(conversion: Conversion, info: TensorDef, x: Tensor) -> Value:
    if is_quantized(info):
        x = conversion.quantized.input(info, x).tensor
    elif x.dtype == "uint8":
        x = emit(t.OpType.Cast, [x], t.CastParam(dstT=t.DataType.DT_INT32))
    return Value(convert(x, Layout.NCHW), channels_first(4)) if x.layout == Layout.NHWC else Value(x)


def _as_output(value: Value) -> Tensor:
    is_image = value.order == channels_first(4) and not value.held.is_constant
    return convert(value.held, Layout.NHWC) if is_image else value.tensor


def _last_sound_tensors(lowering: GraphLowering) -> list[str]:
    """The tensors that were converted, and that an op which was not converted reads."""
    ops = lowering.graph.operators or []
    computed = {number for op in ops for number in op.outputs or ()}
    lost = [op for op in ops if any(lowering.values[number] is None for number in op.outputs or ())]
    ends = dict.fromkeys(number for op in lost for number in op.inputs or () if number in computed)
    values = ((number, lowering.values[number]) for number in ends)
    return [
        name_of(lowering.tensors[number])
        for number, value in values
        if value and not isinstance(value, Opaque) and value.held.is_data
    ]
