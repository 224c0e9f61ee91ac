"""NumPy's .npz: a zip archive with an .npy file for each array."""

import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from graphopt.errors import FormatError, UnsupportedError
from graphopt.storage.elements import ITEMSIZES, checked_shape
from graphopt.storage.payload import Chunk, Computed
from graphopt.storage.source import CHUNK, SourceFile
from graphopt.weights.arrays import bytes_of, converted, transposed
from graphopt.weights.destination import Destination
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import LazyTensor, TensorSet, layers_by_name, unique_name

# What a tool that unpacks the archive would take for a way out of its folder, or what a zip name cannot hold.
_PATH_LIKE = re.compile(r"(?<![^/])\.\.(?=/)|^/(?=/)|(?<=^[A-Za-z]):|[\\\x00]")
_MAX_NAME_BYTES = 10_000  # a zip entry has room for 65,535, and its comment may spell each in six
_PERMISSIONS = 0o644 << 16
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, ValueError, EOFError, RuntimeError, SyntaxError)


@contextmanager
def _reading(source: SourceFile) -> Iterator[Any]:
    with source.opened() as file:
        try:
            yield file
        except _DAMAGE as error:
            fault = FormatError(f"not an .npz file, or one that is cut short or damaged: {error}")
            raise fault.naming(source.path) from error


def read(source: SourceFile) -> TensorSet:
    tensors: dict[str, LazyTensor] = {}
    left_out = []
    with _reading(source) as file:
        archive = zipfile.ZipFile(file)
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            raise UnsupportedError("it is a PyTorch checkpoint; save its state_dict with safetensors.torch.save_file")
        for entry in archive.infolist():
            remarks = _remarks(entry)
            name = unique_name(str(remarks.get("name", entry.filename.removesuffix(".npy"))), tensors)
            if entry.filename.endswith(".npy") and (tensor := _tensor(source, archive, entry, name)):
                tensors[name] = tensor
            elif not entry.filename.endswith("/"):
                left_out.append(LeftOut(name, "it is not an array of real numbers"))
    return TensorSet(str(source.path), "npz", tensors, layers_by_name(tensors), [source], left_out=left_out)


def _remarks(entry: zipfile.ZipInfo) -> dict[str, Any]:
    """What `write` could not say in the entry's name."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return dict(json.loads(entry.comment)["graphopt"])
    return {}


def _tensor(source: SourceFile, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str) -> LazyTensor | None:
    with archive.open(entry) as member:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        dims, is_fortran, dtype = read_header(member)
        start = member.tell()
    if dtype.name not in ITEMSIZES:
        return None
    shape = checked_shape(name, dims)
    nbytes = math.prod(shape) * dtype.itemsize
    if entry.file_size - start != nbytes:
        raise FormatError(f"'{name}' has {entry.file_size - start:,} bytes, but {list(shape)} takes {nbytes:,}")

    def chunks() -> Iterator[Chunk]:
        with _reading(source), archive.open(entry) as member:
            member.read(start)
            for at in range(0, nbytes, CHUNK):
                count = min(CHUNK, nbytes - at) // dtype.itemsize
                yield bytes_of(np.frombuffer(member.read(CHUNK), dtype, count).astype(dtype.name, copy=False))

    data = Computed(nbytes, chunks)
    layout: Any = "nhwc" if _remarks(entry).get("layout") == "nhwc" else "nchw"
    tensor = LazyTensor(shape[::-1] if is_fortran else shape, dtype.name, data, dtype.name, entry.compress_size, layout)
    return transposed(tensor, range(len(shape))[::-1]) if is_fortran else tensor


def _objection(path: Path) -> str | None:
    """Ours have no date, unlike a zip tool's, and let everyone read each entry, unlike NumPy's."""
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
        ours = zipfile.ZipInfo().date_time, _PERMISSIONS
        if all(e.filename.endswith(".npy") and (e.date_time, e.external_attr) == ours for e in archive.infolist()):
            return None
    return "it is not an .npz file that graphopt exported"


def write(source: TensorSet, destination: Destination) -> list[Path]:
    path, progress = destination.path, destination.progress
    keys: set[str] = set()
    done, total = 0, sum(tensor.size for tensor in source.tensors.values())
    with destination.open(source, _objection) as file, zipfile.ZipFile(file, "w") as archive:
        for name, tensor in source.tensors.items():
            if len(name.encode()) > _MAX_NAME_BYTES:
                raise UnsupportedError(f"{source.name}: the name '{name[:40]}...' is too long for an .npz file")
            key = _PATH_LIKE.sub(lambda found: "_" * len(found[0]), name)
            remarks = {"layout": "nhwc"} if tensor.layout == "nhwc" else {}
            if key != name:
                keys.add(key := unique_name(key, source.tensors, keys))
                remarks["name"] = name
                source.notes.append(f"'{name}' looks like a path, so its key is '{key}'")
            entry = zipfile.ZipInfo(key + ".npy")
            entry.external_attr = _PERMISSIONS
            entry.comment = json.dumps({"graphopt": remarks}).encode() if remarks else b""
            tensor = converted(tensor, "float32", name) if tensor.dtype == "bfloat16" else tensor
            with archive.open(entry, "w", force_zip64=True) as member:
                header = {"descr": np.dtype(tensor.dtype).str, "fortran_order": False, "shape": tensor.shape}
                npy.write_array_header_1_0(member, header)
                for chunk in tensor.data.chunks():
                    done += member.write(chunk) // ITEMSIZES[tensor.dtype]
                    if progress:
                        progress(f"Writing {path.name}", done, total)
    return [path]
