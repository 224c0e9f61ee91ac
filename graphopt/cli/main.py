"""The entry point. Exit codes: 0 for success, 1 for a negative verdict, 2 if the work could not be done."""

import gc
import importlib
import os
import signal
import sys
from typing import Any

import click

from graphopt.cli.display import say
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

    def invoke(self, ctx: click.Context) -> Any:
        try:
            clear_abandoned_folders()
            return super().invoke(ctx)
        except GraphoptError as error:
            say(f"graphopt: {error}", error=True)
            sys.exit(1 if isinstance(error, VerificationError) else 2)
        except KeyboardInterrupt:
            say("graphopt: interrupted", error=True)
            sys.exit(128 + signal.SIGINT)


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
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(128 + number))
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115 (for good)
    try:
        graphopt(prog_name="graphopt")
    finally:
        gc.freeze()  # spares the collection at exit
