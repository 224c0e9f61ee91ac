"""`externalize` and `inline`."""

from typing import Any

import click

from graphopt.api import storing as api
from graphopt.cli import options
from graphopt.cli.summaries import run_and_report


@click.command()
@options.model
@options.output
@options.layout
@options.loading
@options.verifying
@options.as_json
def externalize(**arguments: Any) -> None:
    """Move weights out of MODEL into OUT.weight.

    Stock MNN finds that file by its name. A model that is already external gets a fresh, compact one.
    """
    run_and_report(api.externalize, **arguments)


@click.command()
@options.model
@options.output
@options.loading
@options.verifying
@options.as_json
def inline(**arguments: Any) -> None:
    """Bring external weights back into MODEL."""
    run_and_report(api.inline, **arguments)
