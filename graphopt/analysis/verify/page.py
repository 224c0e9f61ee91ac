"""What the page of `verify` shows."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from graphopt.analysis.html.parts import FLOAT16_LIMITS, Page, Row, base_name, chart, note_sentences, shapes_text
from graphopt.analysis.verify.divergence import TensorError
from graphopt.analysis.verify.report import VerifyReport
from graphopt.runtime.options import relative_l2_at


def verify_page(report: VerifyReport, a: str, b: str, errors: Sequence[TensorError]) -> Page:
    """`errors` are those of the tensors on the worst sample."""
    outputs = sorted(report.outputs, key=lambda output: (output.ok, -_or_infinity(report.judged_error(output))))
    worst_sample = report.worst_sample if report.samples > 1 else None
    notes = [f"Compared on {shapes_text(report.input_shapes)}."]
    notes += [f"The inputs were made up: {report.made_up_inputs}."] * bool(report.made_up_inputs)
    notes += [f"{base_name(b)} ran on {report.runtime}."] * bool(report.runtime)
    notes += [f"The error is {report.measure}."] * (report.measure != "relative L2" and not report.perplexity)
    notes += ["The tolerance is for all samples together."] * report.pooled
    notes += ["The last table has the outputs as judged, and other tensors on the worst sample."] * bool(errors)
    perplexity = report.perplexity or [None, None]
    return {
        "title": f"{base_name(b)} against {base_name(a)}",
        "summary": [
            ["Verdict", "passes" if report.ok else "fails", "text"],
            ["Tolerance", report.tolerance, "number"],
            ["Outputs outside it", f"{sum(not output.ok for output in outputs)} of {len(outputs)}", "text"],
            ["Samples", report.samples, "count"],
            ["Worst sample", worst_sample and base_name(worst_sample), "text"],
            ["Perplexity", perplexity[1], "perplexity"],
            ["The reference's perplexity", perplexity[0], "perplexity"],
        ],
        "warning": report.culprit and f"The difference starts at {report.culprit}.",
        "notes": [*notes, *note_sentences(report.notes, a, b)],
        "outputs": {
            "columns": [
                ["name", "Output", "text"],
                ["relative_l2", "Relative L2", "number"],
                ["worst_relative_l2", "Worst sample", "number"],
                ["max_error", "Max error", "number"],
                ["cosine", "Cosine", "cosine"],
                ["top1_agreement", "Top-1", "percent"],
                ["kl_divergence", "KL", "number"],
                *[["error", "By the metric", "number"]] * (report.metric != "l2"),
                *[["measured_at", "Measured at", "text"]] * any(output.measured_at for output in outputs),
                ["verdict", "Tolerance", "text"],
                ["problem", "Problem", "text"],
            ],
            "rows": [asdict(each) | {"verdict": _verdict(each.ok), "is_flagged": not each.ok} for each in outputs],
        },
        "colors": {"within": "green", "outside": "red", "not judged": "gray"},
        "charts": [
            chart("series", "Error, along the depth", "error", limits=[[_limit(report), "tolerance"]], flags=True),
            chart(
                "series", "Largest value of each tensor in the reference", "peak", limits=FLOAT16_LIMITS, color="gray"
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


def _limit(report: VerifyReport) -> float:
    """For the chart and the last table, which show the relative L2 error whatever the metric."""
    return relative_l2_at(report.metric, report.tolerance)


def _verdict(is_within: bool) -> str:
    return "within" if is_within else "outside"


def _or_infinity(error: float | None) -> float:
    return math.inf if error is None else error


def _tensor_rows(report: VerifyReport, errors: Sequence[TensorError]) -> list[Row]:
    rows: dict[str, Row] = {}
    for tensor in errors:
        is_within = _or_infinity(tensor.error) <= _limit(report)
        # Only outputs decide the verdict. Inner tensors may differ in a model that passes, as when a scale has moved.
        group = "not judged" if report.ok and not is_within else _verdict(is_within)
        rows[tensor.name] = tensor._asdict() | {"group": group}
    for output in report.outputs:
        error = report.judged_error(output) if report.metric == "l2" else output.relative_l2
        judged = {"error": error, "problem": output.problem, "group": _verdict(output.ok)}
        rows[output.name] = rows.get(output.name, {"name": output.name}) | judged
    return [row | {"is_flagged": row["group"] == "outside"} for row in rows.values()]
