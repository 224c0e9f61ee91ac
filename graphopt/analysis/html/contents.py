"""What the pages of `profile`, `diff` and `verify` show. Pages get shared, so files go by their base names."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from graphopt.analysis.diff.compare import Comparison, OpChange
from graphopt.analysis.html.families import FAMILY_COLORS, family_of
from graphopt.analysis.html.writer import Page
from graphopt.analysis.profile.advice import commands, overflow_warning, sample_arguments
from graphopt.analysis.profile.report import LayerProfile, ProfileReport
from graphopt.analysis.reports import OutputComparison, VerifyReport
from graphopt.analysis.verify.divergence import TensorError
from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL

Row = dict[str, Any]

_FLOAT16_LIMITS = [[FLOAT16_MAX, "float16's largest"], [SMALLEST_NORMAL, "its smallest normal"]]


def _chart(kind: str, title: str, key: str, **options: Any) -> dict[str, Any]:
    return {"kind": kind, "title": title, "key": key, "limits": [], **options}


def _shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {dims}" for name, dims in shapes.items())


def _base_name(path: str | os.PathLike[str]) -> str:
    return Path(path).name or "."


def _sentences(notes: Sequence[str], *paths: str) -> list[str]:
    """A report's notes, as the command prints them, but without the folders of `paths`."""
    for path in sorted(paths, key=len, reverse=True):
        notes = [note.replace(path, _base_name(path)) for note in notes]
    return [f"Note: {note}." for note in notes]


def profile_page(report: ProfileReport, options: Mapping[str, Any]) -> Page:
    """`options` are those that `profile` was given."""
    headroom = min((layer.float16_headroom for layer in report.layers if layer.float16_headroom), default=None)
    error = max((layer.output_error for layer in report.layers if layer.output_error), default=None)
    ran = f"{'Run' if report.milliseconds is None else 'Timed'} on {_shapes(report.input_shapes)}, on {report.runtime}."
    ranges = f"Ranges are from {report.samples} sample(s)." if report.samples else "Pass --inputs to see ranges."
    name, inputs = _base_name(report.model), options.get("inputs")
    samples = sample_arguments(_base_name(inputs) if isinstance(inputs, str | os.PathLike) else None, options)
    return {
        "title": f"Profile of {name}",
        "summary": [
            ["Layers", len(report.layers), "count"],
            ["Weights", report.bytes, "bytes"],
            ["Multiply-adds", report.multiply_adds, "count"],
            ["Time", report.milliseconds, "time"],
            ["Float16 headroom", headroom, "times"],
            ["Worst layer's error", error, "number"],
        ],
        "warning": overflow_warning(report),
        "commands": commands(replace(report, model=name), samples),
        "notes": [f"{ran} {ranges}", *_sentences(report.notes, report.model)],
        "colors": FAMILY_COLORS,
        "charts": [
            _chart("treemap", "Bytes", "bytes"),
            _chart("stacks", "Time by op", "milliseconds", by="kind"),
            _chart(
                "series", "Largest value in each layer, along the depth", "peak", limits=_FLOAT16_LIMITS, flags=True
            ),
            _chart("series", f"Error at the outputs, each layer alone with {report.quantization}", "output_error"),
        ],
        "columns": [
            ["name", "Layer", "text"],
            ["kind", "Op", "text"],
            ["shape", "Shape", "shape"],
            ["bytes", "Bytes", "bytes"],
            ["multiply_adds", "Multiply-adds", "count"],
            ["milliseconds", "Time", "time"],
            ["low", "Least", "number"],
            ["high", "Most", "number"],
            ["peak", "Peak inside", "number"],
            ["float16_headroom", "Headroom", "times"],
            ["output_error", "Error", "number"],
        ],
        "rows": [_layer_row(layer, report) for layer in report.layers],
    }


def _layer_row(layer: LayerProfile, report: ProfileReport) -> Row:
    return asdict(layer) | {
        "group": family_of(layer.kind),
        # Not the peak of its output: a convolution may overflow inside, and the headroom counts that.
        "peak": layer.float16_headroom and FLOAT16_MAX / layer.float16_headroom,
        "is_flagged": layer.overflows,
        "can_skip": layer.output_error is not None if report.quantization else layer.bytes > 0,
    }


def diff_page(comparison: Comparison) -> Page:
    report, ops = comparison
    return {
        "title": f"A: {_base_name(report.a)}, B: {_base_name(report.b)}",
        "summary": [
            ["Differences", len(report.differences), "count"],
            ["Ops in A", report.ops_a, "count"],
            ["Ops in B", report.ops_b, "count"],
            ["Weights in A", sum(op.a.nbytes for op in ops if op.a), "bytes"],
            ["Weights in B", sum(op.b.nbytes for op in ops if op.b), "bytes"],
        ],
        "notes": [difference.message for difference in report.differences if difference.op is None],
        "colors": {"changed": "orange", "removed": "purple", "added": "blue", "same": "gray"},
        "charts": [
            _chart("treemap", "Bytes in A", "before"),
            _chart("treemap", "Bytes in B", "after"),
            _chart("stacks", "Ops by what changed", "count", by="group"),
            _chart("series", "Distance between the weights, along the depth", "distance"),
        ],
        "columns": [
            ["name", "Op", "text"],
            ["type", "Type", "text"],
            ["group", "Change", "text"],
            ["before", "In A", "bytes"],
            ["after", "In B", "bytes"],
            ["distance", "Distance", "number"],
            ["details", "Details", "text"],
        ],
        "rows": [_op_row(op, place) for place, op in sorted(enumerate(ops), key=lambda each: each[1].rank)],
    }


