"""The parts of a summary that several commands print."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphopt.api.reports import SaveReport, SetReport
from graphopt.cli.display import count, figure, progress_bar, say, say_json, say_table, shape, size
from graphopt.cli.steps import say_cut, say_optimized, say_quantized

if TYPE_CHECKING:
    from graphopt.analysis.inspect import InspectReport
    from graphopt.analysis.reports import CheckReport, VerifyReport

_MAX_NAMES = 5


def run_and_report(
    function: Callable[..., SaveReport], as_json: bool, shows_passes: bool = False, **arguments: Any
) -> None:
    """Carry out a command that writes a model."""
    with progress_bar() as progress:
        report = function(progress=progress, **arguments)
    if as_json:
        say_json(report)
        return
    if report.optimize and shows_passes:
        say_optimized(report.optimize)
    elif report.optimize:
        for note in report.optimize.notes:
            say(f"Note: {note}.")
    if report.cut:
        say_cut(report.cut)
    if report.quantize:
        say_quantized(report.quantize)
    say_saved(report)


def say_saved(report: SaveReport) -> None:
    before, after = report.before, report.after
    say(f"Wrote {' and '.join(filter(None, [after.model, after.weights]))}")
    rows = [
        ("", "before", "after"),
        ("model", size(before.model_bytes), size(after.model_bytes)),
        ("weights", *(size(files.weight_bytes) if files.weights else "-" for files in (before, after))),
        ("total", *(size(files.model_bytes + files.weight_bytes) for files in (before, after))),
    ]
    say_table(rows if before.weights or after.weights else rows[:2], "<>>")
    if report.external_records:
        shared = f"; storing equal bytes once saved {size(report.shared_bytes)}" if report.shared_bytes else ""
        say(f"{count(report.external_records, 'record')} external, {report.inline_records:,} inline{shared}.")
    for kept in report.kept_inline:
        others = f" and {len(kept.ops) - 1:,} more" if len(kept.ops) > 1 else ""
        say(f"Kept inline, {size(kept.bytes)} in '{kept.ops[0]}'{others}: {kept.reason}.")
    if report.other_files:
        say(f"Also wrote {', '.join(report.other_files)}")
    _say_removed(report.removed_files)
    say_min_runtime(report)
    for note in report.notes:
        say(f"Note: {note}.")
    if report.verification:
        say_verified(report.verification)


def say_set(report: SetReport) -> None:
    rows = [("", "before", "after", "MNN")]
    for model in report.models:
        before = size(model.before.model_bytes + model.before.weight_bytes)
        rows.append((str(model.after.model), before, size(model.after.model_bytes), model.min_runtime))
    say("Wrote")
    say_table([*rows, (report.weights, "", size(report.weight_bytes), "")], "<>>>")
    say(f"Storing equal bytes once saved {size(report.shared_bytes)}.")
    _say_removed(list(dict.fromkeys(name for model in report.models for name in model.removed_files)))
    say("MNN does not find that file by itself. Before each session or Module is made, call one of")
    say(f"  interpreter->{report.call};")
    say(f"  runtimeManager->{report.call};")
    for model in report.models:
        for note in model.notes:
            say(f"Note: {note}.")
        if model.verification:
            say(f"{model.after.model}:")
            say_verified(model.verification)


def _say_removed(names: list[str]) -> None:
    if names:
        more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
        say(f"Removed {', '.join(names[:_MAX_NAMES])}{more}")


def say_min_runtime(report: SaveReport | InspectReport | CheckReport) -> None:
    release, reason = report.min_runtime, report.min_runtime_reason
    needs = f"an MNN after {release[1:]}" if release.startswith(">") else f"MNN {release} or later"
    say(f"Needs {needs}, for {reason}." if reason else f"Runs on {needs}.")


def say_verified(report: VerifyReport) -> None:
    inputs = ", ".join(f"{name} {shape(dims)}" for name, dims in report.input_shapes.items())
    say(f"Compared on {count(report.samples, 'sample')}: {inputs}")
    if report.made_up_inputs:
        say(f"The inputs were made up, of {report.made_up_inputs}; --inputs takes real ones.")
    if report.runtime:
        say(f"Run on {report.runtime}, against float32 here.")
    rows: list[tuple[str, ...]] = [("output", "relative L2", "worst sample", "max error", "cosine", "top-1", "KL", "")]
    rows += [
        (
            output.name,
            *map(figure, (output.relative_l2, output.worst_relative_l2, output.max_error)),
            figure(output.cosine, ".6f"),
            figure(output.top1_agreement, ".1%"),
            figure(output.kl_divergence),
            output.problem or ("ok" if output.ok else "differs"),
        )
        for output in report.outputs
    ]
    say_table(rows, "<>>>>>><")
    if report.perplexity:
        say(f"The perplexity is {' against '.join(figure(each, '.4g') for each in reversed(report.perplexity))}.")
    together = ", over all samples together" if report.pooled else ""
    say(f"{'Within' if report.ok else 'Outside'} the tolerance of {report.tolerance:g}{together}.")
    for note in report.notes:
        say(f"Note: {note}.")
    if not report.ok and report.samples > 1 and report.worst_sample:
        say(f"They differ most on {report.worst_sample}.")
    if report.culprit:
        say(f"The models first part at {report.culprit}.")
