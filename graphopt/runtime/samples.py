"""Samples as users give them, turned into arrays by input name."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from numpy.typing import ArrayLike

from graphopt.errors import OptionError, option
from graphopt.mnn.interface import Port
from graphopt.options import PathLike, Shapes
from graphopt.runtime.images import ImageReader, ImageSamples
from graphopt.runtime.input_arrays import checked_array, refuse_unknown_inputs
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Arrays
from graphopt.runtime.sample_files import is_image, read_arrays, sample_files
from graphopt.text import some_names

Sample = PathLike | Mapping[str, ArrayLike] | ArrayLike
Samples = Sample | Iterable[Sample] | ImageSamples
"""Arrays by input name, one array, an .npz, .npy or image file, a folder of such files, or a list of these."""


class MadeUp(NamedTuple):
    samples: list[Arrays]
    description: str  # such as "made-up pictures"

    def fits(self, shapes: Shapes) -> bool:
        own = ((name, array.shape) for sample in self.samples for name, array in sample.items())
        return all(tuple(shapes.get(name, shape)) == shape for name, shape in own)


class SampleSet:
    """Samples that fit a model's inputs. Files are read anew on each pass, so only one sample is in memory."""

    def __init__(self, samples: Samples, ports: Sequence[Port]) -> None:
        samples = with_images(samples, Preprocessing(), None, {})
        self._ports, self._images = ports, None
        self._items, self.notes = _listed(samples)
        if isinstance(samples, ImageSamples):
            refuse_unknown_inputs(samples.input_shapes, ports)
            self._images = ImageReader(samples, ports)
            if samples.must_vary:
                self._images.refuse_blank([path for _, path in self._items])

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
        for name, item in self._items:
            arrays = self._by_input_name(name, item)
            sample = {port.name: checked_array(arrays[port.name], port, name) for port in self._ports}
            # One input may be empty, as a cache is at first. If all but the single values are, the batch is.
            if {array.size for array in sample.values()} - {1} == {0}:
                raise OptionError(f"{name} is empty: its batch size, or another dimension, is 0")
            yield sample

    def _by_input_name(self, name: str, item: Any) -> Mapping[str, ArrayLike]:
        if isinstance(item, Path):
            item = self._images.read(item) if self._images else read_arrays(item)
        inputs = [port.name for port in self._ports]
        if not isinstance(item, Mapping):
            if len(inputs) == 1:
                return {inputs[0]: item}
            raise OptionError(
                f"{name} is one array, but the model has {len(inputs)} inputs; give each sample as a dict or "
                f"an .npz file, with an array for each of {some_names(inputs, 20)}"
            )
        if missing := [each for each in inputs if each not in item]:
            held = some_names(item, 20) or "nothing"
            raise OptionError(f"{name} lacks the input {some_names(missing, 20)}; it holds {held}")
        return item


def _is_one_sample(value: object) -> bool:
    """Or a folder. Whatever NumPy can ask for an array, such as a PyTorch tensor, counts as one."""
    return isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "__array__")


def _listed(samples: Any) -> tuple[list[tuple[str, Any]], list[str]]:
    """Each sample with its name, as a Path, a mapping or an array. And notes on the files that are left out."""
    if isinstance(samples, ImageSamples):
        samples = samples.paths
    is_list = isinstance(samples, Iterable) and not isinstance(samples, bytes) and not _is_one_sample(samples)
    items: list[tuple[str, Any]] = []
    notes = []
    for number, given in enumerate(samples if is_list else [samples]):
        if not _is_one_sample(given):
            raise OptionError(
                "a sample must be a NumPy array, a mapping of arrays by input name, or a path, "
                f"not {type(given).__name__}"
            )
        if isinstance(given, str | os.PathLike):
            files = sample_files(given)
            items += [(str(file), file) for file in files.used]
            if files.unused:
                notes.append(f"the folder {given} has {files.describe_unused()}")
        else:
            items.append((f"sample {number}", given))
    if not items:
        raise OptionError("the list of samples is empty")
    return items, notes


def are_images(samples: object) -> bool:
    if samples is None:
        return False
    kinds = {isinstance(item, Path) and is_image(item): name for name, item in _listed(samples)[0]}
    if len(kinds) > 1:
        raise OptionError(f"{kinds[True]} is an image, but {kinds[False]} is not; give samples of one kind")
    return True in kinds


def with_images(
    samples: Any, preprocessing: Preprocessing, fit: str | None, input_shapes: Shapes, *, must_vary: bool = True
) -> Samples:
    """The samples with these settings, if they are images that have none yet."""
    if isinstance(samples, SampleSet | ImageSamples):
        return samples
    given: Samples = list(samples) if isinstance(samples, Iterator) else samples
    if are_images(given):
        paths: Any = [given] if _is_one_sample(given) else given
        return ImageSamples(tuple(paths), preprocessing, fit or "stretch", input_shapes, must_vary)
    if preprocessing or fit:
        raise OptionError(f"{image_options()} are for images, and these samples are arrays")
    return given


def image_options() -> str:
    return f"{option('mean')}, {option('std')}, {option('bgr')} and {option('fit')}"
