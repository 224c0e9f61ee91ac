"""Linear algebra on all cores, with the same result on any number of them.

How a BLAS library sums depends on its number of threads. So it gets one, and our own threads share out tiles whose
sizes are fixed.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

WORKERS = min(8, os.cpu_count() or 1)

_lock, _limit, _holders = threading.Lock(), ExitStack(), 0


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # late, since plain rounding multiplies no matrices

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it lasts until the last thread has left."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_blas().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads."""
    return ThreadPoolExecutor(WORKERS)


def _compute(work: Callable[[T], R], item: T) -> R:
    with one_blas_thread(), np.errstate(all="ignore"):  # callers look at the result for overflow
        return work(item)


def start_each(work: Callable[[T], R], items: Sequence[T]) -> list[Future[R]]:
    """`work` must not start more work, or all the threads could end up waiting."""
    return [_pool(os.getpid()).submit(_compute, work, item) for item in items]


def compute_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) == 1:
        return [_compute(work, items[0])]
    return [future.result() for future in start_each(work, items)]


def tiles(size: int, longest: int, multiple_of: int = 8) -> list[slice]:
    """Slices of about equal length that cover `size`."""
    count = -(-size // max(1, longest))
    step = -(-size // (count * multiple_of)) * multiple_of
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
