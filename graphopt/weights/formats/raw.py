"""A folder of headerless snoop_bin_N.bin files. Layer i has its weights in file 2i and its bias in file 2i + 1."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from graphopt.errors import FormatError, GraphoptError, UnsupportedError, file_errors
from graphopt.storage.atomic_write import folder_for
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.journal import recover
from graphopt.storage.payload import FileRange, Memory, Zeros
from graphopt.storage.source import SourceFile
from graphopt.weights.destination import Destination
from graphopt.weights.tensors import LazyTensor, Shape, TensorSet, WeightAndBias, parse_json, plain_tensor, unique_name

MANIFEST = "manifest.json"
VERSION = 1
_FILE = re.compile(r"snoop_bin_(0|[1-9][0-9]*)\.bin")


class RawFile(NamedTuple):
    """One file of the folder."""

    name: str
    shape: Shape  # before any packing
    stored: LazyTensor


def _file_name(number: int) -> str:
    return f"snoop_bin_{number}.bin"


def _numbers_in(folder: Path) -> list[int]:
    with file_errors("read", folder):
        return sorted(int(found[1]) for path in folder.iterdir() if (found := _FILE.fullmatch(path.name)))


def _opened(path: Path) -> FileRange:
    source = SourceFile(path)
    source.release()  # a folder may have more files than a process can hold open
    return FileRange(source, 0, source.size)


def read(folder: Path) -> TensorSet:
    recover(folder / MANIFEST)
    return _read_listed(folder) if (folder / MANIFEST).exists() else _read_bare(folder)


def _read_bare(folder: Path) -> TensorSet:
    numbers = _numbers_in(folder)
    if not numbers:
        raise FormatError(f"it is a folder with no {_file_name(0)}; name a weight file, or a raw folder")
    result = TensorSet(str(folder), "raw", {}, [], [])
    for number, found in enumerate(numbers):
        if found != number:
            raise FormatError(f"{_file_name(number)} is missing, though {_file_name(numbers[-1])} is there")
        data, name = _opened(folder / _file_name(number)), f"snoop_bin_{number}"
        if data.nbytes % 4 or not data.nbytes:
            raise FormatError(f"{data.source.path} has {data.nbytes:,} bytes, which is not a run of float32 values")
        result.tensors[name] = plain_tensor(name, [data.nbytes // 4], "float32", data)
        result.files.append(data.source)
    if len(numbers) % 2:
        raise FormatError(f"{_file_name(len(numbers))} is missing: each layer has a file of weights and one of biases")
    result.layers = _paired(result.tensors, len(numbers) // 2)
    return result


def _paired(tensors: dict[str, LazyTensor], count: int) -> list[WeightAndBias]:
    names, layers = list(tensors), []
    for weight, bias in zip(names[: 2 * count : 2], names[1 : 2 * count : 2], strict=True):
        outputs, shape = tensors[bias].size, tensors[weight].shape
        special_case = None if shape[:1] == (outputs,) else "its bias does not match its first axis"
        if len(shape) < 2:
            special_case = "a raw file does not say its shape; import the folder into a model, and export that"
        layers.append(WeightAndBias(weight.removesuffix(".weight"), weight, bias, outputs, special_case))
    return layers


def _read_manifest(file: FileRange) -> tuple[str, int, list[Any]]:
    path = file.source.path
    match parse_json(file.read(), str(path)):
        case {"version": 1, "format": "raw" | "vec4" as kind, "layers": int(layers), "tensors": list(entries)}:
            if 0 <= 2 * layers <= len(entries) and (kind == "raw" or 2 * layers == len(entries)):
                return kind, layers, entries
        case {"version": int(version), "tensors": _} if version > VERSION:
            raise UnsupportedError(f"{path} has version {version}, and this graphopt reads version {VERSION}; upgrade")
    raise FormatError(f"{path} is not a manifest of tensors, or is damaged")


def _read_listed(folder: Path) -> TensorSet:
    manifest = _opened(folder / MANIFEST)
    kind, layers, entries = _read_manifest(manifest)
    result = TensorSet(str(folder), kind, {}, [], [manifest.source])
    for number, entry in enumerate(entries):
        # A file's name comes from its place in the list, so a manifest cannot point anywhere else.
        file = _file_name(number)
        match entry:
            case {"name": str(name), "file": listed, "shape": shape, "dtype": str(dtype)} if (
                listed == file and dtype in ITEMSIZES and name not in result.tensors
            ):
                data = _opened(folder / file)
            case _:
                raise FormatError(
                    f"entry {number} of {folder / MANIFEST} needs a unique name, a shape, a known dtype and {file}"
                )
        if kind == "vec4":
            from graphopt.weights.formats.channel_blocks import block_shape, from_blocks

            shape = checked_shape(name, shape)
            tensor = from_blocks(plain_tensor(file, block_shape(name, shape), dtype, data), shape)
        else:
            tensor = plain_tensor(file, shape, dtype, data)
        is_nhwc = entry.get("layout") == "nhwc"
        result.tensors[unique_name(name, result.tensors)] = replace(tensor, layout="nhwc") if is_nhwc else tensor
        result.files.append(data.source)
    result.layers = _paired(result.tensors, layers)
    return result


def layer_entries(source: TensorSet) -> list[RawFile]:
    """Two entries for each layer. One without a bias gets zeros, or all the later files would change their numbers."""
    entries, made_up = [], set[str]()
    for layer in source.layers:
        weight = source.tensors[layer.weight]
        if layer.bias is None:
            made_up.add(name := unique_name(f"{layer.name}.bias", source.tensors, made_up))
            bias = plain_tensor(name, [layer.outputs], weight.dtype, Zeros(layer.outputs * ITEMSIZES[weight.dtype]))
        else:
            name, bias = layer.bias, source.tensors[layer.bias]
        # Two layers of an ONNX model may share a tensor, and each needs its files.
        for wanted, tensor in ((layer.weight, weight), (name, bias)):
            entries.append(RawFile(wanted, tensor.shape, tensor))
    if made_up:
        source.notes.append(
            f"zeros were written for the layers without a bias: {len(made_up):,} of {len(source.layers):,}"
        )
    return entries


def write(source: TensorSet, destination: Destination) -> list[Path]:
    entries = layer_entries(source)
    in_layers = {entry.name for entry in entries}
    entries += [RawFile(name, tensor.shape, tensor) for name, tensor in source.tensors.items() if name not in in_layers]
    return write_folder(source, "raw", entries, destination)


def write_folder(source: TensorSet, kind: str, entries: list[RawFile], destination: Destination) -> list[Path]:
    listed, names = [], set[str]()
    for number, (name, shape, stored) in enumerate(entries):
        names.add(name := unique_name(name, names))
        item = {"name": name, "file": _file_name(number), "shape": shape, "dtype": stored.dtype}
        item |= {"packed_shape": stored.shape} if kind == "vec4" else {}
        listed.append(json.dumps(item | ({"layout": "nhwc"} if stored.layout == "nhwc" else {})))
    head = f'"version": {VERSION}, "format": "{kind}", "layers": {len(source.layers)}'
    manifest = f'{{{head}, "tensors": [\n  ' + ",\n  ".join(listed) + "\n]}\n"

    folder, files = destination.path, [_file_name(number) for number in range(len(entries))]

    @functools.cache
    def earlier_files() -> set[str]:
        with suppress(GraphoptError):
            return {MANIFEST, *map(_file_name, range(len(_read_manifest(_opened(folder / MANIFEST))[2])))}
        return set()

    def objection(path: Path) -> str | None:
        return None if path.name in earlier_files() else "no export wrote it"

    with folder_for(folder / MANIFEST), destination.files(source, folder / MANIFEST, objection) as write:
        for file, entry in zip(files, entries, strict=True):
            write.write(file, [entry.stored.data], objection)
        write.write(MANIFEST, [Memory(manifest.encode())], objection)
        # A program that reads the folder without the manifest would take these for more layers.
        for number in _numbers_in(folder):
            if number >= len(files):
                write.remove(_file_name(number), objection)
    return [folder / name for name in (*files, MANIFEST)]
