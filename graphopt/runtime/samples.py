"""Inputs to run a model on: read from .npz files, or drawn from a seed."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphopt.errors import FormatError, OptionError, file_errors
from graphopt.mnn.interface import Port
from graphopt.runtime.process import Arrays

Samples = str | os.PathLike[str] | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]
"""An .npz file keyed by input name, a folder of them, or the same as one mapping or a list of mappings."""

# Divides by the 32 that detectors halve down to, and is a plausible sentence too.
_OPEN_DIMENSION = 64
_MAX_SEEDED_ELEMENTS = 1 << 28


class SampleSet:
    """Samples that fit a model's inputs. Files are read anew on each pass, so only one sample is in memory."""

    def __init__(self, samples: Samples, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._items: Sequence[Path | Mapping[str, ArrayLike]]
        if isinstance(samples, str | os.PathLike):
            path = Path(samples)
            with file_errors("read", path):
                self._items = sorted(filter(_is_sample, path.iterdir())) if path.is_dir() else [path]
            if not self._items:
                raise OptionError(f"the folder {path} holds no .npz files")
        else:
            self._items = [samples] if isinstance(samples, Mapping) else samples
            if not self._items:
                raise OptionError("the list of samples is empty")

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Arrays]:
        for number, item in enumerate(self._items):
            name, arrays = (str(item), _read_npz(item)) if isinstance(item, Path) else (f"sample {number}", item)
            if missing := [port.name for port in self._ports if port.name not in arrays]:
                raise OptionError(f"{name} lacks the input {_quoted(missing)}; it holds {_quoted(arrays) or 'nothing'}")
            yield {port.name: _fitted(np.asarray(arrays[port.name]), port, name) for port in self._ports}


def _is_sample(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.name.startswith(".")  # macOS leaves ._NAME files


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _read_npz(path: Path) -> Arrays:
    with file_errors("read", path), path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return dict(archive)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FormatError(
                f"{path} is not an .npz file of plain arrays ({error}); write it with numpy.savez(path, NAME=array)"
            ) from error


def _fitted(array: NDArray[Any], port: Port, sample: str) -> NDArray[Any]:
    what = f"{sample}: the input '{port.name}'"
    if array.dtype.kind not in "biuf":
        raise OptionError(f"{what} holds {array.dtype}, not numbers")
    if port.dims and array.ndim != len(port.dims) and array.size != 1:
        raise OptionError(f"{what} has the shape {list(array.shape)}, but the model takes {list(port.dims)}")
    with np.errstate(all="ignore"):
        fitted = array.astype(port.dtype)
    lost = np.isfinite(array) & ~np.isfinite(fitted) if fitted.dtype.kind == "f" else fitted != array
    if lost.any():
        raise OptionError(f"{what} holds {array[lost].flat[0]}, which its type, {port.dtype}, cannot")
    return fitted.reshape([1] * len(port.dims)) if port.dims and array.size == 1 else fitted


def refuse_unknown_inputs(shapes: Mapping[str, Sequence[int]], ports: Sequence[Port]) -> None:
    declared = {port.name: port.dims for port in ports}
    for name, shape in shapes.items():
        if name not in declared:
            raise OptionError(f"--input-shape names '{name}', but the model's inputs are {_quoted(declared)}")
        if any(not 0 < size < 2**31 for size in shape) or len(shape) != len(declared[name] or shape):
            raise OptionError(f"--input-shape gives '{name}' {list(shape)}, but it takes {list(declared[name] or [])}")


def seeded_sample(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]], seed: int = 0) -> Arrays:
    """Normal floats. Integers are valid rows where they index a table, and otherwise ones, as a mask would be."""
    refuse_unknown_inputs(shapes, ports)
    random, sample = np.random.default_rng(seed), {}
    for port in ports:
        guess = [size if size > 0 else _OPEN_DIMENSION if axis else 1 for axis, size in enumerate(port.dims or ())]
        shape = tuple(shapes.get(port.name, guess))
        if math.prod(shape) > _MAX_SEEDED_ELEMENTS:
            raise OptionError(f"the input '{port.name}' would be too large at {list(shape)}; pass --input-shape")
        values: ArrayLike
        if port.dtype == "float32":
            values = random.standard_normal(shape, np.float32)
        elif port.dtype == "int32":
            values = random.integers(0, port.table_rows, shape) if port.table_rows else np.ones(shape)
        else:
            values = random.integers(0, 128, shape)
        sample[port.name] = np.asarray(values, port.dtype)
    return sample
