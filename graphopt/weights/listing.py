"""Describe a set of tensors."""

from graphopt.storage.stream import Progress
from graphopt.weights.reports import TensorInfo, WeightsReport
from graphopt.weights.tensors import TensorSet


def describe(source: TensorSet, *, statistics: bool, progress: Progress | None) -> WeightsReport:
    rows = []
    for done, (name, tensor) in enumerate(source.tensors.items(), 1):
        figures = None
        if statistics:
            from graphopt.weights.arrays import statistics_of

            figures = statistics_of(tensor)
            if progress:
                progress("Reading tensors", done, len(source.tensors))
        rows.append(TensorInfo(name, list(tensor.shape), tensor.dtype, tensor.encoding, tensor.stored_bytes, figures))
    notes = list(source.notes)
    if any(tensor.layout == "nhwc" for tensor in source.tensors.values()):
        is_export = source.format != "tflite"
        notes.append(
            "it was exported in the layout nhwc; importing it moves the channels back"
            if is_export
            else "the shapes are TFLite's, with the channels last"
        )
    return WeightsReport(source.name, source.format, rows, source.inputs, source.outputs, source.left_out, notes)
