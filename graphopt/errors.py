"""Every error that graphopt raises on purpose. Messages are one line and name the file and the cause."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self


class GraphoptError(Exception):
    """The base of all graphopt's errors."""

    _subjects: tuple[str, ...] = ()  # the names that stand before the message

    def naming(self, subject: object) -> Self:
        """Put a name before the message, unless it is there already."""
        if str(subject) not in self._subjects:
            self.args, self._subjects = (f"{subject}: {self}",), (*self._subjects, str(subject))
        return self


class OptionError(GraphoptError, ValueError):
    """An argument is out of range, or names something that the model lacks."""


class CallError(OptionError, TypeError):
    """A function was given an argument that it does not take, or lacks one that it needs."""


class FileError(GraphoptError):
    """A file could not be read or written, or writing it would harm another."""


class FormatError(GraphoptError):
    """A file is not what it should be, or is damaged."""


class WeightFileError(GraphoptError):
    """A weight file is missing, too short, out of bounds, or not the one that the model was written with."""


class LimitError(GraphoptError):
    """The input or the result is past what MNN can load."""


class UnsupportedError(GraphoptError):
    """The work cannot be done so that the result is sure to be right."""


class Refusal(UnsupportedError):
    """Why one op cannot be built faithfully. The importer gathers these into one error."""


class PassError(GraphoptError):
    """A pass failed, or left the graph broken."""


class RunError(GraphoptError):
    """The runtime is not installed, or could not run a model."""


class TimeLimitError(RunError):
    """The runtime did not answer in time."""


class VerificationError(GraphoptError):
    """A rewritten model's outputs differ from the original's, so it was not written."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report  # the VerifyReport, if the comparison came as far as figures


# While a command runs, the flag of each option that it takes. A global, so that worker threads see it too.
_flags: dict[str, str] | None = None


@contextmanager
def options_as_flags(flags: dict[str, str]) -> Iterator[None]:
    """Have `option` spell flags. `flags` are by keyword; one that turns an option off has the key "not KEYWORD"."""
    global _flags
    before, _flags = _flags, flags
    try:
        yield
    finally:
        _flags = before


def option(keyword: str, value: object = None) -> str:
    """An option as the caller would write it: `--max-error 0.1` in a command, and `max_error=0.1` in Python.

    Call it when the message is made, not at import. The samples of a verification are "Verify.inputs".
    """
    name = keyword.rpartition(".")[2]
    if _flags is None:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    if value is False:
        return _flags.get(f"not {keyword}", f"--no-{name.replace('_', '-')}")
    flag = _flags.get(keyword) or _flags.get(name) or f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {value}"


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Turn an OSError into a FileError that reads `cannot <action> <path>: <cause>`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from error


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put a name, such as a file's, before the message of an error from code that does not know it."""
    try:
        yield
    except FileError:  # which names its file already
        raise
    except GraphoptError as error:
        error.naming(subject)
        raise


def path_of(given: str | os.PathLike[str], what: str) -> Path:
    """An unset shell variable gives an empty text, which Path would take for the current folder."""
    if not isinstance(given, str | os.PathLike) or not isinstance(os.fspath(given), str):
        raise OptionError(f"{what} must be a path, not {type(given).__name__}")
    if not os.fspath(given) or "\0" in os.fspath(given):
        raise OptionError(f"{what} is empty, or is not a path")
    return Path(given)
