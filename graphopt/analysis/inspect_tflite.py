"""What a TFLite model holds, and whether it will convert."""

from collections import Counter
from dataclasses import replace

from graphopt.analysis.inspect import InputInfo, InspectReport, RecordInfo, TfliteInfo, weight_fields
from graphopt.compat.releases import oldest_runtime
from graphopt.errors import UnsupportedError
from graphopt.frontends.common.refusals import NotConvertible
from graphopt.frontends.tflite.importer import import_tflite
from graphopt.frontends.tflite.metadata import metadata_of
from graphopt.frontends.tflite.model import TfliteModel, clean, lengths_of, name_of
from graphopt.frontends.tflite.ports import layout_of
from graphopt.frontends.tflite.tables import TensorDef
from graphopt.frontends.tflite.tensors import encoding_of
from graphopt.mnn.interface import interface_of
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME


def inspect_tflite(model: TfliteModel) -> InspectReport:
    counts = Counter(model.kind_of(op) for graph in model.graphs for op in graph.operators or ())
    constants = (each for graph in model.graphs for each in graph.tensors or () if model.is_constant(each))
    info = TfliteInfo(clean(model.root.description), True, [], "")
    report = InspectReport(
        model=None if isinstance(model.stored, bytes) else model.name,
        model_bytes=model.whole.nbytes,
        weights=None,
        weight_bytes=None,
        fingerprinted=False,
        mnn_version=None,
        inputs=[_input(model, name, number) for name, number in model.inputs.items()],
        outputs=list(model.outputs),
        subgraphs=[clean(graph.name) for graph in model.graphs[1:]],
        ops=counts.total(),
        op_counts=dict(counts.most_common()),
        unknown_fields=[],
        metadata=metadata_of(model)[0],
        **weight_fields([_record(model, tensor) for tensor in constants]),
    )
    try:
        converted = import_tflite(model, {}, DEFAULT_MIN_RUNTIME)
        release, reason = oldest_runtime(converted)
    except NotConvertible as error:
        return replace(report, tflite=replace(info, converts=False, refusals=list(error.reasons), advice=error.advice))
    except UnsupportedError as error:
        return replace(report, tflite=replace(info, converts=False, refusals=[str(error)]))
    state = [port.name for port in interface_of(converted.net).inputs if port.name not in model.inputs]
    return replace(report, tflite=replace(info, state=state), min_runtime=release, min_runtime_reason=reason)


def _input(model: TfliteModel, name: str, number: int) -> InputInfo:
    tensor = model.tensors[number]
    return InputInfo(name, lengths_of(tensor), tensor.type.name.lower(), layout_of(model, number).name)


def _record(model: TfliteModel, tensor: TensorDef) -> RecordInfo:
    nbytes = model.buffer(tensor.buffer).nbytes
    return RecordInfo(name_of(tensor), "Constant", tensor.shape or [], encoding_of(tensor), nbytes, False)
