"""Run the command in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from graphopt.cli.main import run


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        return Result(run(list(map(str, arguments))), stdout.getvalue(), stderr.getvalue())
