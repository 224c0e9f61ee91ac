"""Run models in a child process, here or under another Python. MNN crashes on bad models; there that does no harm."""

import importlib.util
import os
import platform
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from graphopt.errors import RunError, TimeLimitError, file_errors, option
from graphopt.mnn.interface import Port, next_state
from graphopt.runtime import worker
from graphopt.runtime.child import Child, Overdue
from graphopt.runtime.runnable import CALLS_WITH_STATE, Runnable
from graphopt.runtime.target import Target
from graphopt.storage.payload import Chunk
from graphopt.storage.source import SourceFile

Arrays = dict[str, NDArray[Any]]

# `ssh` and `adb shell` have a shell split their arguments again. The odd quotes make this one word to a shell, and
# Python whether or not a shell has taken them off.
_BOOTSTRAP = "'''0'0''';import sys;sys.stdin.isatty()and(sys.exit({}));exec(sys.stdin.buffer.read({}))#'"
_ON_A_TERMINAL = 86  # an exit code
_UNCHANGED = "a wrapper must pass bytes on unchanged, with no terminal, as `ssh -T` and `adb shell -T` do"
_CHATTER = ("The device supports", "CPU Group", "Can't open file:/sys", "Traceback", "File ", "^")
# In seconds. Only a loop can run for ever, but an emulator can take very long.
_TIMEOUT, _LOOP_TIMEOUT, _START_TIMEOUT = 3600, 60, 120


class Outputs(Arrays):
    """Arrays by name. An NC4HW4 one comes in NCHW order; `layouts` says how the runtime held each."""

    layouts: dict[str, str]


def require(package: str) -> None:
    package = "ai-edge-litert" if package == "LiteRT" else package
    if importlib.util.find_spec(package.replace("-", "_")) is not None:
        return
    if package == "MNN":
        here = f"{platform.system()} {platform.machine()} with Python {platform.python_version()}"
        raise RunError(
            "this runs the model, and so needs the MNN package, which is not installed. It comes with graphopt "
            f"wherever it has a wheel; try `pip install MNN==3.6.1`, and if there is none for {here}, "
            "build it from MNN's source or use another machine"
        )
    raise RunError(
        f"this needs the {package} package, from graphopt's `runtime` extra: "
        f"run `pip install '.[runtime]'` in graphopt's folder, or `pip install {package}`"
    )


