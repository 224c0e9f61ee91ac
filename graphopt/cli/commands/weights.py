"""`weights list`, `weights export` and `weights import`."""

from collections import defaultdict

from graphopt.api.weights import ImportReport, export_weights, import_weights, list_weights
from graphopt.cli.command import MODEL, OUTPUT, Argument, Call, Command
from graphopt.cli.display import figure, say, say_table, shape
from graphopt.cli.reports import say_notes, show_saved
from graphopt.text import count, size, some_names
from graphopt.weights.reports import ExportReport, LeftOut, TensorInfo, WeightsReport

_SOURCE = Argument(
    "source",
    "SOURCE",
    "A .mnn, .onnx, .safetensors or .npz file, a raw folder, Paddle's parameters, or a cuda-convnet2 checkpoint.",
)


def _say_listing(report: WeightsReport, call: Call) -> None:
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
    _say_remarks(report.left_out, report.notes, call)


def _row(tensor: TensorInfo) -> list[str]:
    cells = [tensor.name, shape(tensor.shape), tensor.dtype, tensor.encoding, f"{tensor.bytes:,}"]
    if figures := tensor.statistics:
        cells += map(figure, (figures.min, figures.max, figures.mean, figures.std))
        cells += f"{figures.zeros:,}", f"{figures.non_finite:,}"
    return cells


def _say_exported(report: ExportReport, call: Call) -> None:
    say(f"Wrote {report.output}: {report.format}, {count(len(report.tensors), 'tensor')}, {size(report.bytes)}")
    _say_remarks(report.left_out, report.notes, call)


def _say_imported(report: ImportReport, call: Call) -> None:
    same = sum(not item.changed for item in report.filled)
    already = f"; {same:,} had those values already" if same else ""
    say(f"Filled {count(len(report.filled), 'tensor')} from {report.source}, by {report.matched_by}{already}.")
    for title, names in (("Not filled", report.not_filled), ("Not used", report.not_used)):
        if names:
            say(f"{title}: {some_names(names, len(names) if call.verbose else 5)}.")
    say_notes(report.notes, call.verbose)
    show_saved(report.saved, call)


def _say_remarks(left_out: list[LeftOut], notes: list[str], call: Call) -> None:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for item in left_out:
        by_reason[item.reason].append(item.name)
    for reason, names in by_reason.items():
        say(f"Left out {some_names(names, len(names) if call.verbose else 1)}: {reason}.")
    say_notes(notes, call.verbose)


LIST = Command(
    list_weights,
    _say_listing,
    "Show the name, shape, type, encoding and size of each tensor in SOURCE.",
    ["model.mnn", "model.safetensors --layers 'encoder.*' --stats"],
    [_SOURCE],
)
EXPORT = Command(
    export_weights,
    _say_exported,
    """Write the tensors of SOURCE, decoded, to OUT.

    The extension of OUT gives the format: .safetensors, .npz, .txt for neon, .vec4, or none for a raw folder.""",
    ["model.mnn -o model.safetensors", "model.mnn -o raw --layout nhwc --dtype float16"],
    [_SOURCE, OUTPUT],
)
IMPORT = Command(
    import_weights,
    _say_imported,
    """Put the tensors of SOURCE into MODEL, and write it to OUT.

    Tensors are paired by name, or by order for a raw folder. Each takes the encoding of the one that it replaces.""",
    ["model.mnn tuned.safetensors -o tuned.mnn", "model.mnn torch.safetensors -o tuned.mnn --map map.json"],
    [MODEL, _SOURCE, OUTPUT],
)
