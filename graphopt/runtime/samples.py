"""Inputs to run a model on: read from .npz files or pictures, or drawn from a seed."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphopt.errors import FormatError, OptionError, file_errors, path_of
from graphopt.mnn.interface import Port
from graphopt.runtime.images import ImageReader, ImageSamples
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Arrays
from graphopt.runtime.sample_files import SampleFiles, sample_files

Samples = str | os.PathLike[str] | ImageSamples | Mapping[str, ArrayLike] | Iterable[Mapping[str, ArrayLike]]
"""An .npz file keyed by input name, a picture, a folder of either, or the same as one mapping or several."""

# Divides by the 32 that detectors halve down to, and is a plausible sentence too.
_OPEN_DIMENSION = 64
_MAX_SEEDED_ELEMENTS = 1 << 28


class SampleSet:
    """Samples that fit a model's inputs. Files are read anew on each pass, so only one sample is in memory."""

    def __init__(self, samples: Samples, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._items: Sequence[tuple[str, Callable[[], Mapping[str, ArrayLike]]]]
        self.notes: list[str] = []
        samples = with_images(samples, Preprocessing(), None, {})
        if isinstance(samples, ImageSamples):
            refuse_unknown_inputs(samples.input_shapes, ports)
            reader = ImageReader(samples, ports)
            files = self._files_in(Path(samples.path))
            reader.refuse_blank(files)
            self._items = [(str(file), partial(reader.sample, file)) for file in files]
        elif isinstance(samples, str | os.PathLike):
            self._items = [(str(file), partial(_read_npz, file)) for file in self._files_in(Path(samples))]
        else:
            self._items = [(f"sample {at}", partial(dict, item)) for at, item in enumerate(_mappings(samples))]

    def _files_in(self, path: Path) -> list[Path]:
        files = _usable_files(path)
        if files.unused:
            self.notes.append(f"the folder of samples has {files.describe_unused()}")
        return files.used

    def refuse_one_value(self) -> None:
        """For calibration, which learns nothing from samples that never vary."""
        values: dict[str, set[float]] = {port.name: set() for port in self._ports}
        for sample in self:
            for name, array in sample.items():
                values[name].update((array.min(), array.max()) if array.size else ())
            if any(len(seen) > 1 for seen in values.values()):
                return
        held = ", ".join(f"'{name}' is all {value:g}" for name, seen in values.items() for value in seen)
        raise OptionError(
            f"the calibration samples never vary ({held}); give inputs like those that the model will see"
        )

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._items]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, part: slice) -> Self:
        chosen = copy.copy(self)
        chosen._items = self._items[part]
        return chosen

    def __iter__(self) -> Iterator[Arrays]:
        for name, read in self._items:
            arrays = read()
            if missing := [port.name for port in self._ports if port.name not in arrays]:
                raise OptionError(f"{name} lacks the input {_quoted(missing)}; it holds {_quoted(arrays) or 'nothing'}")
            sample = {port.name: _fitted(arrays[port.name], port, name) for port in self._ports}
            # One input may be empty, as a cache is at first. If all but the single values are, the batch is.
            if {array.size for array in sample.values()} - {1} == {0}:
                raise OptionError(f"{name} is empty: it has a batch, or another length, of 0")
            yield sample


def are_images(samples: object) -> bool:
    if not isinstance(samples, str | os.PathLike):
        return isinstance(samples, ImageSamples)
    return sample_files(path_of(samples, "the path of the samples")).are_images


def with_images(
    samples: Samples, preprocessing: Preprocessing, fit: str | None, input_shapes: Mapping[str, Sequence[int]]
) -> Samples:
    """The samples with these settings, if they are pictures that have none yet."""
    if isinstance(samples, str | os.PathLike) and are_images(samples):
        return ImageSamples(samples, preprocessing, fit or "stretch", input_shapes)
    if (preprocessing or fit) and not isinstance(samples, ImageSamples):
        if isinstance(samples, str | os.PathLike):
            _usable_files(Path(samples))  # a folder with no samples at all is the fault to tell
        raise OptionError("--mean, --std, --bgr and --fit are for pictures, and these samples are arrays")
    return samples


def _usable_files(path: Path) -> SampleFiles:
    files = sample_files(path)
    if not files.used:
        others = f", only {files.describe_unused()}" if files.unused else ""
        raise OptionError(f"the folder {path} holds no .npz files and no images that can be read{others}")
    return files


def _mappings(samples: object) -> list[Mapping[str, ArrayLike]]:
    items: list[Any] = [samples] if isinstance(samples, Mapping) or not isinstance(samples, Iterable) else list(samples)
    if not items:
        raise OptionError("the list of samples is empty")
    for item in items:
        if not isinstance(item, Mapping):
            raise OptionError(f"a sample is a mapping of arrays by input name, not {type(item).__name__}")
    return items


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _read_npz(path: Path) -> Arrays:
    with file_errors("read", path), path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                return dict(archive)
        except Exception as error:  # zip, its compressors and NumPy each have their own; a false header, MemoryError
            raise FormatError(
                f"{path} is not an .npz file of plain arrays ({error}); write it with numpy.savez(path, NAME=array)"
            ) from error


def _fitted(values: ArrayLike, port: Port, sample: str) -> NDArray[Any]:
    what = f"{sample}: the input '{port.name}'"
    try:
        array = np.asarray(values)
    except ValueError:
        raise OptionError(f"{what} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise OptionError(f"{what} holds {array.dtype}, not numbers")
    if port.dims and array.ndim != len(port.dims) and array.size != 1:
        raise OptionError(f"{what} has the shape {list(array.shape)}, but the model takes {list(port.dims)}")
    if port.dims and (layouts := _mistaken_layout(array.shape, port.dims)):
        raise OptionError(
            f"{what} has the shape {list(array.shape)}, which looks like {layouts[0]}, "
            f"but the model takes {list(port.dims)}, which is {layouts[1]}; transpose it"
        )
    with np.errstate(all="ignore"):
        fitted = array.astype(port.dtype, order="C")
    lost = np.isfinite(array) & ~np.isfinite(fitted) if fitted.dtype.kind == "f" else fitted != array
    if lost.any():
        raise OptionError(f"{what} holds {array[lost].flat[0]}, which its type, {port.dtype}, cannot")
    return fitted.reshape([1] * len(port.dims)) if port.dims and array.size == 1 else fitted


def _mistaken_layout(shape: Sequence[int], declared: Sequence[int]) -> tuple[str, str] | None:
    """The sample's layout and the model's, if the sample has the channels of a picture at the other end."""
    for ours, theirs, layouts in ((1, 3, ("NHWC", "NCHW")), (3, 1, ("NCHW", "NHWC"))) if len(shape) == 4 else ():
        if (
            declared[ours] in (1, 3, 4)
            and shape[theirs] == declared[ours] != shape[ours]
            and declared[theirs] != shape[theirs]
        ):
            return layouts
    return None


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
            values = random.integers(0, 256 if port.dtype == "uint8" else 128, shape)
        sample[port.name] = np.asarray(values, port.dtype)
    return sample
