"""Write a set of tensors in a chosen format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.errors import OptionError, UnsupportedError, file_errors, option
from graphopt.storage.stream import Progress
from graphopt.weights.destination import Destination
from graphopt.weights.formats import raw, safetensors
from graphopt.weights.reports import ExportReport
from graphopt.weights.selection import select
from graphopt.weights.tensors import LazyTensor, TensorSet

FORMATS = ("safetensors", "npz", "raw", "vec4", "neon")
LAYOUTS = ("nchw", "nhwc")
DTYPES = ("float32", "float16", "bfloat16", "float64")
_ENDINGS = {".safetensors": "safetensors", ".npz": "npz", ".txt": "neon", ".neon": "neon", ".vec4": "vec4", "": "raw"}


def format_of(output: Path) -> str:
    ending = output.suffix.lower()
    if ending not in _ENDINGS and not output.is_dir():
        raise OptionError(
            f"the extension of {output} names no format; set {option('format')} to one of {', '.join(FORMATS)}"
        )
    return _ENDINGS.get(ending, "raw")


@dataclass(frozen=True)
class Export:
    """The settings of an export, which are checked before the source is opened."""

    output: Path
    format: str
    layers: Sequence[str]
    layout: str
    dtype: str | None
    activations: Mapping[str, str]
    force: bool

    def __post_init__(self) -> None:
        if self.layout == "nhwc" and self.format in ("vec4", "neon"):
            raise OptionError(f"{self.format} has a layout of its own, so {option('layout')} does not apply")
        lacking = {"neon": ("float16", "bfloat16", "float64"), "npz": ("bfloat16",)}
        if self.dtype in lacking.get(self.format, ()):
            raise OptionError(f"{self.format} cannot hold {self.dtype}")
        if self.activations and self.format != "neon":
            raise OptionError(f"{option('activations')} applies only to the neon format")

    def run(self, source: TensorSet, progress: Progress | None) -> ExportReport:
        if self.layers:
            select(source, self.layers, whole_layers=self.format not in ("safetensors", "npz"))
        if source.left_out and (self.format == "neon" or not source.tensors):
            first = source.left_out[0]
            raise UnsupportedError(f"{source.name}: '{first.name}' cannot be read: {first.reason}")
        if not source.tensors:
            raise UnsupportedError(f"{source.name} holds no tensors")
        source.tensors = {name: self._prepared(source, name) for name in source.tensors}
        with file_errors("write", self.output):
            nbytes = sum(path.stat().st_size for path in self._write(source, progress))
        names = list(source.tensors)
        return ExportReport(source.name, str(self.output), self.format, names, nbytes, source.left_out, source.notes)

    def _prepared(self, source: TensorSet, name: str) -> LazyTensor:
        tensor = source.tensors[name]
        # Whoever reads a headerless file expects float32, unless they have asked for something else.
        dtype = self.dtype or ("float32" if self.format in ("raw", "vec4") else tensor.dtype)
        if tensor.layout not in (self.layout, "fixed"):
            from graphopt.weights.arrays import in_layout

            tensor = in_layout(tensor, self.layout)
        if tensor.is_float and tensor.dtype != dtype:
            from graphopt.weights.arrays import converted, overflows

            # Attention masks hold the lowest float32 there is, and should not stop a model from being halved.
            is_weight = any(name in (layer.weight, layer.bias) for layer in source.layers)
            if not is_weight and dtype != "float64" and overflows(tensor, dtype):
                source.notes.append(f"'{name}' stays {tensor.dtype}: it has values that {dtype} cannot hold")
                return tensor
            tensor = converted(tensor, dtype, f"'{name}' of {source.name}")
        return tensor

    def _write(self, source: TensorSet, progress: Progress | None) -> list[Path]:
        destination = Destination(self.output, self.force, progress)
        # The last three need numpy, which takes as long to import as a large model takes to copy.
        if self.format == "safetensors":
            return safetensors.write(source, destination)
        if self.format == "raw":
            return raw.write(source, destination)
        from graphopt.weights.formats import npz, vec4
        from graphopt.weights.formats.neon import writer as neon

        if self.format == "npz":
            return npz.write(source, destination)
        if self.format == "neon":
            return neon.write(source, destination, self.activations)
        vec4.keep_what_fits(source, chosen=bool(self.layers))
        return vec4.write(source, destination)
