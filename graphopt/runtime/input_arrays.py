"""Arrays for a model's inputs: check those that the user gives, or draw random ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphopt.errors import OptionError, option
from graphopt.mnn.interface import Port
from graphopt.options import Shapes
from graphopt.text import some_names

# Divides by the 32 that detectors halve down to, and is a plausible sentence too.
_DYNAMIC_DIMENSION = 64
_MAX_SEEDED_ELEMENTS = 1 << 28


def checked_array(values: ArrayLike, port: Port, sample: str) -> NDArray[Any]:
    """The values in the input's type. The result may share the caller's memory, so it is read-only."""
    what = f"{sample}: the input '{port.name}'"
    try:
        array = np.asarray(values)
    except ValueError:
        raise OptionError(f"{what} has rows of different lengths") from None
    except (TypeError, RuntimeError) as error:  # from a framework's tensor, such as one on a GPU
        raise OptionError(f"{what} cannot be turned into a NumPy array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise OptionError(f"{what} holds {array.dtype}, not numbers")
    if port.dims and array.size == 1:
        array = array.reshape([1] * len(port.dims))
    if port.dims:
        _refuse_other_shape(array.shape, port.dims, what)
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype, order="C", copy=False).view()
    if converted.dtype != array.dtype:
        lost = np.isfinite(array) & ~np.isfinite(converted) if converted.dtype.kind == "f" else converted != array
        if lost.any():
            raise OptionError(f"{what} holds {array[lost].flat[0]}, which its type, {port.dtype}, cannot hold")
    converted.flags.writeable = False
    return converted


def _refuse_other_shape(shape: Sequence[int], declared: Sequence[int], what: str) -> None:
    """MNN can resize even a fixed dimension, so only another rank or another layout is sure to be a mistake."""
    if len(shape) != len(declared):
        advice = "; an array is one sample, so give several as a list, or as one file each"
        raise OptionError(
            f"{what} has the shape {list(shape)}, but the model takes {list(declared)}"
            + (advice if len(shape) == len(declared) + 1 else "")
        )
    if len(shape) != 4:
        return
    for ours, theirs, found, wanted in (1, 3, "NHWC", "NCHW"), (3, 1, "NCHW", "NHWC"):
        has_channels_at_other_end = shape[theirs] == declared[ours] != shape[ours]
        if declared[ours] in (1, 3, 4) and has_channels_at_other_end and declared[theirs] != shape[theirs]:
            raise OptionError(
                f"{what} has the shape {list(shape)}, which looks like {found}, "
                f"but the model takes {list(declared)}, which is {wanted}; transpose it"
            )


def refuse_unknown_inputs(shapes: Shapes, ports: Sequence[Port]) -> None:
    declared, keyword = {port.name: port.dims for port in ports}, option("input_shapes")
    for name, shape in shapes.items():
        if name not in declared:
            raise OptionError(f"{keyword} names '{name}', but the model's inputs are {some_names(declared, 20)}")
        if any(not 0 < size < 2**31 for size in shape) or len(shape) != len(declared[name] or shape):
            raise OptionError(f"{keyword} gives '{name}' {list(shape)}, but it takes {list(declared[name] or [])}")


def shape_to_fill(port: Port, shapes: Shapes) -> tuple[int, ...]:
    """The shape of made-up values for an input: the given one, or else a guess."""
    guess = [size if size > 0 else _DYNAMIC_DIMENSION if axis else 1 for axis, size in enumerate(port.dims or ())]
    shape = tuple(shapes.get(port.name, guess))
    if math.prod(shape) > _MAX_SEEDED_ELEMENTS:
        raise OptionError(f"the input '{port.name}' would be too large at {list(shape)}; pass {option('input_shapes')}")
    return shape


def seeded_sample(ports: Sequence[Port], shapes: Shapes, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Normal floats. Integers are valid rows where they index an embedding table, and otherwise ones, as in a mask."""
    refuse_unknown_inputs(shapes, ports)
    random, sample = np.random.default_rng(seed), {}
    for port in ports:
        shape = shape_to_fill(port, shapes)
        values: ArrayLike
        if port.dtype == "float32":
            values = random.standard_normal(shape, np.float32)
        elif port.dtype == "int32":
            values = random.integers(0, port.table_rows, shape) if port.table_rows else np.ones(shape)
        else:
            values = random.integers(0, 256 if port.dtype == "uint8" else 128, shape)
        sample[port.name] = np.asarray(values, port.dtype)
    return sample
