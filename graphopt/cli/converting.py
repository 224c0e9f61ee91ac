"""`convert`."""

from typing import Any

import click

from graphopt.api import converting as api
from graphopt.cli import options
from graphopt.cli.quantizing import quantization
from graphopt.cli.summaries import run_and_report


def _pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if malformed := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{malformed[0]!r} is not like KEY=VALUE")
    return {key: text for key, _, text in (value.partition("=") for value in values)}


@click.command(cls=options.WithLists)
@options.model
@options.required_output
@click.option("--outputs", multiple=True, metavar="TENSOR...", help="Convert only what these tensors need.")
@click.option("--no-optimize", is_flag=True, help="Write the ops as they were lowered.")
@options.approximate
@options.image_input
@options.fp16_safe
@click.option("--biz-code", metavar="TEXT", help="The model's bizCode.  [default: graphopt]")
@click.option("--metadata", multiple=True, callback=_pairs, metavar="KEY=VALUE", help="Add to the model's metadata.")
@quantization
@options.min_runtime
@options.storage
@options.outside_paths
@options.verifying_with_own_shapes
@options.force
@options.as_json
def convert(no_optimize: bool, **arguments: Any) -> None:
    """Convert the ONNX file MODEL to MNN, optimise it, and quantise it if asked.

    What cannot be converted faithfully is refused. --input-shape replaces the shape that an input declares; -1 leaves
    a dimension open.

    If MODEL is a Hugging Face folder of Llama, Qwen2 or Qwen3, OUT becomes a folder for MNN's LLM engine, by default
    with --bits 4 --block 64 --fp16-scales.
    """
    run_and_report(api.convert, optimize=not no_optimize, **arguments)
