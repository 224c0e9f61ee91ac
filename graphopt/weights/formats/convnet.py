"""cuda-convnet2 checkpoints, which are Python 2 pickles.

Unpickling calls whatever the file names. Here each name on the allow-list gives a stand-in that only keeps its
arguments, and any other name is refused, so no module is imported and not even NumPy's own code sees the file.
"""

import io
import math
import pickle
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from graphopt.errors import FormatError, UnsupportedError
from graphopt.mnn.values import Array
from graphopt.storage.payload import FileRange
from graphopt.storage.source import SourceFile
from graphopt.weights.arrays import computed
from graphopt.weights.tensors import LazyTensor, TensorSet, layers_by_name, natural_order, plain_tensor, unique_name


class _Inert:
    """Stands for any allowed class or function, and for what calling it would give."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_TRAINER_MODULES = {"options", "python_util.options", "layer"}  # its options and its layer parsers
_ALLOWED = {
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *("numpy.ndarray", "numpy.dtype", "_codecs.encode", "copy_reg._reconstructor", "copyreg._reconstructor"),
    *(f"{module}.{name}" for module in ("__builtin__", "builtins") for name in ("object", "set", "frozenset", "bytes")),
}
_ORDERED_DICTS = {"collections.OrderedDict", "ordereddict.OrderedDict"}


class _Ordered(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        pass


# The Python unpickler, because the C one sizes its memo by a number in the file: one bad byte can cost gigabytes.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if f"{module}.{name}" in _ORDERED_DICTS:
            return _Ordered
        if module in _TRAINER_MODULES or f"{module}.{name}" in _ALLOWED:
            return _Inert
        raise UnsupportedError(
            f"it is a pickle that asks for {module}.{name}, which no cuda-convnet2 checkpoint needs; nothing was run"
        )


def read(source: SourceFile) -> TensorSet:
    stream = io.BytesIO(FileRange(source, 0, source.size).read())
    try:
        root = _Unpickler(stream, encoding="latin-1").load()
    except Exception as error:  # the pickle module promises no particular kind
        if isinstance(error, UnsupportedError) and stream.tell() < source.size:  # or else it was only half a name
            raise
        raise FormatError(f"it is a pickle that is cut short, or damaged near byte {stream.tell():,}") from error
    match root:
        case {"model_state": {"layers": dict(layers)}} if all(
            isinstance(name, str) and isinstance(layer, dict) for name, layer in layers.items()
        ):
            tensors: dict[str, LazyTensor] = {}
        case _:
            raise FormatError("it is a pickle, but not a cuda-convnet2 checkpoint: it has no model_state with layers")
    for name in _in_running_order(layers):
        try:
            arrays = _layer_arrays(layers[name])
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"the weights of its layer '{name}' are damaged: {error}") from error
        for word, array in arrays.items():
            tensors[unique_name(f"{name}.{word}", tensors)] = _tensor(name, array)
    return TensorSet(str(source.path), "cuda-convnet2", tensors, layers_by_name(tensors), [source])


def _tensor(name: str, array: Array) -> LazyTensor:
    dtype = array.dtype.name
    return plain_tensor(name, array.shape, dtype, computed(array.shape, dtype, lambda: array.astype(dtype, copy=False)))


def _in_running_order(layers: dict[str, Any]) -> list[str]:
    """A Python 2 dict has no order, but each layer names its inputs."""
    names = sorted(layers, key=natural_order)
    with suppress(CycleError, TypeError):
        inputs = {name: [other for other in layers[name].get("inputs", ()) if other in layers] for name in names}
        return list(TopologicalSorter(inputs).static_order())
    return names


def _layer_arrays(layer: dict[str, Any]) -> dict[str, Array]:
    """The outputs are the last axis in the checkpoint, and the first in what this returns."""
    arrays, matrices = {}, layer.get("weights", [])
    for index, stored in enumerate(matrices):
        matrix = _array(stored).T
        if layer.get("type") == "conv" and "filterSize" in layer:
            side = layer["filterSize"][index]
            matrix = matrix.reshape(len(matrix), -1, side, side)
        arrays["weight" if len(matrices) == 1 else f"weight.{index}"] = matrix
    if "biases" in layer:
        arrays["bias"] = _array(layer["biases"]).ravel()
    return arrays


def _array(stored: Any) -> Array:
    match stored:
        case _Inert(state=(_, tuple(shape), _Inert(arguments=("f2" | "f4" | "f8" as code, *_)) as kind, fortran, data)):
            # Python 3 spells bytes as a call on text.
            data = data.arguments[0] if isinstance(data, _Inert) else data
            dtype = np.dtype((">" if kind.state[1] == ">" else "<") + code)
            values = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
            if all(type(size) is int for size in shape) and values.size == math.prod(shape):
                return values.reshape(shape, order="F" if fortran else "C")
    raise ValueError("one of them is not a whole array of floats")
