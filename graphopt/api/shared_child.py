"""The rules of an object that keeps a child process: threads take turns, and a forked copy gets none."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphopt.errors import RunError


def _release_in_process(resources: ExitStack, process_id: int) -> None:
    if os.getpid() == process_id:  # a forked copy must not end its parent's runtime
        resources.close()


class SharedChild:
    def __init__(self, resources: ExitStack, owner: str) -> None:
        """`resources` hold the child process. `owner` names the object in messages."""
        self._owner, self._lock, self._process_id = owner, threading.Lock(), os.getpid()
        # This also runs when the owner is collected, and when Python exits.
        self._release = weakref.finalize(self, _release_in_process, resources, self._process_id)

    @contextmanager
    def turn(self) -> Iterator[None]:
        if os.getpid() != self._process_id:  # two processes on one pipe would get each other's outputs
            raise RunError(f"{self._owner} belongs to another process; make one in each process")
        with self._lock:
            if not self._release.alive:
                raise RunError(f"{self._owner} is closed")
            yield

    def close(self) -> None:
        if os.getpid() == self._process_id:
            with self._lock:
                self._release()
