"""Run the code blocks of a page of the manual, as a reader would.

An `sh` block runs in bash, and a `python` block as a script. A `text` block right after one is its whole output.
"""

import os
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.places import FIXTURES, ROOT

_INTERPRETERS = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}
_MNN_LOG = re.compile(r"^(CPU Group|The device supports|\[MNNLLM\]).*\n", re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    output: str | None


def blocks_of(page):
    tokens = MarkdownIt().parse((ROOT / page).read_text("utf-8"))
    return [
        Block(token.info, token.content, after.content if after and after.info == "text" else None)
        for token, after in zip(tokens, [*tokens[1:], None], strict=True)
        if token.type == "fence" and token.info in _INTERPRETERS
    ]


class Reader:
    """Works in `folder`, which gets the fixtures of a clone. graphopt is already there, so `pip` does nothing."""

    def __init__(self, folder):
        self.folder, self._programs = folder, folder / ".programs"
        self._programs.mkdir()
        (folder / "fixtures").symlink_to(FIXTURES)
        self.provide("python", f'exec {shlex.quote(sys.executable)} "$@"')
        self.provide("graphopt", 'exec python -m graphopt "$@"')
        self.provide("pip", "true")

    def provide(self, program, script):
        """Put a shell script on the PATH."""
        (self._programs / program).write_text(f"#!/bin/sh\n{script}\n")
        (self._programs / program).chmod(0o755)

    def run(self, block, *, same_figures=True):
        """The block must succeed, and print what the page shows. Returns what it printed."""
        environment = os.environ | {"PATH": f"{self._programs}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        command = [*_INTERPRETERS[block.language], block.code]
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, errors="replace"
        )
        assert done.returncode == 0, f"{block.code}\n{done.stdout}{done.stderr}"
        printed = _MNN_LOG.sub("", done.stdout)
        if block.output is not None:
            comparable = str if same_figures else _without_figures
            assert comparable(printed) == comparable(block.output), f"{block.code}\nnow prints:\n{printed}"
        return printed


def _without_figures(text):
    return re.sub(r"\d[\d.]*(e-\d+)?", "#", text).split()
