"""Text for the terminal. Everything is printed through here, so that no name from a model can act on it."""

import dataclasses
import errno
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO
from unicodedata import category

from graphopt.errors import FileError
from graphopt.storage.stream import Announcement, Progress

# Work that is over by then is spared a flash of a bar, and the time that `rich` takes to import.
_PROGRESS_DELAY = 0.3
_FIRST_LINE_DELAY, _LINE_INTERVAL = 5.0, 10.0  # in seconds, where there is no terminal
_NO_READER = errno.EPIPE, errno.EBADF, errno.EINVAL  # the last is how Windows says it


def printable(text: str) -> str:
    """Spell out control characters, direction marks and undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)
    except OSError as error:
        # Nothing more can get through, and Python would complain of that as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has left, as `head` does, changes nothing about the work or its verdict.
        if error.errno not in _NO_READER and stream is sys.stdout:
            raise FileError(f"cannot print the report: {error.strerror}") from error


def say(text: str = "", *, error: bool = False) -> None:
    _print(printable(text), sys.stderr if error else sys.stdout)


def say_prose(text: str, *, error: bool = False) -> None:
    """Running text, with no line break added. Its own breaks, spaces and joiners are kept, since scripts need them."""
    kept = (char if char in "\n\t\u200c\u200d" or category(char) == "Zs" else printable(char) for char in text)
    _print("".join(kept), sys.stderr if error else sys.stdout, end="")


def say_text(text: str) -> None:
    """Several lines, which hold nothing from a model that is not escaped already."""
    _print(text, sys.stdout)


def say_some(lines: Sequence[str], verbose: bool, limit: int = 15) -> None:
    for line in lines if verbose else lines[:limit]:
        say(line)
    if len(lines) > limit and not verbose:
        say(f"... {len(lines):,} in all; --verbose shows them.")


def as_json(report: Any) -> str:
    """A report, or a dictionary that may hold some. JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(report, default=dataclasses.asdict), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def say_table(rows: Sequence[Sequence[str]], align: str, indent: str = "  ") -> None:
    """`align` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(
            indent
            + "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        )


def shape(dims: Sequence[int]) -> str:
    return "[" + ", ".join(str(dim) if dim >= 0 else "?" for dim in dims) + "]"


def figure(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


class ProgressLines:
    """For a log: now and then a plain line on standard error."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._start = clock, clock()
        self._next_at = _FIRST_LINE_DELAY

    def __call__(self, label: str, done: int, total: int) -> None:
        elapsed = self._clock() - self._start
        if isinstance(label, Announcement):
            say(label, error=True)
        elif elapsed >= self._next_at:
            self._next_at = elapsed + _LINE_INTERVAL
            minutes, seconds = divmod(int(elapsed), 60)
            say(f"[{minutes}:{seconds:02}] {label}: {done / max(total, 1):.0%}", error=True)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A callback that draws a bar on a terminal, and prints lines elsewhere, once the work has turned out long."""
    if not sys.stderr.isatty():
        yield ProgressLines()
        return
    show_at = time.monotonic() + _PROGRESS_DELAY
    bar: Any = None
    with ExitStack() as stack:

        def update(label: str, done: int, total: int) -> None:
            nonlocal bar
            if isinstance(label, Announcement):
                say(label, error=True)  # while there is a bar, `rich` puts this above it
                return
            if bar is None:
                if time.monotonic() < show_at:
                    return
                from rich import console, progress

                columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
                terminal = console.Console(stderr=True)
                bar = progress.Progress(*columns, progress.TaskProgressColumn(), console=terminal, transient=True)
                stack.enter_context(bar).add_task("")
            bar.update(0, description=printable(label), completed=done, total=total)

        yield update
