"""No wrapper keeps a command waiting, and nothing that it started outlives it."""

import os
import select
import subprocess
import sys

import pytest

from tests.support.places import listing, posix_only
from tests.support.wrappers import script

pytestmark = [posix_only, pytest.mark.fresh_runtimes]

# A worker whose one engine spins, and holds the interpreter lock as MNN does.
SPINNING = """
import ctypes
def spin(job):
    with open({witness!r}, "w") as witness:
        print("started", file=witness, flush=True)
        ctypes.PyDLL(None).sleep(600)
ENGINES["module"] = spin
"""
LOADING = """
import sys
from pathlib import Path
from graphopt.runtime.process import Runnable, Runtime, Target
Runtime.WORKER_FILES += (Path(sys.argv[1]),)
Runtime().load(Runnable.of(Path(sys.argv[2])).on(Target(*sys.argv[3:])))
"""


class Witness:
    """A named pipe. It comes to its end when the last process that holds it is gone."""

    def __init__(self, folder):
        self.path = folder / "witness"
        os.mkfifo(self.path)
        self._reader = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)

    def _read(self):
        assert select.select([self._reader], [], [], 60)[0], "a process lives on, or never came"
        return os.read(self._reader, 100)

    def wait_for_the_start(self):
        assert self._read() == b"started\n"

    def wait_for_the_end(self):
        assert self._read() == b""
        os.close(self._reader)


def stalling(folder, witness):
    return script(folder, f"exec 3>{witness.path}; sleep 600 & echo started >&3; wait")


def test_a_wrapper_that_stalls_at_the_start(digits, cli, tmp_path):
    witness = Witness(tmp_path)
    result = cli("verify", digits, "--python", stalling(tmp_path, witness), "--timeout", 1)
    assert result.exit_code == 2 and "did not start within 1 s" in result.stderr
    witness.wait_for_the_start()
    witness.wait_for_the_end()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("echo graphopt worker; sleep 600", "within 1 s"),
        ("yes | tr -d '\\n'", "did not start within 1 s"),
    ],
)
def test_a_wrapper_that_never_answers(text, words, digits, cli, tmp_path):
    result = cli("verify", digits, "--python", script(tmp_path, text), "--timeout", 1)
    assert result.exit_code == 2 and words in result.stderr


def test_a_wrapper_that_turns_lf_into_crlf(digits, cli, tmp_path):
    text = f"""{sys.executable} "$@" | while read -r line; do printf '%s\\r\\n' "$line"; done"""
    result = cli("verify", digits, "--python", script(tmp_path, text))
    assert result.exit_code == 2 and "changes the ends of lines" in result.stderr


def test_a_wrapper_that_gives_a_terminal(digits, cli, tmp_path):
    controller, terminal = os.openpty()
    result = cli("verify", digits, "--python", script(tmp_path, f'{sys.executable} "$@" <{os.ttyname(terminal)}'))
    os.close(controller), os.close(terminal)
    assert result.exit_code == 2 and "with no terminal" in result.stderr


@pytest.mark.parametrize("who", ["our worker", "a stalled wrapper's child", "a worker out of reach"])
def test_nothing_outlives_a_killed_command(who, digits, tmp_path):
    witness, python = Witness(tmp_path), []
    (remote := tmp_path / "remote").mkdir()
    (engine := tmp_path / "engine.py").write_text(SPINNING.format(witness=str(witness.path)))
    if who == "a stalled wrapper's child":
        python = [stalling(tmp_path, witness)]
    elif who == "a worker out of reach":  # of our signals, as behind ssh
        detach = "import os, sys; os.setsid(); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
        python = [script(tmp_path, f'exec 3>{witness.path}; TMPDIR={remote} {sys.executable} -c "{detach}" "$@"')]
    with subprocess.Popen([sys.executable, "-c", LOADING, engine, digits, *python]) as command:
        try:
            witness.wait_for_the_start()
        finally:
            command.kill()
    witness.wait_for_the_end()
    assert listing(remote) == []


def test_a_wrapper_may_ask_for_a_password(digits, tmp_path):
    controller, terminal = os.openpty()
    python = script(tmp_path, f'read word </dev/tty; [ "$word" = sesame ] && exec {sys.executable} "$@"')
    os.write(controller, b"sesame\n")
    on_the_terminal = (
        "import os, sys, graphopt; os.login_tty(int(sys.argv[1]));"
        "assert graphopt.verify(sys.argv[2], settings=graphopt.Verify(python=sys.argv[3], timeout=60)).ok;"
        "assert os.tcgetpgrp(0) == os.getpgrp()"
    )
    result = subprocess.run([sys.executable, "-c", on_the_terminal, str(terminal), digits, python], pass_fds=[terminal])
    os.close(controller), os.close(terminal)
    assert result.returncode == 0
