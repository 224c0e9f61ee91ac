"""Paddle's combined parameters. The file has no names: they are those of the program beside it, sorted."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from graphopt.errors import FileError, FormatError, UnsupportedError, naming
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import FileRange, Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.reports import ProgramPort
from graphopt.weights.tensors import (
    LazyTensor,
    TensorSet,
    layers_by_name,
    parse_json,
    plain_tensor,
    squeezed,
    unique_name,
)
from graphopt.wire.protobuf import Message

_DTYPES = dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64")))
_DTYPES |= {20: "uint8", 21: "int8", 22: "bfloat16"}
_PIR_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "ui8": "uint8",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
# Field numbers of framework.proto.
_PROGRAM_BLOCKS, _BLOCK_VARIABLES, _BLOCK_OPS = 1, 3, 4
_VARIABLE_NAME, _VARIABLE_TYPE, _VARIABLE_PERSISTS = 1, 2, 3
_TYPE_KIND, _TYPE_DENSE, _DENSE_DESCRIPTION, _DESCRIPTION_DTYPE, _DESCRIPTION_DIMS = 1, 3, 1, 1, 2
_OP_INPUTS, _OP_OUTPUTS, _OP_TYPE, _OP_ATTRIBUTES, _ARGUMENTS, _ATTRIBUTE_NAME, _ATTRIBUTE_INT = 1, 2, 3, 4, 2, 1, 3
_DENSE_TENSOR = 7


class _Program(NamedTuple):
    parameters: list[ProgramPort]
    inputs: list[ProgramPort]
    outputs: list[ProgramPort]


def parameters_beside(program: Path) -> Path:
    path = program.with_name("__params__") if program.name == "__model__" else program.with_suffix(".pdiparams")
    if not path.is_file():
        raise FileError(f"{program} holds no weights; if it is a Paddle program, {path} is missing")
    return path


def read(source: SourceFile) -> TensorSet:
    records = _records(FileRange(source, 0, source.size))
    result = TensorSet(str(source.path), "paddle", {}, [], [source])
    if found := _find_program(source.path):
        file, (parameters, result.inputs, result.outputs) = found
        result.files.append(file)
        if len(parameters) != len(records):
            raise FormatError(
                f"it holds {len(records):,} tensors, but {file.path} declares {len(parameters):,}; "
                "it is cut short, or belongs to another program"
            )
        for declared, tensor in zip(sorted(parameters, key=lambda port: port.name), records, strict=True):
            if min(declared.shape, default=0) >= 0 and squeezed(declared.shape) != squeezed(tensor.shape):
                raise FormatError(
                    f"{file.path} declares '{declared.name}' as {declared.shape}, but the tensor in its place is "
                    f"{list(tensor.shape)}; the two files do not belong together"
                )
            result.tensors[unique_name(declared.name, result.tensors)] = tensor
    else:
        result.tensors = {str(position): tensor for position, tensor in enumerate(records)}
        result.notes.append("there is no .pdmodel or .json program beside it, so its tensors are named by position")
    result.layers = layers_by_name(result.tensors)
    return result


def _records(whole: Payload) -> list[LazyTensor]:
    tensors: list[LazyTensor] = []
    at = 0

    def take(nbytes: int) -> Payload:
        nonlocal at
        if at + nbytes > whole.nbytes:
            raise FormatError(f"it is cut short or damaged: tensor {len(tensors)} runs past its {whole.nbytes:,} bytes")
        at += nbytes
        return whole.slice(at - nbytes, nbytes)

    def number(nbytes: int) -> int:
        return int.from_bytes(take(nbytes).read(), "little")

    def expect_version_0() -> None:
        if number(4):
            raise FormatError(f"not Paddle's combined parameters, or damaged: no tensor starts at byte {at - 4:,}")

    while at < whole.nbytes:
        expect_version_0()
        for _ in range(number(8)):  # levels of sequence offsets, which say nothing about the values
            take(number(8))
        expect_version_0()
        description, name = Message(take(number(4)).read()), f"tensor {len(tensors)}"
        code = description.integer(_DESCRIPTION_DTYPE, default=-1)
        if code not in _DTYPES:
            raise UnsupportedError(f"{name} has no element type that graphopt knows: its number is {code}")
        shape, dtype = checked_shape(name, description.integers(_DESCRIPTION_DIMS)), _DTYPES[code]
        tensors.append(plain_tensor(name, shape, dtype, take(math.prod(shape) * ITEMSIZES[dtype])))
    return tensors


def _find_program(parameters: Path) -> tuple[SourceFile, _Program] | None:
    older = {"__params__": "__model__", "params": "model"}.get(parameters.name, "__model__")
    for path in (parameters.with_suffix(".json"), parameters.with_suffix(".pdmodel"), parameters.with_name(older)):
        if path.is_file():
            file = SourceFile(path)
            data = FileRange(file, 0, file.size).read()
            with naming(path):
                program = _pir(parse_json(data, "it")) if path.suffix == ".json" else _program_desc(Message(data))
            if program:
                return file, program
    return None


def _program_desc(program: Message) -> _Program:
    blocks = program.messages(_PROGRAM_BLOCKS)
    if not blocks:
        raise FormatError("it is not a Paddle program")
    variables, parameters = {}, {}
    for variable in (variable for block in blocks for variable in block.messages(_BLOCK_VARIABLES)):
        name, kind = variable.text(_VARIABLE_NAME), variable.message(_VARIABLE_TYPE)
        if kind.integer(_TYPE_KIND) == _DENSE_TENSOR:
            description = kind.message(_TYPE_DENSE).message(_DENSE_DESCRIPTION)
            dtype = _DTYPES.get(description.integer(_DESCRIPTION_DTYPE), "unknown")
            variables[name] = ProgramPort(name, description.integers(_DESCRIPTION_DIMS), dtype)
            if variable.integer(_VARIABLE_PERSISTS):
                parameters[name] = variables[name]
    ops = blocks[0].messages(_BLOCK_OPS)

    def column(op: Message) -> list[int]:
        attributes = op.messages(_OP_ATTRIBUTES)
        return [item.integer(_ATTRIBUTE_INT) for item in attributes if item.text(_ATTRIBUTE_NAME) == "col"]

    def ports(op_type: str, side: int) -> list[ProgramPort]:
        ends = sorted((op for op in ops if op.text(_OP_TYPE) == op_type), key=column)
        names = (op.message(side).text(_ARGUMENTS) for op in ends)
        return [variables.get(name, ProgramPort(name, [], "unknown")) for name in names]

    return _Program(list(parameters.values()), ports("feed", _OP_OUTPUTS), ports("fetch", _OP_INPUTS))


def _pir(root: Any) -> _Program | None:
    """None for JSON of another kind, such as a configuration that happens to have the same stem."""
    if not isinstance(root, dict) or "base_code" not in root:
        return None
    program = _Program([], [], [])

    def port(name: Any, value: Any) -> ProgramPort:
        element, dims, *_ = value["TT"]["D"]
        code = element["#"].removeprefix("0.t_")
        return ProgramPort(str(name), [int(size) for size in dims], _PIR_DTYPES.get(code, code))

    try:
        for op in root["program"]["regions"][0]["blocks"][0]["ops"]:
            if op["#"] == "p":
                program.parameters.append(port(op["A"][3], op["O"]))
            elif op["#"] in ("1.data", "1.feed", "1.fetch"):
                name = {item["N"]: item["AT"] for item in op["A"]}["name"]["D"]
                (program.outputs if op["#"] == "1.fetch" else program.inputs).append(port(name, op["O"][0]))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"it is a PIR program that is damaged, or of an unknown version ({error!r})") from error
    # A parameter that two parts of the program share is declared by each, and stored once.
    return program._replace(parameters=list({port.name: port for port in program.parameters}.values()))