def _op_row(op: OpChange, place: int) -> Row:
    types = dict.fromkeys(side.type for side in (op.a, op.b) if side)
    return {
        "name": op.name,
        "place": place,
        "type": " -> ".join(types),
        "group": op.kind,
        "count": 1,
        "before": op.a and op.a.nbytes,
        "after": op.b and op.b.nbytes,
        "distance": next((detail.relative_l2 for detail in op.details if detail.relative_l2), None),
        "details": "\n".join(detail.text for detail in op.details),
    }


def verify_page(report: VerifyReport, a: str, b: str, errors: Sequence[TensorError]) -> Page:
    """`errors` are those of the tensors on the worst sample."""
    outputs = sorted(report.outputs, key=lambda output: (output.ok, -_or_infinity(_judged_error(output, report))))
    worst_sample = report.worst_sample if report.samples > 1 else None
    notes = [f"Compared on {_shapes(report.input_shapes)}."]
    notes += [f"The inputs were made up: {report.made_up_inputs}."] * bool(report.made_up_inputs)
    notes += [f"{_base_name(b)} ran on {report.runtime}."] * bool(report.runtime)
    notes += ["The tolerance is for all samples together."] * report.pooled
    notes += ["The last table has the outputs as judged, and other tensors on the worst sample."] * bool(errors)
    perplexity = report.perplexity or [None, None]
    return {
        "title": f"{_base_name(b)} against {_base_name(a)}",
        "summary": [
            ["Verdict", "passes" if report.ok else "fails", "text"],
            ["Tolerance", report.tolerance, "number"],
            ["Outputs outside it", f"{sum(not output.ok for output in outputs)} of {len(outputs)}", "text"],
            ["Samples", report.samples, "count"],
            ["Worst sample", worst_sample and _base_name(worst_sample), "text"],
            ["Perplexity", perplexity[1], "perplexity"],
            ["The reference's perplexity", perplexity[0], "perplexity"],
        ],
        "warning": report.culprit and f"The models first part at {report.culprit}.",
        "notes": [*notes, *_sentences(report.notes, a, b)],
        "outputs": {
            "columns": [
                ["name", "Output", "text"],
                ["relative_l2", "Relative L2", "number"],
                ["worst_relative_l2", "Worst sample", "number"],
                ["max_error", "Max error", "number"],
                ["cosine", "Cosine", "cosine"],
                ["top1_agreement", "Top-1", "percent"],
                ["kl_divergence", "KL", "number"],
                ["verdict", "Tolerance", "text"],
                ["problem", "Problem", "text"],
            ],
            "rows": [asdict(each) | {"verdict": _verdict(each.ok), "is_flagged": not each.ok} for each in outputs],
        },
        "colors": {"within": "green", "outside": "red", "not judged": "gray"},
        "charts": [
            _chart("series", "Error, along the depth", "error", limits=[[report.tolerance, "tolerance"]], flags=True),
            _chart(
                "series", "Largest value of each tensor in the reference", "peak", limits=_FLOAT16_LIMITS, color="gray"
            ),
        ],
        "columns": [
            ["name", "Tensor", "text"],
            ["op", "Computed by", "text"],
            ["shape", "Shape", "shape"],
            ["peak", "Largest", "number"],
            ["error", "Error", "number"],
            ["group", "Tolerance", "text"],
            ["problem", "Problem", "text"],
        ],
        "rows": _tensor_rows(report, errors) if errors else [],
        "chosen": report.first_difference,
    }


def _verdict(is_within: bool) -> str:
    return "within" if is_within else "outside"


def _or_infinity(error: float | None) -> float:
    return math.inf if error is None else error


def _judged_error(output: OutputComparison, report: VerifyReport) -> float | None:
    """The figure that the tolerance applies to."""
    if report.perplexity:
        return output.kl_divergence
    return output.relative_l2 if report.pooled else output.worst_relative_l2


def _tensor_rows(report: VerifyReport, errors: Sequence[TensorError]) -> list[Row]:
    rows: dict[str, Row] = {}
    for tensor in errors:
        is_within = _or_infinity(tensor.error) <= report.tolerance
        # Only outputs decide the verdict. Inner tensors may differ in a model that passes, as when a scale has moved.
        group = "not judged" if report.ok and not is_within else _verdict(is_within)
        rows[tensor.name] = tensor._asdict() | {"group": group}
    for output in report.outputs:
        judged = {"error": _judged_error(output, report), "problem": output.problem, "group": _verdict(output.ok)}
        rows[output.name] = rows.get(output.name, {"name": output.name}) | judged
    return [row | {"is_flagged": row["group"] == "outside"} for row in rows.values()]
