"""`graphopt profile`."""

from collections.abc import Callable, Mapping, Sequence

from graphopt.analysis.profile.advice import commands, overflow_warning, sample_arguments, worst
from graphopt.analysis.profile.report import LayerProfile, ProfileReport, SpeedReport
from graphopt.api.profile import profile
from graphopt.cli.command import MODEL, Argument, Call, Command
from graphopt.cli.display import figure, say, say_table, shape
from graphopt.cli.reports import say_notes
from graphopt.text import count, size

_SHOWN, _OP_TYPES_SHOWN = 3, 8


def _show(report: ProfileReport | SpeedReport, call: Call) -> None:
    if isinstance(report, SpeedReport):
        _show_comparison(report, call)
    else:
        _show_profile(report, call)


def _inputs(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {shape(dims)}" for name, dims in shapes.items())


def _say_made_up(contents: str | None) -> None:
    if contents:
        say(f"The inputs were made up, of {contents}; --inputs takes real ones.")


def _show_comparison(report: SpeedReport, call: Call) -> None:
    verdict = {"a": "A is faster", "b": "B is faster", None: "Neither is surely faster"}[report.faster]
    interval = f"{report.speedup_low:.3f} to {report.speedup_high:.3f}, with 95% confidence"
    say(f"{verdict}: B runs at {report.speedup:.3f} times the speed of A ({interval}).")
    sides = ("A", report.a), ("B", report.b)
    rows = [[side, f"{each.milliseconds:,.3f} ms", each.model, _inputs(each.input_shapes)] for side, each in sides]
    say_table(rows, "<><<")
    say(f"Timed in {report.rounds} rounds of alternating runs, on one thread of {report.runtime}.")
    _say_made_up(report.made_up_inputs)
    if shown := report.op_types[: None if call.verbose else _OP_TYPES_SHOWN]:
        say("By op type, the largest difference first")
        rows = [["op", "in A", "in B", "A ms", "B ms", "B - A"]]
        for each in shown:
            a, b = each.milliseconds_a, each.milliseconds_b
            counts = (f"{number:,}" if number else "-" for number in (each.ops_a, each.ops_b))
            rows.append([each.kind, *counts, f"{a:,.3f}", f"{b:,.3f}", f"{b - a:+,.3f}"])
        say_table(rows, "<>>>>>")
    if len(shown) < len(report.op_types):
        say(f"  ... {len(report.op_types)} in all; --verbose shows them.")
    say_notes(report.notes, call.verbose)


def _show_profile(report: ProfileReport, call: Call) -> None:
    say(f"{report.model}: {count(len(report.layers), 'layer')}, {size(report.bytes)} of weights")
    say(f"{report.multiply_adds:,} multiply-adds on {_inputs(report.input_shapes)}")
    say(f"{report.milliseconds:,.2f} ms on one thread of {report.runtime}")
    _say_made_up(report.made_up_inputs)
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
    """Measure each layer's size, time and range of values, or compare the speed of two models.

    With --bits or --int8, also quantize each layer alone, and measure how far the outputs move. Times are those of the
    runtime that --python, --precision and --backend name. All else is measured here in float32.""",
    ["model.mnn", "model.mnn --inputs samples/ --bits 4 --html page.html", "a.mnn b.mnn --python ./on-phone"],
    [MODEL, Argument("other", "OTHER", "A second model, to time against the first.", is_required=False)],
)