class Runtime:
    """Load a model, run it on any number of samples, load another. After a crash the child is started anew."""

    WORKER_FILES: ClassVar[tuple[Path, ...]] = (Path(worker.__file__),)  # a subclass can add engines

    def __init__(self) -> None:
        with file_errors("write to", "the temporary folder"):
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
        self._child: Child | None = None
        self._target, self._name, self._timeout = Target(), "", float(_TIMEOUT)
        self._folder_name = f"graphopt-{uuid.uuid4().hex}"  # in the child's temporary folder
        self._state: Sequence[Port] = ()
        self._prepare: Mapping[str, Callable[[Any], Any]] = {}
        self._sent: dict[str, SourceFile] = {}  # what that folder holds
        self._has_folder = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
        self._log.close()

    @property
    def is_alive(self) -> bool:
        return self._child is not None

    def describe(self, target: Target) -> dict[str, Any]:
        """The target's `version` and `machine`, and whether it `has_backend`."""
        self._select(target, "MNN")
        self._name = "MNN"
        return self._ask("start", {"verb": "describe", "config": target.config()})[0]

    def load(self, model: Runnable) -> None:
        self._ask("load", self._job_for(model))

    def _job_for(self, model: Runnable, subfolder: str = "") -> dict[str, Any]:
        """The request that loads it. Files that must be sent go into `subfolder` of the child's folder."""
        self._select(model.target, model.runtime)
        self._name, self._prepare, self._state = model.name, model.prepare, model.state
        carried = [name for port in model.state if (name := next_state(port.name)) not in model.outputs]
        if model.has_loop and not model.target.timeout:
            self._timeout = _LOOP_TIMEOUT
        request = {
            "verb": "load",
            "engine": model.engine,
            "inputs": {port.name: port.layout for port in (*model.inputs, *model.state)},
            "outputs": [*model.outputs, *carried],
            "config": model.target.config(),
            "settings": model.settings,
            **model.details,
        }
        return request | self._files_of(model, subfolder)

    def run(self, inputs: Arrays) -> Outputs:
        inputs = inputs | {name: prepare(inputs[name]) for name, prepare in self._prepare.items()}
        held = {port.name: np.zeros([max(size, 1) for size in port.dims or ()], port.dtype) for port in self._state}
        for _ in range(CALLS_WITH_STATE if held else 1):
            reply, arrays = self._ask("run", {"verb": "run"}, inputs | held)
            held = {name: arrays[next_state(name)] for name in held}
        outputs = Outputs(arrays)
        outputs.layouts = reply["layouts"]
        return outputs

    def _select(self, target: Target, package: str) -> None:
        if target.python is None:
            require(package)
        # A process keeps the first settings that it gave a GPU.
        old = self._target
        if (target.python, target.backend) != (old.python, old.backend) or (target.backend != "cpu" and target != old):
            self._close()
        self._target, self._timeout = target, target.timeout or _TIMEOUT

    def _files_of(self, model: Runnable, subfolder: str) -> dict[str, str | None]:
        """Where the child finds the model. It gets a copy unless it can open ours."""
        folder, weights = model.path.parent, model.weights
        names = {"model": model.path.name, "weights": None}
        if weights:
            names["weights"] = weights.name if weights.parent == folder else str(weights)
        can_open = sys.platform != "win32" or not model.is_mnn or all((name or "").isascii() for name in names.values())
        if model.target.python is None and can_open:
            return {"folder": str(folder), **names}
        files = {"model.mnn": model.path} | ({"model.mnn.weight": weights} if weights else {})
        for name in model.external_paths:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise RunError(
                    f"{model.name} reads {name}, which is outside its folder and cannot be sent along; "
                    "run `graphopt externalize` first"
                )
            files[name] = folder / name
        for name, path in files.items():
            self._send_file(subfolder + name, path)
        return {"folder": None, "model": "model.mnn", "weights": "model.mnn.weight" if weights else None}

    def _send_file(self, name: str, path: Path) -> None:
        if name not in self._sent or not self._sent[name].is_at(path):
            self._sent.pop(name, None)
            source = SourceFile(path)
            request = {"verb": "store", "name": name, "size": source.size}
            try:
                self._ask("receive", request, data=source.chunks(0, source.size))
            finally:
                source.release()
            self._sent[name] = source

    def _ask(
        self, action: str, request: dict[str, Any], arrays: Arrays | None = None, data: Iterable[Chunk] = ()
    ) -> tuple[dict[str, Any], Arrays]:
        said_before = self._log.seek(0, os.SEEK_END)
        child = self._child or self._start()
        self._has_folder |= request["verb"] == "store"

        def exchange(requests: IO[bytes], answers: IO[bytes]) -> tuple[dict[str, Any], Arrays]:
            # The worker's own limit is for when we cannot reach it. Ours comes first.
            worker.send(requests, request | {"timeout": self._timeout + 5}, arrays)
            requests.writelines(data)
            requests.flush()
            return worker.receive(answers)

        where = f" under {self._target.python}" if self._target.python else ""
        try:
            reply, results = child.talk(exchange, self._timeout)
        except Overdue:
            self._stop()
            raise TimeLimitError(
                f"the runtime{where} did not {action} {self._name} within {self._timeout:g} s; "
                f"raise {option('timeout')}"
            ) from None
        except (EOFError, OSError):
            code = child.exit_code()
            reply = {"failure": "it hung up" if code is None else f"it crashed with {_exit_name(code)}"}
            self._stop()
        except (ValueError, TypeError, MemoryError):
            reply = {"failure": f"its answer was garbled; {_UNCHANGED}"}
            self._stop()
        except BaseException:  # it is left in the middle of a request
            self._stop()
            raise
        if "failure" in reply:
            said = self._said(said_before)
            raise RunError(f"the runtime{where} could not {action} {self._name}: {reply['failure']}{said}")
        return reply, results

    def _said(self, since: int) -> str:
        self._log.seek(since)
        lines = [line.strip() for line in self._log.read(1 << 16).decode("utf-8", "replace").splitlines()]
        said = "; ".join([line for line in lines if line and not line.startswith(_CHATTER)][:2])
        return f" ({said[:300]})" if said else ""

    def _start(self) -> Child:
        python, said_before = self._target.python, self._log.seek(0, os.SEEK_END)
        # Our own Python gets our search path. No Python should import from the working directory.
        path = "sys.path[1:]" if python else ascii([os.path.abspath(entry) for entry in sys.path if entry])
        lines = [f"sys.path[:] = {path}"]
        lines += [f"exec({file.read_text('utf-8')!a}, globals())" for file in self.WORKER_FILES]
        program = "\n".join([*lines, f"serve({self._folder_name!r}, {python is not None})"]).encode()
        name = python or sys.executable
        try:
            child = self._child = Child([name, "-c", _BOOTSTRAP.format(_ON_A_TERMINAL, len(program))], self._log)
        except (OSError, ValueError) as error:
            raise RunError(f"cannot start {name}: {getattr(error, 'strerror', error)}") from error
        seconds = (python and self._target.timeout) or _START_TIMEOUT
        try:
            greeting = child.talk(partial(_greeting, program), seconds)
            if greeting.endswith(worker.GREETING):
                return child
            if greeting or child.exit_code() == _ON_A_TERMINAL:
                raise RunError(f"{name} changes the ends of lines; {_UNCHANGED}")
            raise RunError(f"{name} did not act as a Python that has NumPy and MNN{self._said(said_before)}")
        except BaseException as error:
            self._stop()
            if not isinstance(error, Overdue):
                raise
            advice = f"; raise {option('timeout')} if it is only slow, and note that {_UNCHANGED}" if python else ""
            said = self._said(said_before)
            raise TimeLimitError(f"{name} did not start within {seconds:g} s{said}{advice}") from None

    def _close(self) -> None:
        if self._has_folder:
            self._has_folder, self._timeout = False, min(self._timeout, _START_TIMEOUT)
            with suppress(RunError):
                self._ask("remove", {"verb": "clean"})  # after a crash, by a new child
        self._stop()

    def _stop(self) -> None:
        self._sent.clear()  # a worker that is cut off removes its folder
        child, self._child = self._child, None
        if child:
            child.kill()


def _greeting(program: bytes, requests: IO[bytes], answers: IO[bytes]) -> bytes:
    """The line with which the worker answers its program, however it ends. Empty if there is none."""
    with suppress(OSError):
        requests.write(program)
        requests.flush()
    lines = iter(partial(answers.readline, worker.CHUNK), b"")  # a login may print before it
    return next((line for line in lines if line.rstrip().endswith(worker.GREETING.rstrip())), b"")


def _exit_name(code: int) -> str:
    return signal.Signals(-code).name if -code in list(signal.Signals) else f"exit code {code}"
