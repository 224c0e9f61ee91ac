"""Encode weights a chunk at a time, on several cores, measuring the error on the way."""

import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.mnn.bits import pack
from graphopt.mnn.encodings import Idst
from graphopt.mnn.tables import Convolution2D, IDSTQuan, ScaleStorageType
from graphopt.mnn.values import CHUNK_VALUES, Array, Values
from graphopt.quant.float16 import FLOAT16_MAX
from graphopt.quant.grid import Format, best_grid, extremes, spanning
from graphopt.storage.payload import Payload
from graphopt.storage.spill import Spill

T = TypeVar("T")
R = TypeVar("R")

# Only masks hold more than this, and the square of a step must still fit float32.
_LARGEST_ON_A_GRID = 1e18
WORKERS = min(8, os.cpu_count() or 1)


class OutOfRange(UnsupportedError):
    """The weights are too large for the encoding."""


class Piece(NamedTuple):
    """A run of whole groups, encoded."""

    data: bytes
    alpha: Array | None
    squared_error: float
    squared_weights: float


@dataclass(frozen=True)
class Encoded:
    """A tensor in its new encoding."""

    form: Format | int  # or the width of a float: 16 or 32
    data: Payload  # with its header, if packed
    header_bytes: int
    alpha: Payload | None
    error: float  # relative L2, of the weights

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (self.alpha.nbytes if self.alpha else 0)

    @property
    def stream(self) -> Payload:
        return self.data.slice(self.header_bytes, self.data.nbytes - self.header_bytes)

    def put_into(self, conv: Convolution2D) -> None:
        form = self.form
        conv.sparseParameter = None
        conv.weight = self.data if form == 32 else None
        conv.quanParameter = IDSTQuan(type=Idst.FLOAT16, buffer=self.data) if form == 16 else None
        if isinstance(form, Format):
            quan = conv.quanParameter = IDSTQuan(
                type=Idst.PACKED, buffer=self.data, quantScale=1.0, aMaxOrBits=form.bits
            )
            assert self.alpha is not None
            if self.header_bytes == 10 + (1 << form.bits):
                quan.shapeInt32 = True
            if not form.symmetric:
                quan.aMin = 1 if form.centred else -form.middle
                quan.readType = self.alpha.nbytes // (4 if form.half_scales else 8)
            if form.half_scales:
                quan.alphaFp16, quan.scaleStorage = self.alpha, ScaleStorageType.FP16
            else:
                quan.alpha = self.alpha


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, in order, with only a few results in flight. NumPy lets go of the interpreter while it computes."""
    items = list(items)
    if len(items) == 1:
        yield work(items[0])
        return
    with ThreadPoolExecutor(WORKERS) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * WORKERS:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def squared_norm(values: Array) -> float:
    with np.errstate(over="ignore"):
        total = float(np.einsum("i,i->", values.ravel(), values.ravel()))
    return total if math.isfinite(total) else float(np.square(values, dtype=np.float64).sum())


def refuse_unfit(low: Array, high: Array, form: Format | int) -> None:
    largest = float(np.maximum(-low.min(), high.max()))
    if not math.isfinite(largest):
        raise UnsupportedError(f"its weights hold {'NaN' if math.isnan(largest) else 'infinity'}")
    if largest > FLOAT16_MAX and (form.half_scales if isinstance(form, Format) else form == 16):
        raise OutOfRange(f"a weight of {largest:.3g} overflows float16")
    if largest > _LARGEST_ON_A_GRID and isinstance(form, Format):
        raise OutOfRange(f"a weight of {largest:.3g} is too large for a grid of integers")


def _encode_chunk(weights: Array, form: Format | int, search: bool) -> Piece:
    if isinstance(form, Format):
        groups = weights.reshape(-1, form.group)
        low, high = extremes(groups)
        refuse_unfit(low, high, form)
        grid = best_grid(groups, form) if search else spanning(low, high, form)
        indexes = grid.indexes(groups, form.top)
        data, alpha, decoded = pack(indexes.astype(np.uint8), form.bits), grid.alpha, grid.weights(indexes).ravel()
    else:
        refuse_unfit(weights, weights, form)
        stored = weights.astype(f"float{form}")
        data, alpha, decoded = stored.tobytes(), None, stored.astype(np.float32)
    decoded -= weights
    return Piece(data, alpha, squared_norm(decoded), squared_norm(weights))


def encode(values: Values, rows: int, form: Format | int, spill: Spill, *, search: bool = False) -> Encoded:
    """Round each weight to the nearest value that `form` has. `rows` is the tensor's first dimension."""
    unit = math.lcm(form.group, 8) if isinstance(form, Format) else 1  # whole groups, that end on a byte
    step = max(1, CHUNK_VALUES // unit) * unit

    def work(start: int) -> Piece:
        return _encode_chunk(values.read(start, min(start + step, values.size)), form, search)

    return assemble(in_parallel(work, range(0, values.size, step)), rows, values.size, form, spill)


def packed_header(rows: int, count: int, bits: int) -> bytes:
    """Two dimensions and the full table, which is the only form that MNN's memory-mapped mode can size."""
    dims = rows, count // rows
    table = np.arange(-(1 << bits - 1), 1 << bits - 1, dtype=np.int8).tobytes()
    return struct.pack("<B2I" if max(dims) > 0xFFFF else "<B2H", 2, *dims) + bytes([len(table) & 0xFF]) + table


def assemble(pieces: Iterable[Piece], rows: int, count: int, form: Format | int, spill: Spill) -> Encoded:
    header = packed_header(rows, count, form.bits) if isinstance(form, Format) else b""
    alphas: list[bytes] = []
    error = norm = 0.0

    def chunks() -> Iterator[bytes]:
        nonlocal error, norm
        yield header
        for piece in pieces:
            error, norm = error + piece.squared_error, norm + piece.squared_weights
            if isinstance(form, Format) and piece.alpha is not None:
                alphas.append(piece.alpha.astype(np.float16 if form.half_scales else np.float32).tobytes())
            yield piece.data

    data = spill.store(chunks())
    return Encoded(
        form, data, len(header), spill.store(alphas) if alphas else None, math.sqrt(error / norm) if norm else 0.0
    )


def encoded_size(rows: int, count: int, form: Format | int) -> int:
    if not isinstance(form, Format):
        return count * form // 8
    alpha = count // form.group * (1 if form.symmetric else 2) * (2 if form.half_scales else 4)
    return len(packed_header(rows, count, form.bits)) + (count * form.bits + 7) // 8 + alpha
