"""The summaries of `optimize`, `cut` and `quantize`."""

import heapq
from collections import defaultdict

from graphopt.cli.display import count, say, say_table, size
from graphopt.passes.reports import CutReport, OptimizeReport, QuantizeReport

_MAX_LAYERS_SHOWN = 60


def say_optimized(report: OptimizeReport) -> None:
    before, after = report.op_counts_before, report.op_counts_after
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    rows = [(name, f"{before.get(name, 0):,}", f"{after.get(name, 0):,}") for name in changed]
    say_table([("op", "before", "after"), *rows, ("all", f"{report.ops_before:,}", f"{report.ops_after:,}")], "<>>")
    say()
    say_table(
        [("pass", "changes"), *((name, f"{count:,}") for name, count in report.changes.items())]
        if report.changes
        else [("No pass found anything to change.", "")],
        "<>",
    )
    say()
    for note in report.notes:
        say(f"Note: {note}.")


def say_cut(report: CutReport) -> None:
    ends = f"from {', '.join(report.inputs) or 'no input'} to {', '.join(report.outputs)}"
    say(f"Kept {report.ops_after:,} of {report.ops_before:,} ops, {ends}.")
    for note in report.notes:
        say(f"Note: {note}.")


def say_quantized(report: QuantizeReport) -> None:
    worst = {layer.name for layer in heapq.nlargest(_MAX_LAYERS_SHOWN, report.layers, lambda layer: layer.error)}
    rows = [
        (
            layer.encoding_after,
            str(layer.block or "-"),
            size(layer.bytes_after),
            f"{layer.error:.2%}",
            layer.name + (f" ({layer.note})" if layer.note else ""),
        )
        for layer in report.layers
        if layer.name in worst
    ]
    if rows:
        say_table([("encoding", "block", "size", "error", "layer"), *rows], "<>>><")
    if len(rows) < len(report.layers):
        say(f"  ... and {count(len(report.layers) - len(rows), 'layer')} with less error; --json lists them all.")
    by_reason = defaultdict(list)
    for other in report.left_alone:
        by_reason[other.reason].append(other)
    for reason, layers in by_reason.items():
        more = f" and {len(layers) - 1:,} more" if len(layers) > 1 else ""
        say(f"Left alone, {size(sum(layer.bytes for layer in layers))} in '{layers[0].name}'{more}: {reason}.")
    say()
    before, after = report.bytes_before, report.bytes_after
    totals = [(name, size(before.get(name, 0)), size(after.get(name, 0))) for name in before | after]
    say_table([("weights", "before", "after"), *totals], "<>>")
    if int8 := report.int8:
        say(
            f"In int8: {int8.convolutions:,} of {count(int8.all_convolutions, 'convolution')} and "
            f"{int8.multiply_add_share:.1%} of the multiply-adds, with {count(int8.casts, 'cast')}."
        )
    if report.output_error is not None:
        say(f"The output error is {report.output_error:.3g} on {count(report.held_out_samples, 'held-out sample')}.")
    for note in report.notes:
        say(f"Note: {note}.")
    say()
