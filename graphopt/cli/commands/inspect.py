"""`graphopt inspect`."""

import textwrap
from collections.abc import Sequence

from graphopt.analysis.inspect import InspectReport
from graphopt.api.inspect import inspect
from graphopt.cli.command import MODEL, Call, Command
from graphopt.cli.display import say, say_table, shape
from graphopt.cli.reports import say_min_runtime
from graphopt.text import count, size, some_names

_MAX_ROWS = 6


def _show(report: InspectReport, call: Call) -> None:
    def section(title: str, rows: Sequence[Sequence[str]], align: str) -> None:
        if rows:
            say()
            say(title)
            say_table(rows if call.verbose else rows[:_MAX_ROWS], align)
        if len(rows) > _MAX_ROWS and not call.verbose:
            say(f"  ... {len(rows):,} in all; --verbose shows them.")

    _say_heading(report)
    foreign = report.onnx or report.tflite
    section("Refused", [(reason,) for reason in (foreign.refusals if foreign else ())], "<")
    section("Metadata", [(key, textwrap.shorten(text, 100)) for key, text in report.metadata.items()], "<<")
    section("Inputs", [(port.name, shape(port.shape), port.dtype, port.layout) for port in report.inputs], "<<<<")
    section("Outputs", [(name,) for name in report.outputs], "<")
    encodings = [(e.encoding, f"{e.records:,}", size(e.inline_bytes), size(e.external_bytes)) for e in report.encodings]
    title = f"Weights: {size(report.inline_bytes)} inline, {size(report.external_bytes)} external"
    section(title, [("encoding", "ops", "inline", "external"), *encodings], "<>>>")
    section("Fields from a newer MNN", [(field,) for field in report.unknown_fields], "<")
    subgraphs = f", with those of {count(len(report.subgraphs), 'subgraph')}" if report.subgraphs else ""
    if not call.verbose:
        say()
        say(f"Ops: {report.ops:,}{subgraphs}")
        commonest = ", ".join(f"{number:,} {name}" for name, number in list(report.op_counts.items())[:_MAX_ROWS])
        say(f"  {commonest}{', ...' * (len(report.op_counts) > _MAX_ROWS)}")
        return
    section(f"Ops: {report.ops:,}{subgraphs}", [(name, f"{n:,}") for name, n in report.op_counts.items()], "<>")
    largest = [
        (size(t.bytes), t.encoding, "external" if t.external else "inline", t.type, shape(t.shape), t.op)
        for t in report.largest
    ]
    section("Largest tensors", largest, "><<<<<")


def _say_heading(report: InspectReport) -> None:
    version = f", in the format of MNN {report.mnn_version}" if report.mnn_version else ""
    if onnx := report.onnx:
        version = f", ONNX opset {onnx.opset}" + (f", from {onnx.producer}" if onnx.producer else "")
    elif report.tflite:
        version = ", TFLite"
    say(f"{report.model}: {size(report.model_bytes or 0)}{version}")
    if report.weights:
        state = "missing" if report.weight_bytes is None else size(report.weight_bytes)
        say(f"{report.weights}: {state}, {'with a' if report.fingerprinted else 'no'} fingerprint")
    foreign = onnx or report.tflite
    if foreign and not foreign.converts:
        say(f"It cannot be converted. {foreign.advice}".strip())
    elif foreign:
        say(f"It converts, for MNN {report.min_runtime} or later.")
    else:
        say_min_runtime(report)
    if report.tflite and report.tflite.state:
        say(f"It keeps state, which becomes inputs and outputs: {some_names(report.tflite.state, 8)}.")


COMMAND = Command(
    inspect,
    _show,
    """Show the inputs, outputs, ops and weight sizes of MODEL.

    The weight file is not read, and need not be there. Of an ONNX or TFLite model, it also says whether `convert`
    takes it.""",
    ["model.mnn", "model.onnx", "model.mnn --verbose"],
    [MODEL._replace(help="A .mnn, .onnx or .tflite file, or an LLM folder.")],
)
