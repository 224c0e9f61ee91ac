"""The entry point. Exit codes: 0 for success, 1 for a negative verdict, 2 if the work could not be done."""

import gc
import importlib
import inspect
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import graphopt
from graphopt.cli import flags
from graphopt.cli.command import Call, Command, UsageError
from graphopt.cli.display import as_json, say, say_table, say_text, shown_progress
from graphopt.errors import GraphoptError, VerificationError, options_as_flags
from graphopt.runtime.options import Verify
from graphopt.storage.scratch import clear_abandoned_folders

# Each is defined in the module of its name, and only the one that is run gets imported.
COMMANDS = {
    "externalize": "Move a model's weights into a weight file",
    "inline": "Bring them back into the model",
    "convert": "Convert an ONNX, TFLite or language model to MNN",
    "optimize": "Fuse and simplify a model's graph",
    "quantize": "Store a model's weights in fewer bits",
    "cut": "Extract a part of a model",
    "inspect": "Show a model's inputs, outputs, ops and sizes",
    "check": "Look for what would crash MNN or make it answer wrongly",
    "diff": "Compare two models' ops and weights",
    "verify": "Run two models and compare their outputs",
    "profile": "Measure each layer's size, time, range and error, or compare two models' speed",
    "chat": "Talk to a language model",
    "weights list": "Show the tensors of a model or a file of weights",
    "weights export": "Write them in another format",
    "weights import": "Put new tensors into a model",
}
_OVERVIEW = """usage: graphopt COMMAND [OPTIONS]

Move, check and rewrite the weights and graphs of MNN models.

Examples:
  graphopt externalize model.mnn
  graphopt convert model.onnx -o model.mnn --bits 8
  graphopt quantize --help

Commands:"""


def command_named(name: str) -> Command:
    module, _, action = name.partition(" ")
    command: Command = getattr(importlib.import_module(f"graphopt.cli.commands.{module}"), action.upper() or "COMMAND")
    return command


class _Signalled(SystemExit):
    code: int


class _Invocation:
    """One command line, and whatever has been printed for it."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = list(words)
        self._options = self._words[: self._words.index("--")] if "--" in words else self._words
        self._owes_json = "--json" in self._options  # known here, since parsing may fail before it comes to the flag
        self._name = next((name for name in COMMANDS if name.split() == self._words[: len(name.split())]), None)

    def exit_code(self) -> int:
        try:
            return self._run_command(self._name) if self._name else self._run_overview()
        except UsageError as error:
            hint = f"Try `graphopt {self._name + ' ' if self._name else ''}--help`."
            return self._fail("UsageError", str(error), 2, hint=hint)
        except VerificationError as error:
            return self._fail(type(error).__name__, str(error), 1, error.report)
        except GraphoptError as error:
            return self._fail(_public_name(error), str(error), 2)
        except KeyboardInterrupt:
            return self._fail("Interrupted", "interrupted", 128 + signal.SIGINT)
        except _Signalled as signalled:
            self._say_failure("Interrupted", f"stopped by {signal.Signals(signalled.code - 128).name}", signalled.code)
            return signalled.code
        except Exception as error:
            self._say_failure("UnexpectedError", f"{type(error).__name__}: {error}", 2)
            raise

    def _run_overview(self) -> int:
        words = self._words[1:] if self._words[:1] == ["weights"] else self._words
        if words[:1] == ["--version"]:
            say(f"graphopt, version {graphopt.__version__}")
            return 0
        if words and words[0] not in ("-h", "--help"):
            if words[0].startswith("-"):
                raise UsageError(f"the command must come first, and {words[0]} after it")
            name = " ".join(self._words[: len(self._words) - len(words) + 1])
            raise UsageError(f"there is no command {name!r}{flags.suggestion(name, COMMANDS)}")
        say_text(_OVERVIEW)
        say_table(list(COMMANDS.items()), "<<")
        return 0 if words else 2

    def _run_command(self, name: str) -> int:
        command = command_named(name)
        known = flags.flags_of(command)
        if {"-h", "--help"} & set(self._options):
            say_text(flags.parser_of(name, command, known).format_help().rstrip())
            return 0
        for switch in command.shortcuts.keys() & set(self._options):
            command.shortcuts[switch]()
            return 0
        with options_as_flags(flags.spellings(known)):
            keywords = flags.parse(name, command, known, self._words[len(name.split()) :])
            flags.refuse_a_folder_as_output(keywords)
            self._owes_json, verbose = keywords.pop("json", False), keywords.pop("verbose", False)
            if command.live and not self._owes_json:
                clear_abandoned_folders()
                command.live(Call(keywords, verbose))
                return 0
            report = _call(command, keywords)
            if self._owes_json:
                self._say_json(report)
            else:
                command.show(report, Call(keywords, verbose))
        return int(command.is_negative(report))

    def _fail(self, kind: str, message: str, code: int, report: object = None, hint: str | None = None) -> int:
        say(f"graphopt: {message}", error=True)
        if hint:
            say(hint, error=True)
        self._say_failure(kind, message, code, report)
        return code

    def _say_failure(self, kind: str, message: str, code: int, report: object = None) -> None:
        error = {"type": kind, "message": message, "exit_code": code}
        with suppress(GraphoptError):  # standard error has it too
            self._say_json({"ok": False, "error": error, "verification": report})

    def _say_json(self, report: object) -> None:
        """A command prints one object, so a second is dropped."""
        if self._owes_json:
            text, self._owes_json = as_json(report), False
            say_text(text)


def _public_name(error: GraphoptError) -> str:
    """Scripts match on it, so it is one of the classes that the manual lists."""
    return next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in dir(graphopt))


def _call(command: Command, keywords: Mapping[str, object]) -> object:
    clear_abandoned_folders()
    arguments = dict(keywords)
    if isinstance(settings := arguments.get("verify"), dict):
        arguments["verify"] = Verify(**settings)
    with shown_progress() as progress:
        if "progress" in inspect.signature(command.function).parameters:
            arguments["progress"] = progress
        return (command.run or command.function)(**arguments)


def run(words: Sequence[str]) -> int:
    """Carry out a command line, and return its exit code."""
    return _Invocation(words).exit_code()


def _unwind(number: int, frame: object) -> NoReturn:
    raise _Signalled(128 + number)


def main() -> NoReturn:
    # A model is a great many small objects that all stay alive, so looking for garbage among them is wasted time.
    gc.set_threshold(200_000)
    # Unwind as for Ctrl-C, so that a canceled job leaves nothing behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), _unwind)
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115 (for good)
    try:
        sys.exit(run(sys.argv[1:]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(2)  # Python's own 1 would pass for a verdict
    finally:
        gc.freeze()  # spares the collection at exit
