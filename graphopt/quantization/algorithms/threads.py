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


@cache
def _pool(process: int, threads: int, name: str) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads."""
    return ThreadPoolExecutor(threads, name)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Any threads may be inside at once.

    OpenBLAS has one limit for the whole process, which lasts until the last thread has left. threadpoolctl lets only
    the thread that set it lift it, so a thread is kept for that. Other libraries have a limit for each thread.
    """
    global _holders
    keeper = _pool(os.getpid(), 1, "graphopt-blas")
    with _lock:
        if not _holders:
            keeper.submit(lambda: _limit.enter_context(_blas().limit(limits=1))).result()
        _holders += 1
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                keeper.submit(_limit.close).result()


def _compute(work: Callable[[T], R], item: T) -> R:
    with one_blas_thread(), np.errstate(all="ignore"):  # callers look at the result for overflow
        return work(item)


def start_each(work: Callable[[T], R], items: Sequence[T]) -> list[Future[R]]:
    """`work` must not start more work, or all the threads could end up waiting."""
    return [_pool(os.getpid(), WORKERS, "graphopt").submit(_compute, work, item) for item in items]


def compute_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) == 1:
        return [_compute(work, items[0])]
    return [future.result() for future in start_each(work, items)]


def tiles(size: int, longest: int, multiple_of: int = 8) -> list[slice]:
    """Slices of about equal length that cover `size`."""
    count = -(-size // max(1, longest))
    step = -(-size // (count * multiple_of)) * multiple_of
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
