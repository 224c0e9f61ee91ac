"""`weights list`, `weights export` and `weights import`."""

from collections import defaultdict
from typing import Any

import click

from graphopt.api import weights as api
from graphopt.cli import options
from graphopt.cli.display import count, figure, progress_bar, say, say_json, say_table, shape, size
from graphopt.weights.exporter import DTYPES, FORMATS, LAYOUTS
from graphopt.weights.reports import ExportReport, LeftOut, TensorInfo, WeightsReport

_MAX_NAMES = 20

_source = click.argument("source", type=options.PATH)
_output = click.option("-o", "--output", type=options.PATH, metavar="OUT", required=True, help="Where to write.")
_layers = click.option(
    "--layers", multiple=True, metavar="GLOB", help="Only the tensors or layers that match. Repeat it for more."
)


def _activations(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [value.rpartition("=") for value in values]
    if not all(pattern for pattern, _, _ in pairs):
        raise click.BadParameter("write it like fc1=relu")
    return {pattern: activation.strip().lower() for pattern, _, activation in pairs}


@click.group()
def weights() -> None:
    """List weights, export them, or import new ones.

    A SOURCE is a .mnn, .onnx, .safetensors or .npz file, a raw folder, Paddle's combined parameters, or a
    cuda-convnet2 checkpoint.
    """


@weights.command("list")
@_source
@_layers
@click.option("--stats", "statistics", is_flag=True, help="Read the values, and show their range, mean and spread.")
@options.loading
@options.as_json
def list_(as_json: bool, **arguments: Any) -> None:
    """Show the name, shape, type, encoding and size of each tensor in SOURCE."""
    with progress_bar() as progress:
        report = api.list_weights(progress=progress, **arguments)
    (say_json if as_json else _say_listing)(report)


@weights.command()
@_source
@_output
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), help="If OUT's ending does not say.")
@_layers
@click.option(
    "--layout",
    type=click.Choice(LAYOUTS, case_sensitive=False),
    default="nchw",
    help="nhwc moves the channels of four-dimensional tensors last.",
)
@click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="The type to write float tensors in.")
@click.option(
    "--activation",
    "activations",
    multiple=True,
    callback=_activations,
    metavar="GLOB=NAME",
    help="For neon: what follows these dense layers, such as fc1=relu. Repeat it for more.",
)
@options.loading
@options.force
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Write the tensors of SOURCE, decoded, to OUT.

    The format follows OUT's ending: .safetensors, .npz, .txt for neon, .vec4, or none for a raw folder.
    """
    with progress_bar() as progress:
        report = api.export_weights(progress=progress, **arguments)
    (say_json if as_json else _say_exported)(report)


@weights.command("import")
@options.model
@_source
@_output
@click.option("--map", type=options.PATH, metavar="FILE", help="JSON that renames, transposes, joins or gives values.")
@options.loading
@options.force
@options.as_json
def import_(as_json: bool, **arguments: Any) -> None:
    """Put the tensors of SOURCE into MODEL, and write it to OUT.

    Tensors are paired by name, or by order for a raw folder. Each takes the encoding of the one it replaces.
    """
    with progress_bar() as progress:
        report = api.import_weights(progress=progress, **arguments)
    (say_json if as_json else _say_imported)(report)


def _say_listing(report: WeightsReport) -> None:
    total = size(sum(tensor.bytes for tensor in report.tensors))
    say(f"{report.source}: {report.format}, {count(len(report.tensors), 'tensor')}, {total}")
    for title, ports in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        if ports:
            say(title)
            say_table([(port.name, shape(port.shape), port.dtype) for port in ports], "<<<")
    if report.tensors:
        heading = ["name", "shape", "type", "encoding", "bytes"]
        heading += ["min", "max", "mean", "std", "zeros", "not finite"] if report.tensors[0].statistics else []
        say()
        say_table([heading, *map(_row, report.tensors)], "<<<<".ljust(len(heading), ">"))
    _say_remarks(report.left_out, report.notes)


def _row(tensor: TensorInfo) -> list[str]:
    cells = [tensor.name, shape(tensor.shape), tensor.dtype, tensor.encoding, f"{tensor.bytes:,}"]
    if figures := tensor.statistics:
        cells += map(figure, (figures.min, figures.max, figures.mean, figures.std))
        cells += f"{figures.zeros:,}", f"{figures.non_finite:,}"
    return cells


def _say_exported(report: ExportReport) -> None:
    say(f"Wrote {report.output}: {report.format}, {count(len(report.tensors), 'tensor')}, {size(report.bytes)}")
    _say_remarks(report.left_out, report.notes)


def _say_imported(report: api.ImportReport) -> None:
    from graphopt.cli.summaries import say_saved

    same = sum(not item.changed for item in report.filled)
    already = f"; {same:,} had those values already" if same else ""
    say(f"Filled {count(len(report.filled), 'tensor')} from {report.source}, by {report.matched_by}{already}.")
    for title, names in (("Not filled", report.not_filled), ("Not used", report.not_used)):
        if names:
            say(f"{title}: {count(len(names), 'tensor')}")
            say_table([(name,) for name in names[:_MAX_NAMES]], "<")
        if len(names) > _MAX_NAMES:
            say(f"  ... and {len(names) - _MAX_NAMES:,} more; --json lists them all.")
    _say_remarks([], report.notes)
    say_saved(report.saved)


def _say_remarks(left_out: list[LeftOut], notes: list[str]) -> None:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for item in left_out:
        by_reason[item.reason].append(item.name)
    for reason, names in by_reason.items():
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        say(f"Left out '{names[0]}'{others}: {reason}.")
    for note in notes:
        say(f"Note: {note}.")
