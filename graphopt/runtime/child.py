"""A child process that cannot keep us waiting for ever, and that ends when we do, with all that it has started."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import IO, TypeVar

T = TypeVar("T")

_POLL = 0.1  # seconds


class Overdue(Exception):
    """The child took longer than it may."""


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101

    class _ProcessGroup:
        """A job object. Windows ends its processes when our handle is closed, however that happens."""

        id = None

        def __init__(self) -> None:
            self._job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
            # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, in words. The fifth is LimitFlags.
            limits = (wintypes.DWORD * (36 if sys.maxsize > 2**32 else 28))(0, 0, 0, 0, _KILL_ON_JOB_CLOSE)
            if not _kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)):
                raise ctypes.WinError(ctypes.get_last_error())

        def adopt(self, pid: int) -> None:
            process = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            _kernel.AssignProcessToJobObject(self._job, process)  # which fails if it has ended already
            _kernel.CloseHandle(process)

        def lend_the_terminal(self, loans: ExitStack) -> None:
            """A console is open to all."""

        def kill(self) -> None:
            _kernel.CloseHandle(self._job)
else:

    class _ProcessGroup:
        """A process group. Its leader waits on a pipe that closes when we die, even by SIGKILL, and then kills it."""

        def __init__(self) -> None:
            # The second of grace lets a worker remove its copy of the model.
            script = "trap '' HUP INT TERM; read _; sleep 1; kill -s KILL 0"
            quiet = subprocess.DEVNULL
            self._leader = subprocess.Popen(
                script, shell=True, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
            )
            self.id = self._leader.pid

        def adopt(self, pid: int) -> None:
            """It was started in the group."""

        def lend_the_terminal(self, loans: ExitStack) -> None:
            """If the group was stopped for wanting it, as when `ssh` asks for a password."""
            with suppress(OSError):
                pid, status = os.waitpid(self.id, os.WNOHANG | os.WUNTRACED)
                if pid and os.WIFSTOPPED(status) and os.WSTOPSIG(status) in (signal.SIGTTIN, signal.SIGTTOU):
                    terminal = os.open("/dev/tty", os.O_RDWR)
                    loans.callback(os.close, terminal)
                    os.tcsetpgrp(terminal, self.id)
                    loans.callback(_take_back, terminal)
                    os.killpg(self.id, signal.SIGCONT)

        def kill(self) -> None:
            with suppress(OSError), self._leader:
                os.killpg(self.id, signal.SIGKILL)

    def _take_back(terminal: int) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # which would stop us for trying
        with suppress(OSError):
            os.tcsetpgrp(terminal, os.getpgrp())
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    def __init__(self, command: Sequence[str], log: IO[bytes]) -> None:
        self._group, pipe = _ProcessGroup(), subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, process_group=self._group.id)
        except BaseException:
            self._group.kill()
            raise
        self._group.adopt(self._process.pid)
        self._talking: threading.Thread | None = None

    def talk(self, exchange: Callable[[IO[bytes], IO[bytes]], T], seconds: float) -> T:
        """Call `exchange` with its standard input and output. A pipe has no time limit, so a thread does that."""
        result: Future[T] = Future()

        def run() -> None:
            assert self._process.stdin and self._process.stdout
            try:
                result.set_result(exchange(self._process.stdin, self._process.stdout))
            except BaseException as error:
                result.set_exception(error)

        talking, deadline = threading.Thread(target=run, daemon=True), time.monotonic() + seconds
        talking.start()
        self._talking = talking
        with ExitStack() as loans:
            while not wait([result], min(_POLL, seconds)).done:
                if time.monotonic() > deadline:
                    raise Overdue
                self._group.lend_the_terminal(loans)
        return result.result()

    def exit_code(self) -> int | None:
        """Of one that has closed its pipes. None if it lives on."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(5)
        return None

    def kill(self) -> None:
        self._group.kill()
        self._process.kill()  # it may have left the group
        self._process.wait()
        if self._talking:
            self._talking.join(1)
            if self._talking.is_alive():  # a daemon holds the other end, and closing ours would wait for it
                return
        with suppress(OSError), self._process:
            pass  # leaving the block closes the pipes
