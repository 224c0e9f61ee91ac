"""Hand one test's runtime processes on to the next. Starting one costs more than most tests' own work.

They are the real runtime, and load one model after another as they do in a search. One that has failed at anything is
ended as usual. Mark a test `fresh_runtimes` if it is about the processes themselves.
"""

import os
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

from graphopt.errors import RunError
from graphopt.runtime.process import Runtime

_MOST_IDLE = 4
_start, _ask, _close = Runtime._start, Runtime._ask, Runtime._close


def _setting_of(runtime):
    """All that a new process would take from us."""
    variables = frozenset(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
    return os.getpid(), runtime._target.python, runtime.WORKER_FILES, tuple(sys.path), variables


def _can_be_shared(runtime):
    """This machine's own, or an emulated or older one. A test's own wrapper is there to be started."""
    python, folder = runtime._target.python, os.environ.get("GRAPHOPT_RUNTIMES")
    return runtime._target.backend == "cpu" and (python is None or (folder and python.startswith(folder)))


def _as_a_method(function):
    return lambda runtime, *arguments, **keywords: function(runtime, *arguments, **keywords)


class IdleRuntimes:
    def __init__(self):
        self.is_on = sys.platform != "win32"  # there an idle process would hold on to its model's files
        self._idle = defaultdict(list)

    def start(self, runtime):
        runtime.setting = setting = _setting_of(runtime) if self.is_on and _can_be_shared(runtime) else None
        try:
            runtime._child, log, runtime._folder_name = self._idle[setting].pop()
        except IndexError:
            return _start(runtime)
        runtime._log.close()
        runtime._log = log
        return runtime._child

    def ask(self, runtime, action, request, *data, **more):
        try:
            return _ask(runtime, action, request, *data, **more)
        except BaseException:
            runtime.setting = None
            raise
        finally:
            if request.get("engine") == "llm":  # it may keep caches and settings
                runtime.setting = None

    def close(self, runtime):
        setting = getattr(runtime, "setting", None)
        if not (runtime._child and setting == _setting_of(runtime) and len(self._idle[setting]) < _MOST_IDLE):
            return _close(runtime)
        try:
            _ask(runtime, "remove", {"verb": "clean"})
        except RunError:  # a bad model has damaged it, which shows only as that is freed
            return _close(runtime)
        runtime._log.seek(0)
        runtime._log.truncate()
        self._idle[setting].append((runtime._child, runtime._log, runtime._folder_name))
        target, timeout = runtime._target, runtime._timeout
        runtime.__init__()  # with a log and a folder of its own again
        runtime._target, runtime._timeout = target, timeout
        return None

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            for name, method in {"_start": self.start, "_ask": self.ask, "_close": self.close}.items():
                stack.enter_context(mock.patch.object(Runtime, name, _as_a_method(method)))
            yield self
        for child, log, _ in (each for idle in self._idle.values() for each in idle):
            child.kill()
            log.close()
