"""Put a set of tensors into a model. Every name and shape is checked before any value is read."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphopt.errors import OptionError, UnsupportedError, naming, option
from graphopt.mnn.document import Document
from graphopt.mnn.tables import Blob, OpType
from graphopt.mnn.values import Array
from graphopt.storage.stream import Progress
from graphopt.text import some_names
from graphopt.weights.arrays import array_of, in_layout, transposed
from graphopt.weights.formats import mnn
from graphopt.weights.map_file import ImportMap, MapEntry
from graphopt.weights.model_weights import assign, fits, suggestion
from graphopt.weights.reports import Filled
from graphopt.weights.slots import Slot, find_slots
from graphopt.weights.tensors import LazyTensor, Shape, TensorSet


class Imported(NamedTuple):
    matched_by: str
    filled: list[Filled]
    not_filled: list[str]
    not_used: list[str]
    notes: list[str]


def import_tensors(document: Document, source: TensorSet, entries: ImportMap, progress: Progress | None) -> Imported:
    model, slots = mnn.read(document), find_slots(document).by_name
    for name, entry in entries.items():
        _require(model, name)
        for wanted in entry.sources if entry else ():
            _require(source, wanted)
    # A manifest that was written from this very model knows better than the order does.
    by_order = source.format in ("raw", "vec4") and any(layer.weight not in model.tensors for layer in source.layers)
    matched = _by_order(model, source, entries) if by_order else _by_name(model, source)
    plan = {name: entry for name in model.tensors if (entry := entries.get(name, matched.get(name)))}
    if not plan:
        raise OptionError(
            f"nothing in {source.name} ({some_names(source.tensors) or 'none'}) matches a tensor of {model.name} "
            f"({some_names(model.tensors) or 'none'}); pair them with {option('map')}"
        )
    makers = {name: _Fitter(model, source, name, slots[name]).maker(entry) for name, entry in plan.items()}

    filled = []
    for done, (name, make) in enumerate(makers.items(), 1):
        values = make()
        with naming(model.name):
            changed = assign(document, name, slots[name], values)
        del values  # or two tensors would be in memory at once
        filled.append(Filled(name, plan[name].sources, model.tensors[name].encoding, changed))
        if progress:
            progress("Importing tensors", done, len(makers))

    used = {name for item in filled for name in item.sources}
    # Integer constants are mostly shapes and axes, which nobody misses, so they come last.
    not_filled = [name for name in model.tensors if name not in plan]
    not_filled.sort(key=lambda name: not model.tensors[name].is_float)
    not_filled += [item.name for item in model.left_out]
    not_used = [name for name in source.tensors if name not in used] + [item.name for item in source.left_out]
    notes = [*source.notes, *(f"'{item.name}' cannot be read: {item.reason}" for item in source.left_out[:1])]
    if integers := [item.name for item in filled if item.changed and item.encoding == "int32"]:
        notes.append(f"int32 tensors often hold shapes and axes, and these have changed: {some_names(integers)}")
    return Imported("order" if by_order else "name", filled, not_filled, not_used, notes)


def _require(tensors: TensorSet, name: str) -> None:
    if name not in tensors.tensors:
        for item in tensors.left_out:
            if item.name in (name, tensors.owner(name)):
                raise UnsupportedError(f"the map names '{name}' of {tensors.name}, but {item.reason}")
        raise OptionError(f"the map names '{name}', which {tensors.name} lacks{suggestion(name, tensors.tensors)}")


def _by_name(model: TensorSet, source: TensorSet) -> dict[str, MapEntry]:
    return {name: MapEntry([name]) for name in model.tensors if name in source.tensors}


def _by_order(model: TensorSet, source: TensorSet, entries: ImportMap) -> dict[str, MapEntry]:
    """Pair the layers one by one. A map takes tensors out of their pairs, and moves no others."""
    taken = {name for entry in entries.values() if entry for name in entry.sources}
    return {
        target: MapEntry([name])
        for ours, theirs in zip(model.layers, source.layers, strict=False)
        for target, name in ((ours.weight, theirs.weight), (ours.bias, theirs.bias))
        if target and name and name not in taken
    }


class _Fitter:
    """Checks that an entry fills one tensor of the model exactly, and says how to get its values."""

    def __init__(self, model: TensorSet, source: TensorSet, name: str, slot: Slot) -> None:
        self._source = source
        self._slot = slot
        self._shape = model.tensors[name].shape
        self._target = f"'{name}' {list(self._shape)} of {model.name}"

    def maker(self, entry: MapEntry) -> Callable[[], Array]:
        if entry.values is not None:
            return self._literal(entry.values)
        parts = [self._part(name, entry) for name in entry.sources]
        axis = self._joining_axis(parts, entry)
        if len(parts) == 1:
            return lambda: array_of(parts[0]).reshape(self._shape)
        return lambda: np.concatenate([array_of(part) for part in parts], axis).reshape(self._shape)

    def _literal(self, values: Array) -> Callable[[], Array]:
        if values.ndim == 0:
            return lambda: np.full(self._shape, values)
        if not fits(values.shape, self._shape) and values.shape != (math.prod(self._shape),):
            raise OptionError(f"the map's values, {list(values.shape)}, do not fit {self._target}")
        return lambda: values.reshape(self._shape)

    def _part(self, name: str, entry: MapEntry) -> LazyTensor:
        tensor = in_layout(self._source.tensors[name], "nchw")
        what = f"'{name}' {list(tensor.shape)} of {self._source.name}"
        if entry.reshape is not None:
            known = math.prod(size for size in entry.reshape if size != -1)
            shape = tuple(tensor.size // known if size == -1 else size for size in entry.reshape)
            if math.prod(shape) != tensor.size:
                raise OptionError(f"{what} cannot be reshaped to {list(entry.reshape)} for {self._target}")
            tensor = replace(tensor, shape=shape)
        if entry.transpose is False:
            return tensor
        in_order = list(range(len(tensor.shape)))
        axes = in_order[::-1] if entry.transpose is True else entry.transpose
        if sorted(axes) != in_order or len(axes) < 2:
            hint = "; give its shape with reshape" if len(in_order) == 1 else ""
            raise OptionError(f"{what} cannot be transposed by {list(axes)} for {self._target}{hint}")
        return transposed(tensor, axes)

    def _joining_axis(self, parts: list[LazyTensor], entry: MapEntry) -> int:
        shapes, size = [part.shape for part in parts], math.prod(self._shape)
        op = self._slot.record.op
        inputs_first = self._slot.field == "weight" and op.type in (OpType.Deconvolution, OpType.ConvTranspose3D)
        # A raw file has no shape. Whole rows of the target, laid end to end, are joined along its first axis.
        if self._source.format == "raw" and entry.reshape is None and all(len(shape) == 1 for shape in shapes):
            row = size // self._shape[0] if self._shape and self._shape[0] else 1
            are_rows = len(parts) == 1 or (not inputs_first and all(part.size % row == 0 for part in parts))
            if are_rows and sum(part.size for part in parts) == size:
                return 0
        elif len(parts) == 1 and fits(shapes[0], self._shape):
            return 0
        # A constant does not say which of its axes is the output, but only one can give its shape.
        axes = range(len(shapes[0])) if isinstance(op.main, Blob) else [int(inputs_first)]
        for axis in axes:
            if (joined := _joined(shapes, axis)) and fits(joined, self._shape):
                return axis
        given = " + ".join(f"'{name}' {list(shape)}" for name, shape in zip(entry.sources, shapes, strict=True))
        if len(parts) > 1:
            total = sum(part.size for part in parts)
            raise OptionError(
                f"{given} of {self._source.name}, joined along the output axis, do not fill {self._target}: "
                + (f"they have {total:,} values, not {size:,}" if total != size else "their shapes do not fit")
            )
        hint = "; a map can transpose or reshape it" if parts[0].size == size else ""
        raise OptionError(f"{given} of {self._source.name} does not fit {self._target}{hint}")


def _joined(shapes: list[Shape], axis: int) -> Shape | None:
    if any(len(shape) <= axis for shape in shapes) or len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        return None
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
