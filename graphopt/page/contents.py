"""What the pages of `profile`, `diff` and `verify` show."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from graphopt.analysis.divergence import TensorError
from graphopt.analysis.reports import DiffReport, VerifyReport
from graphopt.mnn.document import Document
from graphopt.mnn.records import op_records
from graphopt.mnn.scope import scopes
from graphopt.page.writing import Page
from graphopt.profiling.report import ProfileReport
from graphopt.quant.float16 import FLOAT16_MAX, SMALLEST_NORMAL

_FLOAT16_LIMITS = [[FLOAT16_MAX, "float16's largest"], [SMALLEST_NORMAL, "its smallest normal"]]


def _chart(kind: str, title: str, key: str, limits: Sequence[Sequence[Any]] = ()) -> dict[str, Any]:
    return {"kind": kind, "title": title, "key": key, "limits": limits}


def _shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {dims}" for name, dims in shapes.items())


def profile_page(report: ProfileReport) -> Page:
    rows = [asdict(layer) for layer in report.layers]
    for row in rows:
        row["peak"] = None if row["low"] is None else max(-row["low"], row["high"])
        row["can_skip"] = row["output_error"] is not None if report.quantization else row["bytes"] > 0
    headroom = min((layer.float16_headroom for layer in report.layers if layer.float16_headroom), default=None)
    error = max((layer.output_error for layer in report.layers if layer.output_error), default=None)
    samples = f"Ranges are from {report.samples} sample(s)." if report.samples else "Pass --inputs to see ranges."
    return {
        "title": f"Profile of {report.model}",
        "summary": [
            ["Layers", len(rows), "count"],
            ["Weights", report.bytes, "bytes"],
            ["Multiply-adds", report.multiply_adds, "count"],
            ["Time", report.milliseconds, "time"],
            ["Float16 headroom", headroom, "times"],
            ["Worst layer's error", error, "number"],
        ],
        "notes": [f"Timed on {_shapes(report.input_shapes)}, on {report.runtime}. {samples}", *report.notes],
        "charts": [
            _chart("treemap", "Bytes", "bytes"),
            _chart("stacks", "Time by op", "milliseconds"),
            _chart("series", "Largest value, along the depth", "peak", _FLOAT16_LIMITS),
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
            ["float16_headroom", "Headroom", "times"],
            ["output_error", "Error", "number"],
        ],
        "rows": rows,
    }


def _ops(document: Document) -> dict[str, tuple[str, int]]:
    """The type and the bytes of each."""
    return {
        scope.op_name(op): (op.type.name, sum(map(document.size_of, op_records(scope, op))))
        for scope in scopes(document.net)
        for op in scope.ops
    }


def diff_page(report: DiffReport, a: Document, b: Document) -> Page:
    before, after = _ops(a), _ops(b)
    rows: dict[str, dict[str, Any]] = {
        name: {"name": name, "op": kind, "kind": "same", "count": 1, "said": []}
        for name, (kind, _) in (before | after).items()
    }
    for name, row in rows.items():
        row |= {side: ops[name][1] if name in ops else None for side, ops in (("before", before), ("after", after))}
    for difference in report.differences:
        if row := rows.get(difference.op or "", {}):
            row["kind"] = difference.kind if row["kind"] in ("same", difference.kind) else "changed"
            row["said"].append(difference.message)
            row["distance"] = difference.relative_l2 or row.get("distance")
    return {
        "title": f"{report.a} and {report.b}",
        "summary": [
            ["Differences", len(report.differences), "count"],
            ["Ops in A", report.ops_a, "count"],
            ["Ops in B", report.ops_b, "count"],
            ["Weights in A", sum(size for _, size in before.values()), "bytes"],
            ["Weights in B", sum(size for _, size in after.values()), "bytes"],
        ],
        "notes": [difference.message for difference in report.differences if difference.op not in rows],
        "charts": [
            _chart("treemap", "Bytes in A", "before"),
            _chart("treemap", "Bytes in B", "after"),
            _chart("stacks", "Ops by what changed", "count"),
            _chart("series", "Distance between the weights, along the depth", "distance"),
        ],
        "columns": [
            ["name", "Op", "text"],
            ["op", "Type", "text"],
            ["kind", "Change", "text"],
            ["before", "In A", "bytes"],
            ["after", "In B", "bytes"],
            ["distance", "Distance", "number"],
            ["said", "Details", "text"],
        ],
        "rows": [row | {"said": "; ".join(row["said"])} for row in rows.values()],
    }


def verify_page(report: VerifyReport, a: str, b: str, errors: Sequence[TensorError]) -> Page:
    def verdict(error: TensorError) -> str:
        return "within" if error.relative_l2 is not None and error.relative_l2 <= report.tolerance else "outside"

    where = f"{b} ran on {report.runtime}." if report.runtime else None
    first = report.first_difference and f"The models first part at '{report.first_difference}'."
    shown = f"The tensors that both models have by name are shown on the first sample: {_shapes(report.input_shapes)}."
    return {
        "title": f"{b} against {a}",
        "summary": [
            ["Verdict", "passes" if report.ok else "fails", "text"],
            ["Tolerance", report.tolerance, "number"],
            ["Samples", report.samples, "count"],
            *([output.name, output.problem or output.worst_relative_l2, "number"] for output in report.outputs[:9]),
        ],
        "notes": [*filter(None, [where, first, shown]), *report.notes],
        "charts": [
            _chart("series", "Error, along the depth", "relative_l2", [[report.tolerance, "tolerance"]]),
            _chart("series", "Largest value in the reference", "peak", _FLOAT16_LIMITS),
        ],
        "columns": [
            ["name", "Tensor", "text"],
            ["shape", "Shape", "shape"],
            ["peak", "Largest", "number"],
            ["relative_l2", "Error", "number"],
            ["kind", "Tolerance", "text"],
            ["problem", "Problem", "text"],
        ],
        "rows": [error._asdict() | {"kind": verdict(error)} for error in errors],
    }
