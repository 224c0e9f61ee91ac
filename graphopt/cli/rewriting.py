"""`optimize` and `cut`."""

from typing import Any

import click

from graphopt.api import rewriting as api
from graphopt.cli import options
from graphopt.cli.display import say_table
from graphopt.cli.summaries import run_and_report


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def _list_passes(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        say_table(list(api.list_passes().items()), "<<", indent="")
        context.exit()


@click.command()
@options.model
@options.required_output
@click.option("--only", multiple=True, callback=_names, metavar="PASS", help="Run only these passes.")
@click.option("--skip", multiple=True, callback=_names, metavar="PASS", help="Leave these passes out.")
@click.option(
    "--plugin", "plugins", multiple=True, type=options.PATH, metavar="FILE.py", help="Run the passes of this file too."
)
@click.option(
    "--list-passes",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_passes,
    help="List the passes and exit.",
)
@click.option("--static", is_flag=True, help="Take every size that the inputs declare as final.")
@options.approximate
@options.image_input
@options.fp16_safe
@options.calibration
@options.min_runtime
@options.storage
@options.loading
@options.verifying_with_own_shapes
@options.force
@options.as_json
def optimize(**arguments: Any) -> None:
    """Fuse and simplify MODEL's graph.

    Inputs stay resizable, unless --static or --input-shape fixes their sizes.
    """
    run_and_report(api.optimize, shows_passes=True, **arguments)


def _renames(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if malformed := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{malformed[0]!r} is not like OLD=NEW")
    return {old: new for old, _, new in (value.rpartition("=") for value in values)}


@click.command(cls=options.WithLists)
@options.model
@options.required_output
@click.option(
    "--inputs", "starts", multiple=True, metavar="TENSOR...", help="Start from these. By default, from MODEL's inputs."
)
@click.option(
    "--outputs", "ends", multiple=True, metavar="TENSOR...", help="End at these. By default, at MODEL's outputs."
)
@click.option("--rename", multiple=True, callback=_renames, metavar="OLD=NEW", help="Give a tensor another name.")
@options.storage
@options.loading
@options.verifying_a_part
@options.force
@options.as_json
def cut(starts: list[str], ends: list[str], **arguments: Any) -> None:
    """Extract the part of MODEL between named tensors.

    To expose an inner tensor as well as the usual outputs, name them all.
    """
    run_and_report(api.cut, inputs=starts, outputs=ends, **arguments)
