"""`Model.weights`: a model's tensors as a mapping that decodes on reading and encodes on assignment."""

import difflib
from collections.abc import Iterator, Mapping
from unicodedata import normalize

import numpy as np
from numpy.typing import ArrayLike

from graphopt.errors import FormatError, OptionError, UnsupportedError, naming
from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.records import segments
from graphopt.mnn.tables import Blob, Convolution2D
from graphopt.mnn.values import Array, array_values
from graphopt.weights.arrays import array_of, blocks_of, bytes_of, stored_as
from graphopt.weights.slots import Slot, find_slots, tensor_in
from graphopt.weights.tensors import LazyTensor, Shape, squeezed


class _NoSuchTensor(OptionError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it


class ModelWeights(Mapping[str, Array]):
    """Reading gives a new array, so changing that changes nothing until it is assigned."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._found: tuple[int, dict[str, Slot]] | None = None

    @property
    def _document(self) -> Document:
        return self._program.document

    @property
    def _slots(self) -> dict[str, Slot]:
        document = self._document
        if self._found is None or self._found[0] != self._program.revision:
            self._found = self._program.revision, find_slots(document).by_name
        return self._found[1]

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._slots

    def __getitem__(self, name: str) -> Array:
        return array_of(tensor_in(self._slot(name), self._document.name))

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        with naming(self._document.name):
            assign(self._document, name, self._slot(name), as_numbers(values, f"the values for '{name}'"))
        self._program.forget_values()

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._document.name}>"

    def _slot(self, name: str) -> Slot:
        if not isinstance(name, str):
            raise _NoSuchTensor(f"the name of a tensor must be text, not {type(name).__name__}")
        if name not in self._slots:
            raise _NoSuchTensor(f"{self._document.name} has no tensor '{name}'{suggestion(name, self._slots)}")
        return self._slots[name]


def suggestion(name: str, names: Mapping[str, object]) -> str:
    for other in names:
        if normalize("NFC", other) == normalize("NFC", name):
            return f"; it has {other!a}, which looks the same as {name!a}"
    return "".join(f"; did you mean '{near}'?" for near in difflib.get_close_matches(name, names, 1))


def as_numbers(values: ArrayLike, what: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise OptionError(f"{what} have rows of different lengths") from error
    except (TypeError, RuntimeError) as error:  # as from a PyTorch tensor that has a gradient
        raise OptionError(f"{what} cannot be made into a NumPy array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise OptionError(f"{what} are not all real numbers")
    return array


def fits(shape: Shape, target: Shape) -> bool:
    """Axes of length 1 may be added or dropped, so a matrix fits a 1x1 convolution."""
    return shape == target or (len(shape) != len(target) and squeezed(shape) == squeezed(target))


def assign(document: Document, name: str, slot: Slot, values: Array) -> bool:
    """Store `values` in the slot's own encoding. Returns False if it holds them already, and is left as it is."""
    old = tensor_in(slot, document.name)
    if not fits(values.shape, old.shape):
        raise OptionError(f"'{name}' has the shape {list(old.shape)}, but its new values have {list(values.shape)}")
    values = stored_as(values.reshape(-1), old.dtype, f"the new '{name}'")
    # Quantizing dequantized values need not give the same scales again.
    if _holds(old, values):
        return False
    table = slot.record.table
    # A constant may be a mask, which is made of infinities.
    if old.is_float and (np.isnan(values).any() if isinstance(table, Blob) else not np.isfinite(values).all()):
        raise OptionError(f"the new values of '{name}' hold {'NaN' if np.isnan(values).any() else 'an infinity'}")
    if isinstance(table, Convolution2D) and slot.field in ("weight", "bias"):
        _refuse_if_calibrated(name, table)
    if weights := slot.encoded_weights:
        from graphopt.quantization.weights.reencode import reencode

        with naming(f"'{name}'"):
            reencode(document, weights, values)
    else:
        stored = (stored_as(block, slot.stored_dtype, f"the new '{name}'") for block in array_values(values).chunks())
        setattr(table, slot.field, document.spill.store(map(bytes_of, stored)))
    return True


def _holds(tensor: LazyTensor, values: Array) -> bool:
    at = 0
    try:
        for block in blocks_of(tensor):
            if block.tobytes() != values[at : at + block.size].tobytes():
                return False
            at += block.size
    except FormatError as error:
        raise FormatError(f"{error}, so it cannot take new values") from error
    return True


def _refuse_if_calibrated(name: str, conv: Convolution2D) -> None:
    if conv.symmetricQuan and any(part.nbytes for part in segments(conv.symmetricQuan)[:3]):
        raise UnsupportedError(
            f"'{name}' belongs to an int8 convolution that keeps its own integer weights, bias or scales, "
            "which would go stale; change the float model and quantize it again"
        )
