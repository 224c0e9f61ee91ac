"""`graphopt profile`."""

from collections.abc import Callable

from graphopt.analysis.profile.advice import commands, overflow_warning, sample_arguments, worst
from graphopt.analysis.profile.report import LayerProfile, ProfileReport
from graphopt.api.profile import profile
from graphopt.cli.command import MODEL, Call, Command
from graphopt.cli.display import figure, say, say_table, shape
from graphopt.cli.reports import say_notes
from graphopt.text import count, size

_SHOWN = 3


def _show(report: ProfileReport, call: Call) -> None:
    inputs = ", ".join(f"{name} {shape(dims)}" for name, dims in report.input_shapes.items())
    say(f"{report.model}: {count(len(report.layers), 'layer')}, {size(report.bytes)} of weights")
    say(f"{report.multiply_adds:,} multiply-adds on {inputs}")
    if report.milliseconds is not None:
        say(f"{report.milliseconds:,.2f} ms on one thread of {report.runtime}")
    (_say_every_layer if call.verbose else _say_worst_layers)(report)
    if warning := overflow_warning(report):
        say(warning)
    say_notes(report.notes, call.verbose)
    if "html" in call.keywords:
        say(f"Wrote {call.keywords['html']}.")
    for purpose, command in commands(report, sample_arguments(call.keywords.get("inputs"), call.keywords)):
        say(f"{purpose}:")
        say(f"  {command}")


def _say_worst_layers(report: ProfileReport) -> None:
    def section(title: str, key: Callable[[LayerProfile], float | None], text: Callable[[LayerProfile], str]) -> None:
        if layers := worst(report, key)[:_SHOWN]:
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
    title += f" ({report.measure})" * (report.measure != "relative L2")
    section(title, lambda layer: layer.output_error, lambda layer: figure(layer.output_error))


def _say_every_layer(report: ProfileReport) -> None:
    rows = [["size", "ms", "low", "high", "headroom", "error", "op", "layer"]]
    for layer in report.layers:
        figures = layer.milliseconds, layer.low, layer.high, layer.float16_headroom, layer.output_error
        rows.append([size(layer.bytes), *map(figure, figures), layer.kind, layer.name])
    say_table(rows, ">>>>>><<")


COMMAND = Command(
    profile,
    _show,
    """Measure each layer's size, time and range of values.

    With --bits or --int8, also quantize each layer alone, and measure how far the outputs move. Times are those of the
    runtime that --python, --precision and --backend name. All else is measured here in float32.""",
    ["model.mnn", "model.mnn --inputs samples/ --bits 4 --html page.html"],
    [MODEL],
)
