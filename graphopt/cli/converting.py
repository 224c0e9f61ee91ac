"""`convert`."""

from pathlib import Path
from typing import Any

import click

from graphopt.api import converting as api
from graphopt.cli import options
from graphopt.cli.quantizing import quantization, quantize_and_save


@click.command()
@options.model
@options.required_output
@click.option("--no-optimize", is_flag=True, help="Write the ops as they were lowered.")
@quantization
@options.min_runtime
@options.storage
@options.verifying_with_own_shapes
@options.as_json
def convert(
    model: Path, no_optimize: bool, input_shapes: dict[str, list[int]], quantization: dict[str, Any], **rest: Any
) -> None:
    """Convert the ONNX file MODEL to MNN, optimise it, and quantise it if asked.

    What cannot be converted faithfully is refused. --input-shape replaces the shape that an input declares; -1 leaves
    a dimension open.
    """
    result = api.converted(model, input_shapes, not no_optimize, rest.pop("min_runtime"))
    rest["verify"] = api.at_fixed_shapes(rest["verify"])
    quantize_and_save(result, quantization, rest)
