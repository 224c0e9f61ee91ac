"""What the page of `diff` shows."""

from graphopt.analysis.diff.compare import Comparison, OpChange
from graphopt.analysis.html.parts import Page, Row, base_name, chart


def diff_page(comparison: Comparison) -> Page:
    report, ops = comparison
    return {
        "title": f"A: {base_name(report.a)}, B: {base_name(report.b)}",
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
            chart("treemap", "Bytes in A", "before"),
            chart("treemap", "Bytes in B", "after"),
            chart("stacks", "Ops by what changed", "count", by="group"),
            chart("series", "Distance between the weights, along the depth", "distance"),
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
