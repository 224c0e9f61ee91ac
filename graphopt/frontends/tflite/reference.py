"""A TFLite model, made ready for LiteRT to run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from graphopt.errors import RunError, file_errors
from graphopt.frontends.common.grids import Bounds
from graphopt.frontends.tflite.model import TfliteModel, lengths_of, name_of
from graphopt.frontends.tflite.ports import fed_as, layout_of
from graphopt.frontends.tflite.quantized import grid_of, is_quantized
from graphopt.mnn.interface import Interface, Operation, Port, describe
from graphopt.runtime.process import require
from graphopt.runtime.runnable import ConvertedSource, Runnable
from graphopt.storage.scratch import scratch_folder

# Verification knows ops by the names of MNN and ONNX. Most others differ from those only in case.
_OP_NAMES = {
    "TOPK_V2": "TopKV2",
    "LOGISTIC": "Sigmoid",
    "EXPAND_DIMS": "Unsqueeze",
    "GATHER_ND": "GatherND",
    "EMBEDDING_LOOKUP": "Gather",
    "DEQUANTIZE": "Identity",
    "QUANTIZE": "Identity",
}


def source_of(model: TfliteModel) -> ConvertedSource:
    return ConvertedSource(model.name, model.stored, [], partial(_reference, model))


@contextmanager
def _reference(model: TfliteModel) -> Iterator[Runnable]:
    with ExitStack() as stack:

        def on_disk(content: bytes) -> Path:
            path = stack.enter_context(scratch_folder()) / "model.tflite"
            with file_errors("write to", "the temporary folder"):
                path.write_bytes(content)
            return path

        require("LiteRT")
        path = on_disk(model.stored) if isinstance(model.stored, bytes) else model.stored.absolute
        numbers, unrounded = tensor_numbers(model), None
        quantized = [tensor for graph in model.graphs for tensor in graph.tensors or () if is_quantized(tensor)]
        if quantized:
            from graphopt.frontends.tflite.twin import float_twin  # which imports LiteRT

            unrounded = on_disk(float_twin(model.whole.read()))
        positions = {name: (model.main.inputs or []).index(number) for name, number in model.inputs.items()}
        details = {"tensor_numbers": numbers, "input_positions": positions, "detections": _detections(model)}
        interface = _interface(model, numbers)
        yield Runnable(
            model.name,
            path,
            *interface,
            engine="tflite",
            details=details,
            unrounded=unrounded,
            is_dynamic_range=all(map(model.is_constant, quantized)),
            input_ranges=_input_ranges(model),
        )


def _detections(model: TfliteModel) -> list[list[int]]:
    """The outputs of each op that leaves the rows past its count as it found them. The count is the last."""
    return [
        op.outputs or [] for op in model.main.operators or () if model.kind_of(op) == "TFLite_Detection_PostProcess"
    ]


def _input_ranges(model: TfliteModel) -> dict[str, Bounds]:
    """Of the inputs that are quantized, or that an op quantizes at once."""
    ops = [op for op in model.main.operators or () if model.kind_of(op) == "QUANTIZE"]
    quantized_as = {x: y for op in ops for x, y in zip(op.inputs or (), op.outputs or (), strict=False)}
    infos = {name: model.tensors[quantized_as.get(number, number)] for name, number in model.inputs.items()}
    return {name: grid_of(info).ends for name, info in infos.items() if is_quantized(info)}


def tensor_numbers(model: TfliteModel) -> dict[str, int]:
    """The tensors of the main graph that a name picks out. The inputs and outputs come last."""
    uses, ports = Counter(map(name_of, model.tensors)), model.inputs | model.outputs
    names = {name_of(tensor): number for number, tensor in enumerate(model.tensors) if uses[name_of(tensor)] == 1}
    # LiteRT crashes when it is asked for the handle of a variable.
    names = {name: number for name, number in names.items() if model.tensors[number].type.name != "RESOURCE"}
    return {name: number for name, number in names.items() if name not in ports} | ports


def _interface(model: TfliteModel, numbers: dict[str, int]) -> Interface:
    names, ports, nodes = {number: name for name, number in numbers.items()}, [], []
    for name, number in model.inputs.items():
        info = model.tensors[number]
        if (dtype := fed_as(info)) is None:
            raise RunError(f"the input '{name}' of {model.name} has a type that MNN lacks")
        ports.append(Port(name, tuple(lengths_of(info)), dtype, layout_of(model, number).name))
    for op in model.main.operators or ():
        kind, operands = model.kind_of(op), [names.get(number, "") for number in op.inputs or ()]
        results = [names[number] for number in op.outputs or () if number in names]
        if results:
            operands = operands[::-1] if kind == "EMBEDDING_LOOKUP" else operands
            nodes.append(Operation(_OP_NAMES.get(kind) or kind.title().replace("_", ""), operands, results))
    constants = {name: model.tensors[n] for n, name in names.items() if model.is_constant(model.tensors[n])}
    rows = {name: tensor.shape[0] for name, tensor in constants.items() if tensor.shape}
    for node in nodes:
        if node.type == "Identity" and node.inputs and node.inputs[0] in rows:
            rows[node.outputs[0]] = rows[node.inputs[0]]
    has_loop = any(model.kind_of(op) == "WHILE" for graph in model.graphs for op in graph.operators or ())
    interface = describe(ports, model.outputs, nodes, rows, has_loop)
    # LiteRT cannot run a lookup alone, so made-up tokens are not chosen by their rows.
    return interface._replace(inputs=[port._replace(lookup=None) for port in interface.inputs])
