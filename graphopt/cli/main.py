"""The entry point. Exit codes: 0 for success, 1 for a negative verdict, 2 if the work could not be done."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from graphopt.cli.display import say, say_json
from graphopt.errors import GraphoptError, VerificationError
from graphopt.storage.scratch import clear_abandoned_folders

# Each command, and the module that defines it. Only the one that is run gets imported.
_COMMANDS = {
    "externalize": "storing",
    "inline": "storing",
    "weights": "weights",
    "inspect": "examining",
    "optimize": "rewriting",
    "cut": "rewriting",
    "quantize": "quantizing",
    "check": "examining",
    "diff": "examining",
    "verify": "examining",
    "profile": "profiling",
    "convert": "converting",
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _COMMANDS.get(cmd_name)
        return getattr(importlib.import_module(f"graphopt.cli.{module}"), cmd_name) if module else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Parsing may fail before it comes to the flag.
        ctx.meta["wants_json"] = "--json" in (args[: args.index("--")] if "--" in args else args)
        with _reporting_failure(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_failure(ctx):
            clear_abandoned_folders()
            return super().invoke(ctx)


@contextmanager
def _reporting_failure(ctx: click.Context) -> Iterator[None]:
    def say_as_json(kind: str, message: str, code: int, report: object = None) -> None:
        if ctx.meta["wants_json"]:
            error = {"type": kind, "message": message, "exit_code": code}
            with suppress(GraphoptError):  # standard error has it too
                say_json({"ok": False, "error": error, "verification": report})

    def fail(kind: str, message: str, code: int, report: object = None) -> NoReturn:
        say(f"graphopt: {message}", error=True)
        say_as_json(kind, message, code, report)
        sys.exit(code)

    try:
        yield
    except VerificationError as error:
        fail(type(error).__name__, str(error), 1, error.report)
    except GraphoptError as error:
        fail(type(error).__name__, str(error), 2)
    except KeyboardInterrupt:
        fail("Interrupted", "interrupted", 128 + signal.SIGINT)
    except _Signalled as signalled:
        say_as_json("Interrupted", f"stopped by {signal.Signals(signalled.code - 128).name}", signalled.code)
        raise
    except click.ClickException as error:
        say_as_json("UsageError", error.format_message(), error.exit_code)
        raise
    except click.exceptions.Exit:  # after --help
        raise
    except Exception as error:
        say_as_json("UnexpectedError", f"{type(error).__name__}: {error}", 2)
        raise


class _Signalled(SystemExit):
    code: int


def _unwind(number: int, frame: object) -> NoReturn:
    raise _Signalled(128 + number)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="graphopt")
def graphopt() -> None:
    """Move, check and rewrite the weights and graphs of MNN models."""


def main() -> None:
    # A model is a great many small objects that all stay alive, so looking for garbage among them is wasted time.
    gc.set_threshold(200_000)
    # Unwind as for Ctrl-C, so that a cancelled job leaves nothing behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
            signal.signal(getattr(signal, name), _unwind)
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115 (for good)
    try:
        graphopt(prog_name="graphopt")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(2)  # Python's own 1 would pass for a verdict
    finally:
        gc.freeze()  # spares the collection at exit
