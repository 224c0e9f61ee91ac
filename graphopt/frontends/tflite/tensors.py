"""The constants of a TFLite model, for export."""

from collections.abc import Iterator
from dataclasses import replace

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.model import TfliteModel, name_of
from graphopt.frontends.tflite.quantized import is_quantized, real_values
from graphopt.storage.payload import Chunk, Computed, Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import LazyTensor, TensorSet, plain_tensor, unique_name


def tensors_of(model: TfliteModel) -> TensorSet:
    """In the order in which the ops read them."""
    result = TensorSet(model.name, "tflite", {}, [], [model.stored] if isinstance(model.stored, SourceFile) else [])
    for graph in model.graphs:
        tensors = graph.tensors or []
        read = [number for op in graph.operators or () for number in op.inputs or () if number != -1]
        for info in (tensors[number] for number in dict.fromkeys([*read, *range(len(tensors))])):
            if model.is_constant(info):
                name = unique_name(name_of(info), result.tensors)
                try:
                    result.tensors[name] = _tensor(model, info)
                except Refusal as refusal:
                    result.left_out.append(LeftOut(name, str(refusal)))
    return result


def _tensor(model: TfliteModel, info: t.TensorDef) -> LazyTensor:
    data, dtype = model.elements(info)
    tensor = plain_tensor(name_of(info), info.shape or [], dtype, data)
    if is_quantized(info):
        tensor = replace(tensor, dtype="float32", data=_dequantized(info, data, dtype, tensor.size))
    tensor = replace(tensor, encoding=encoding_of(info), stored_bytes=model.buffer(info.buffer).nbytes)
    return replace(tensor, layout="nhwc") if len(tensor.shape) == 4 else tensor


def _dequantized(info: t.TensorDef, data: Payload, dtype: str, size: int) -> Payload:
    def chunks() -> Iterator[Chunk]:
        values, _, _ = real_values(info, data.array(dtype).reshape(info.shape or ()))
        return Payload.of(values, "float32").chunks()

    return Computed(4 * size, chunks)


def encoding_of(info: t.TensorDef) -> str:
    return ("sparse " if info.sparsity else "") + info.type.name.lower()
