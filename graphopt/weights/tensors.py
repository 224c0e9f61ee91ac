"""A named set of tensors. Nothing here needs numpy, so a plain copy is spared the time that it takes to import."""

import json
import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from graphopt.errors import FormatError
from graphopt.mnn.document import Document
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import Chunk, Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.reports import LeftOut, ProgramPort

Shape = tuple[int, ...]

# How PyTorch and Paddle end the names of a layer's weights and of its bias.
_PAIRED_ENDINGS = {"weight": "bias", ".w_0": ".b_0", "_weights": "_offset"}


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    dtype: str
    data: Payload  # row-major and little-endian; each chunk is a whole number of elements
    encoding: str  # how the source stores it
    stored_bytes: int
    # "nhwc" if an export moved the channels last, "fixed" if its axes are not ours to move.
    layout: Literal["nchw", "nhwc", "fixed"] = "nchw"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class Widened(Payload):
    """Floats of 16 bits, read as float32."""

    def __init__(self, halves: Payload, dtype: str) -> None:
        self._halves, self._dtype, self.nbytes = halves, dtype, halves.nbytes // 2 * 4

    def chunks(self) -> Iterator[Chunk]:
        from graphopt.mnn.values import stored_values  # which imports numpy

        return (chunk.view("uint8").data for chunk in stored_values(self._halves, self._dtype).chunks())

    def slice(self, start: int, nbytes: int) -> Payload:
        return Widened(self._halves.slice(start // 2, nbytes // 2), self._dtype)


class WeightAndBias(NamedTuple):
    """The names of the two tensors of a convolution or a dense layer."""

    name: str
    weight: str
    bias: str | None
    outputs: int
    special_case: str | None = None  # what sets it apart from a plain convolution, as in "it is grouped"


@dataclass
class TensorSet:
    name: str  # for messages
    format: str
    tensors: dict[str, LazyTensor]
    layers: list[WeightAndBias]  # in the order in which they run, if the source says
    files: list[SourceFile]
    owners: dict[str, str] = field(default_factory=dict)  # the op that holds each tensor, where there are ops
    inputs: list[ProgramPort] = field(default_factory=list)
    outputs: list[ProgramPort] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    document: Document | None = None

    def owner(self, name: str) -> str:
        return self.owners.get(name) or name.rpartition(".")[0] or name

    def needed_paths(self) -> list[Path]:
        paths = [file.path for file in self.files]
        if self.document and self.document.companions:
            paths += self.document.companions.paths()
        return paths


def plain_tensor(name: str, shape: Any, dtype: str, data: Payload) -> LazyTensor:
    """A tensor that is stored just as it is. Raises FormatError unless the shape and the bytes agree."""
    expected = ITEMSIZES[dtype] * math.prod(checked_shape(name, shape))
    if data.nbytes != expected:
        raise FormatError(
            f"'{name}' has {data.nbytes:,} bytes, but its shape {list(shape)} takes {expected:,} in {dtype}"
        )
    return LazyTensor(tuple(shape), dtype, data, dtype, data.nbytes)


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def unique_name(wanted: str, *taken: Container[str]) -> str:
    """`wanted`, or else `wanted#2` and so on. Bytes that were not UTF-8 are escaped, so any format can hold it."""
    name = base = wanted.encode("utf-8", "backslashreplace").decode()
    number = 1
    while any(name in names for names in taken):
        number += 1
        name = f"{base}#{number}"
    return name


def natural_order(name: str) -> list[str]:
    """A sort key that puts `layer2` before `layer10`."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


def layers_by_name(tensors: dict[str, LazyTensor]) -> list[WeightAndBias]:
    """Without a graph, a layer is a four-dimensional tensor, or a PyTorch matrix that has a bias."""
    layers = []
    for name, tensor in tensors.items():
        ending = next((ending for ending in _PAIRED_ENDINGS if name.endswith(ending)), "")
        stem = name.removesuffix(ending)
        bias = stem + _PAIRED_ENDINGS[ending] if ending and stem + _PAIRED_ENDINGS[ending] in tensors else None
        rank = len(tensor.shape)
        if tensor.is_float and (rank == 4 or (rank in (2, 3) and bias and ending == "weight")):
            outputs = tensors[bias].size if bias else tensor.shape[0]
            special_case = None if outputs == tensor.shape[0] else "its bias does not match its first axis"
            layers.append(WeightAndBias(stem.rstrip(".") or name, name, bias, outputs, special_case))
    return layers


def parse_json(data: bytes, what: str) -> Any:
    """A key that comes twice is an error, since the second would hide the first."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise FormatError(f"{what} has the key '{key}' twice")
            result[key] = value
        return result

    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from error
