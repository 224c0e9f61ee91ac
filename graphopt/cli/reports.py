"""The parts of a report that several commands print: the outcome, then what needs attention, then what to try next."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from graphopt.api.reports import Files, SaveReport
from graphopt.cli.command import Call
from graphopt.cli.display import figure, say, say_some, say_table, shape
from graphopt.cli.language_report import say_language
from graphopt.runtime.options import EXACT_ERROR, FLOAT16_ERROR, INTEGER_ERROR, TARGET_MARGIN, default_limit
from graphopt.text import count, size, some, some_names

if TYPE_CHECKING:
    from graphopt.analysis.check.report import CheckReport
    from graphopt.analysis.inspect import InspectReport
    from graphopt.analysis.verify.report import OutputComparison, VerifyReport
    from graphopt.passes.reports import OptimizeReport
    from graphopt.quantization.reports import EmbeddingReport, QuantizeReport

_WORTH_A_LINE = 0.01  # of the model's bytes, for weights that were not moved or not quantized
_MAX_OUTPUTS = 10
_MAX_REASONS = 3


def show_saved(report: SaveReport, call: Call) -> None:
    before, after = report.before, report.after
    files = [(after.model, after.model_bytes), (after.weights, after.weight_bytes)]
    wrote = " and ".join(f"{name} ({size(nbytes)})" for name, nbytes in files if name)
    say(f"Wrote {wrote}. The input was {size(_total(before))}.")
    if report.other_files:
        say(f"Also wrote {some(report.other_files, 8)}, which makes {size(_total(after) + report.other_bytes)} in all.")
    if report.removed_files:
        say(f"Removed {some(report.removed_files, 5)}.")
    if report.optimize:
        _say_optimized(report.optimize, call.verbose)
    if part := report.cut:
        ends = f"from {some(part.inputs, 5) or 'no input'} to {some(part.outputs, 5)}"
        say(f"Kept {part.ops_after:,} of {part.ops_before:,} ops, {ends}.")
    if report.quantize:
        _say_quantized(report.quantize, call.verbose)
    _say_placement(report, call.verbose)
    say_min_runtime(report)
    if report.verification and call.verbose:
        say_comparison(report.verification, verbose=True)
    elif report.verification:
        _say_verified(report.verification)
    steps = report.optimize, report.cut, report.quantize, report, None if call.verbose else report.verification
    say_notes((note for step in steps if step for note in step.notes), call.verbose)
    if report.quantize and report.quantize.language:
        say_language(report.quantize.language)
    if report.quantize and report.quantize.embedding:
        _say_cosines(report.quantize.embedding)
    if report.quantize and report.quantize.int8:
        _say_int8_speed(report)
    if advice := _next_step(report, call):
        say(f"Next: {advice}")


def _say_int8_speed(report: SaveReport) -> None:
    before, after = report.before.model or "", str(report.after.model)
    original = before if before.endswith(".mnn") and before != after else "FLOAT.mnn"
    command = shlex.join(["graphopt", "profile", original, after, "--python", "PROGRAM"])
    say("On x86, MNN's Python package runs int8 slower than float. Int8 is meant for ARM cores.")
    say(f"Time it on the device with `{command}`, where PROGRAM starts Python there.")


def _say_cosines(report: EmbeddingReport) -> None:
    mean, worst = report.mean_cosine, report.worst_cosine
    say(f"The cosine with the original's vector is {mean:.5f} on average, and {worst:.5f} at worst.")
    if (low := report.worst_cosine_in_low_memory) is not None:
        say(f'With "memory": "low" in config.json it needs less memory, and the worst cosine is {low:.5f}.')


def _total(files: Files) -> int:
    return files.model_bytes + files.weight_bytes


def _next_step(report: SaveReport, call: Call) -> str | None:
    before, after, quantized = report.before, report.after, report.quantize
    if quantized and (quantized.language or quantized.unmeasured or not quantized.layers):
        return None
    is_lossy = quantized is not None or (report.optimize is not None and report.optimize.lossy)
    is_measured = quantized and quantized.output_error is not None and not quantized.made_up_samples
    if is_lossy and not (report.verification or is_measured):
        if not before.model or before.model == after.model:
            return "try the model on real inputs before you ship it."
        command = ["graphopt", "verify", before.model, str(after.model), "--inputs", "SAMPLES"]
        command += _verify_flags(quantized, call.keywords.get("metric"))
        return f"see how far the answers moved on real inputs, with `{shlex.join(command)}`."
    if report.external_records and not before.weights:
        return "ship both files in one folder. MNN finds the weight file by its name."
    return None


def _verify_flags(report: QuantizeReport | None, metric: str | None) -> list[str]:
    """Those that hold `verify` to what `quantize` promised or measured."""
    if report and (limit := report.max_error or report.output_error):
        tolerance = TARGET_MARGIN * limit
    elif report and {layer.encoding_after for layer in report.layers} - {"float16", "float32"}:
        tolerance = default_limit(metric, INTEGER_ERROR)
    else:
        tolerance = default_limit(metric, FLOAT16_ERROR)
    return ["--tolerance", f"{tolerance:.2g}", *(["--metric", metric] if metric else [])]


def _say_placement(report: SaveReport, verbose: bool) -> None:
    if report.external_records:
        say(f"The weight file holds the weights of {count(report.external_records, 'op')}.")
        if report.shared_bytes:
            say(f"Equal weights are stored only once, which saves {size(report.shared_bytes)}.")
    elif report.after.weights and not report.after.weight_bytes:
        say("No weights could move, so the weight file is empty, and the model does not need it.")
    for kept in report.kept_inline:
        if verbose or kept.bytes > _WORTH_A_LINE * _total(report.after):
            ops = f"{count(len(kept.ops), 'op')}, such as '{kept.ops[0]}'"
            say(f"{size(kept.bytes)} stayed in the model file, because {kept.reason} ({ops}).")


def _say_optimized(report: OptimizeReport, verbose: bool) -> None:
    if not report.changes:
        say(f"No pass found anything to change in its {count(report.ops_before, 'op')}.")
        return
    say(f"Optimized from {count(report.ops_before, 'op')} to {report.ops_after:,}.")
    if verbose:
        before, after = report.op_counts_before, report.op_counts_after
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        rows = [(name, f"{before.get(name, 0):,}", f"{after.get(name, 0):,}") for name in changed]
        say_table([("op", "before", "after"), *rows], "<>>")
        say()
        say_table([("pass", "changes"), *((name, f"{number:,}") for name, number in report.changes.items())], "<>")


def _say_quantized(report: QuantizeReport, verbose: bool) -> None:
    after, counts = sum(report.bytes_after.values()), Counter(layer.encoding_after for layer in report.layers)
    encodings = ", ".join(f"{count(number, 'layer')} as {encoding}" for encoding, number in counts.most_common())
    say(f"Encoded {encodings}." if report.layers else "No layer needed another encoding.")
    if int8 := report.int8:
        say(
            f"In int8: {int8.convolutions:,} of {count(int8.all_convolutions, 'convolution')} and "
            f"{int8.multiply_add_share:.1%} of the multiply-adds, with {count(int8.casts, 'cast')}."
        )
    _say_error(report)
    if verbose:
        _say_layers(report)
    elif report.layers and report.output_error is None and not (report.language or report.embedding):
        worst = max(report.layers, key=lambda layer: layer.error)
        if any(layer.encoding_after.startswith("int") for layer in report.layers) and not report.unmeasured:
            say("The model was not run, so the error of its outputs is unmeasured.")
        say(f"The weights of the layer '{worst.name}' changed most, by {worst.error:.2%}. --verbose lists every layer.")
        for reason, number in Counter(layer.note for layer in report.layers if layer.note).most_common(_MAX_REASONS):
            say(f"For {count(number, 'layer')}: {reason}.")
    by_reason = defaultdict(list)
    for layer in report.left_alone:
        by_reason[layer.reason].append(layer)
    for reason, layers in by_reason.items():
        if (nbytes := sum(layer.bytes for layer in layers)) > _WORTH_A_LINE * after or verbose:
            say(f"Left alone, {size(nbytes)} in {some_names((layer.name for layer in layers), 1)}: {reason}.")


def _say_error(report: QuantizeReport) -> None:
    if report.unmeasured:
        say(f"The error is unmeasured, because the model could not be run: {report.unmeasured}.")
    if report.output_error is None:
        return
    limit = "" if report.max_error is None else f", within the limit of {report.max_error:g}"
    say(f"The output error is {report.output_error:.3g}{limit}.")
    say(f"That is the {report.measure}, on {report.measured_on}.")
    if widened := sorted((layer for layer in report.layers if layer.widened), key=lambda layer: -layer.bytes_after):
        how = "compute in float" if report.int8 else "got more bits"
        names = some_names((layer.name for layer in widened), 1)
        say(f"To meet the limit, {len(widened):,} of {count(len(report.layers), 'layer')} {how}: {names}.")


def _say_layers(report: QuantizeReport) -> None:
    rows = [("encoding", "block", "size", "error", "layer")]
    for layer in report.layers:
        note = "widened to meet the limit" if layer.widened else layer.note
        name = layer.name + (f" ({note})" if note else "")
        rows.append(
            (layer.encoding_after, str(layer.block or "-"), size(layer.bytes_after), f"{layer.error:.2%}", name)
        )
    say_table(rows, "<>>><")
    say()
    before, after = report.bytes_before, report.bytes_after
    totals = [(name, size(before.get(name, 0)), size(after.get(name, 0))) for name in before | after]
    say_table([("weights", "before", "after"), *totals], "<>>")


def say_notes(notes: Iterable[str], verbose: bool) -> None:
    say_some([f"Note: {note}." for note in dict.fromkeys(notes)], verbose, limit=8)


def say_min_runtime(report: SaveReport | InspectReport | CheckReport) -> None:
    release, reason = report.min_runtime, report.min_runtime_reason
    needs = f"an MNN after {release[1:]}" if release.startswith(">") else f"MNN {release} or later"
    say(f"Needs {needs}, for {reason}." if reason else f"Runs on {needs}.")


def _verdict(report: VerifyReport) -> str:
    measure, figures = report.judged_by, map(report.judged_error, report.outputs)
    if not report.ok and any(output.problem for output in report.outputs):
        return "the outputs do not match"
    worst = figure(max((each for each in figures if each is not None), default=None))
    return f"the {measure} is {worst}, {'within' if report.ok else 'outside'} the tolerance of {report.tolerance:g}"


def _say_verified(report: VerifyReport) -> None:
    """In a line, after a write."""
    samples = count(report.samples, "made-up sample" if report.made_up_inputs else "sample")
    say(f"Verified on {samples}: {_verdict(report)}.")
    if report.runtime:
        say(f"Run on {report.runtime}, against float32 here.")


def _is_unjudged(report: VerifyReport, output: OutputComparison) -> bool:
    return report.metric == "top1" and output.error is None


def say_comparison(report: VerifyReport, verbose: bool) -> None:
    say(f"{'Passed' if report.ok else 'Failed'}: {_verdict(report)}.")
    inputs = some((f"{name} {shape(dims)}" for name, dims in report.input_shapes.items()), 4)
    say(f"Compared on {count(report.samples, 'sample')}: {inputs}")
    if report.made_up_inputs:
        say(f"The inputs were made up, of {report.made_up_inputs}; --inputs takes real ones.")
    if report.runtime:
        say(f"Run on {report.runtime}, against float32 here.")
    worst_first = sorted(report.outputs, key=lambda output: (output.ok, -(report.judged_error(output) or 0)))
    shown = report.outputs if verbose or len(report.outputs) <= _MAX_OUTPUTS else worst_first[:_MAX_OUTPUTS]
    rows: list[tuple[str, ...]] = [("output", "relative L2", "worst sample", "max error", "cosine", "top-1", "KL", "")]
    rows += [
        (
            output.name,
            *map(figure, (output.relative_l2, output.worst_relative_l2, output.max_error)),
            figure(output.cosine, ".6f"),
            figure(output.top1_agreement, ".1%"),
            figure(output.kl_divergence),
            output.problem or ("differs" if not output.ok else "no classes" if _is_unjudged(report, output) else "ok"),
        )
        for output in shown
    ]
    say_table(rows, "<>>>>>><")
    if len(shown) < len(report.outputs):
        say(f"  These are the worst of {len(report.outputs):,} outputs; --verbose shows all.")
    if inner := [f"'{output.measured_at}' for {output.name}" for output in shown if output.measured_at]:
        say(f"The figures are those of {some(inner, 3)}. The ops after that were checked separately.")
    if report.perplexity:
        reference, other = (figure(each, ".4g") for each in report.perplexity)
        say(f"The perplexity is {reference} for the reference, and {other} for the other model.")
    say_notes(report.notes, verbose)
    if not report.ok and report.samples > 1 and report.worst_sample:
        say(f"They differ most on {report.worst_sample}.")
    if report.culprit:
        say(f"The difference starts at {report.culprit}.")
    if (
        not report.ok
        and report.tolerance == default_limit(report.metric, EXACT_ERROR)
        and not report.perplexity
        and not any(output.problem for output in report.outputs)
    ):
        tolerance = default_limit(report.metric, INTEGER_ERROR)
        say(f"Next: if the model is quantized, some error is expected. The usual limit is --tolerance {tolerance:g}.")
