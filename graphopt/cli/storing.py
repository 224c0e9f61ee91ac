"""`externalize` and `inline`."""

from typing import Any

import click

from graphopt.api import storing as api
from graphopt.cli import options
from graphopt.cli.display import progress_bar, say_json
from graphopt.cli.summaries import run_and_report, say_set


@click.command()
@options.model
@click.argument("others", nargs=-1, type=options.PATH)
@click.option("-o", "--output", metavar="OUT", help="Where to write. Without it, MODEL is replaced.")
@click.option("--shared", metavar="NAME.weight", help="Give all the models one weight file. OUT is then a folder.")
@options.layout
@options.loading
@options.verifying
@options.force
@options.as_json
def externalize(model: str, others: tuple[str, ...], output: str | None, shared: str | None, **arguments: Any) -> None:
    """Move weights out of MODEL into OUT.weight.

    Stock MNN finds that file by its name. A model that is already external gets a fresh, compact one.

    With --shared, several models get one file that holds each equal record once. The app must then name that file.
    """
    if shared is None:
        if others:
            raise click.UsageError("several models need --shared NAME.weight, and a folder as -o")
        run_and_report(api.externalize, model=model, output=options.file_name(output), **arguments)
        return
    if output is None or arguments.pop("weights") is not None:
        raise click.UsageError("--shared needs a folder as -o, and does not take --weights")
    as_json = arguments.pop("as_json")
    with progress_bar() as progress:
        report = api.externalize_together([model, *others], output, shared, progress=progress, **arguments)
    (say_json if as_json else say_set)(report)


@click.command()
@options.model
@options.output
@options.loading
@options.verifying
@options.force
@options.as_json
def inline(**arguments: Any) -> None:
    """Bring external weights back into MODEL."""
    run_and_report(api.inline, **arguments)
