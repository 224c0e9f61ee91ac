"""`profile`."""

from collections.abc import Callable
from typing import Any

import click

from graphopt.analysis.profile.advice import commands, overflow_warning, sample_arguments, worst
from graphopt.analysis.profile.report import LayerProfile, ProfileReport
from graphopt.api import examining as api
from graphopt.cli import options
from graphopt.cli.display import count, figure, progress_bar, say, say_json, say_table, shape, size


@click.command()
@options.model
@click.option("--bits", type=click.IntRange(2, 8), help="Try each layer alone with weights of this width.")
@click.option("--block", type=int, default=0, metavar="N", help="Give every N input channels their own scale.")
@click.option("--symmetric", is_flag=True, help="Store a scale and no offset.")
@click.option("--int8", is_flag=True, help="Try each layer alone computing in int8.")
@options.running
@options.html
@options.force
@options.loading
@options.as_json
def profile(as_json: bool, **arguments: Any) -> None:
    """Show each layer's size, time, range of values, and error when quantised.

    Times are those of the runtime that --python, --precision and --backend name. All else is measured here in float32.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    with progress_bar() as progress:
        report = api.profile(progress=progress, **given)
    if as_json:
        say_json(report)
        return
    _say_profile(report)
    if "html" in given:
        say(f"Wrote {given['html']}")
    for purpose, command in commands(report, sample_arguments(given.get("inputs"), given)):
        say(f"{purpose}:")
        say(f"  {command}")


def _say_profile(report: ProfileReport) -> None:
    inputs = ", ".join(f"{name} {shape(dims)}" for name, dims in report.input_shapes.items())
    say(f"{report.model}: {count(len(report.layers), 'layer')}, {size(report.bytes)} of weights")
    say(f"{report.multiply_adds:,} multiply-adds on {inputs}")
    if report.milliseconds is not None:
        say(f"{report.milliseconds:,.2f} ms on one thread of {report.runtime}")

    def section(title: str, key: Callable[[LayerProfile], float | None], text: Callable[[LayerProfile], str]) -> None:
        if layers := worst(report, key):
            say()
            say(title)
            say_table([(text(layer), layer.kind, shape(layer.shape or ()), layer.name) for layer in layers], "><<<")

    section("Largest", lambda layer: layer.bytes, lambda layer: size(layer.bytes))
    section("Slowest", lambda layer: layer.milliseconds, lambda layer: f"{layer.milliseconds:.3f} ms")
    section(
        "Least headroom in float16, and the range",
        lambda layer: layer.float16_headroom and 1 / layer.float16_headroom,
        lambda layer: f"{figure(layer.float16_headroom)}x, {figure(layer.low)} to {figure(layer.high)}",
    )
    title = f"Most error at the outputs, alone with {report.quantization}"
    section(title, lambda layer: layer.output_error, lambda layer: figure(layer.output_error))
    say()
    if warning := overflow_warning(report):
        say(warning)
    for note in report.notes:
        say(f"Note: {note}.")
