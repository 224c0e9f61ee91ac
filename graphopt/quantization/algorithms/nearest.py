"""Encode weights a chunk at a time, on several cores, measuring the error on the way."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.errors import UnsupportedError
from graphopt.mnn.encodings import FLOAT16, BitPacked, Encoded, Writable
from graphopt.mnn.encodings.affine import AffineParams
from graphopt.mnn.values import CHUNK_VALUES, Array, Values
from graphopt.quantization.algorithms.clip_search import best_params
from graphopt.quantization.algorithms.threads import WORKERS, one_blas_thread
from graphopt.runtime.metrics import RelativeError
from graphopt.storage.spill import Spill

T = TypeVar("T")
R = TypeVar("R")

# Only masks hold more than this, and the square of a step must still fit float32.
_LARGEST_QUANTIZED = 1e18


class OutOfRange(UnsupportedError):
    """The weights are too large for the encoding."""


class Infinite(UnsupportedError):
    """The weights hold infinity, as a mask may."""


class Part(NamedTuple):
    """A run of whole groups, encoded."""

    data: bytes
    scales: bytes
    error: RelativeError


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


def refuse_unfit(weights: Array, encoding: Writable) -> None:
    largest = float(np.maximum(-weights.min(), weights.max()))
    if math.isnan(largest):
        raise UnsupportedError("its weights hold NaN")
    if math.isinf(largest):
        raise Infinite("its weights hold infinity")
    if largest > FLOAT16_MAX and (encoding.half_scales if isinstance(encoding, BitPacked) else encoding == FLOAT16):
        raise OutOfRange(f"a weight of {largest:.3g} overflows float16")
    if largest > _LARGEST_QUANTIZED and isinstance(encoding, BitPacked):
        raise OutOfRange(f"a weight of {largest:.3g} is too large to quantize")


def encode(values: Values, rows: int, encoding: Writable, spill: Spill, *, may_clip: bool = False) -> Encoded:
    """Round each weight to the nearest value that `encoding` has. `rows` is the tensor's first dimension."""
    step = max(1, CHUNK_VALUES // encoding.unit) * encoding.unit

    def work(start: int) -> Part:
        weights = values.read(start, min(start + step, values.size))
        refuse_unfit(weights, encoding)
        if may_clip and isinstance(encoding, BitPacked):
            data, scales, decoded = encoding.encode(weights, _clipping(weights, encoding))
        else:
            data, scales, decoded = encoding.encode(weights)
        decoded -= weights
        return Part(data, scales, RelativeError.of(decoded, weights))

    return assemble(in_parallel(work, range(0, values.size, step)), rows, values.size, encoding, spill)


@one_blas_thread()
def _clipping(weights: Array, encoding: BitPacked) -> AffineParams:
    groups = np.ascontiguousarray(weights.reshape(-1, encoding.group).T)[None]
    params = best_params(groups, encoding, np.ones((1, encoding.group), np.float32))
    return AffineParams(*(field[0] for field in params))


def assemble(parts: Iterable[Part], rows: int, count: int, encoding: Writable, spill: Spill) -> Encoded:
    header, scales, error = encoding.header(rows, count), list[bytes](), RelativeError()

    def chunks() -> Iterator[bytes]:
        nonlocal error
        yield header
        for part in parts:
            error += part.error
            scales.append(part.scales)
            yield part.data

    data = spill.store(chunks())
    return Encoded(encoding, data, len(header), spill.store(scales), error.l2)
