"""`convert`."""

from typing import Any

import click

from graphopt.api import converting as api
from graphopt.cli import options
from graphopt.cli.quantizing import quantization
from graphopt.cli.summaries import run_and_report


@click.command()
@options.model
@options.required_output
@click.option("--no-optimize", is_flag=True, help="Write the ops as they were lowered.")
@quantization
@options.min_runtime
@options.storage
@options.outside_paths
@options.verifying_with_own_shapes
@options.as_json
def convert(no_optimize: bool, **arguments: Any) -> None:
    """Convert the ONNX file MODEL to MNN, optimise it, and quantise it if asked.

    What cannot be converted faithfully is refused. --input-shape replaces the shape that an input declares; -1 leaves
    a dimension open.
    """
    run_and_report(api.convert, optimize=not no_optimize, **arguments)
