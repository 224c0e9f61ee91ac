"""`quantize`, and its options, which `convert` shares."""

import functools
from typing import Any

import click

from graphopt.api import rewriting as api
from graphopt.api.options import QuantizeOptions, take
from graphopt.cli import options
from graphopt.cli.summaries import run_and_report


def _embedding_bits(context: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and text != "keep" else text


_OPTIONS = options.together(
    click.option("--bits", type=click.IntRange(2, 8), help="Store weights as integers of this width."),
    click.option("--int8", is_flag=True, help="Compute in int8, with ranges from --calibration."),
    click.option("--fp16", is_flag=True, help="Store weights as float16. This changes storage only, not arithmetic."),
    click.option("--fp32", is_flag=True, help="Store weights as float32."),
    click.option("--block", type=int, metavar="N", help="Give every N input channels their own scale."),
    click.option("--symmetric", is_flag=True, help="Store a scale and no offset."),
    click.option("--fp16-scales", is_flag=True, help="Store scales as float16. Needs MNN 3.6."),
    click.option(
        "--embedding-bits",
        type=click.Choice(["4", "8", "16", "32", "keep"]),
        callback=_embedding_bits,
        help="The width of embedding tables.  [default: 8]",
    ),
    click.option("--skip", multiple=True, metavar="GLOB", help="Leave these layers as they are."),
    click.option("--recipe", type=options.PATH, metavar="FILE.toml", help="Rules for particular layers."),
    options.calibration,
    click.option(
        "--max-error",
        type=float,
        metavar="E",
        help="Stay within this relative L2 error, with the fewest bytes or, for --int8, the least work in float.",
    ),
    click.option("--max-size", metavar="BYTES", help="Find the most accurate model of this size."),
    click.option("--widths", metavar="4,8", help="The widths that those two may choose from."),
    click.option(
        "--save-recipe", type=options.PATH, metavar="FILE.toml", help="Write each layer's setting as a recipe."
    ),
)


def quantization(command: options.Command) -> options.Command:
    """Add the options. The command gets only those that were given."""

    @functools.wraps(command)
    def with_those_given(**arguments: Any) -> Any:
        given = {name: value for name, value in take(arguments, QuantizeOptions).items() if value not in (None, ())}
        return command(**given, **arguments)

    return _OPTIONS(with_those_given)


@click.command()
@options.model
@options.required_output
@quantization
@options.min_runtime
@options.storage
@options.loading
@options.verifying_with_own_shapes
@options.force
@options.as_json
def quantize(**arguments: Any) -> None:
    """Store MODEL's weights in fewer bits, or in more.

    Any encoding can be turned into any other. Embedding tables are quantised too. With --int8, so are activations.
    """
    run_and_report(api.quantize, **arguments)
