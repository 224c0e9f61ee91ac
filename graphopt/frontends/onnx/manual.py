"""The table of supported ops in docs/reference/convert.md."""

from graphopt.frontends.onnx import ops as ops  # fills LOWERINGS
from graphopt.frontends.onnx.node import LOWERINGS
from graphopt.frontends.onnx.quantized.expansions import EXPANSIONS


def table_of_ops() -> str:
    """A row for each family of ops that have no limits, and one for each set of ops that share theirs."""
    rows: dict[tuple[str, str], list[str]] = {}
    for op, (lower, limits) in sorted(LOWERINGS.items()):
        rows.setdefault((lower.__module__.rpartition(".")[2].capitalize(), limits), []).append(op)
    rows["Quantized", "[Between floats](int8.md#quantized-onnx)"] = ["DynamicQuantizeLinear", *sorted(EXPANSIONS)]
    lines = [f"| {family} | {', '.join(names)} | {limits} |" for (family, limits), names in sorted(rows.items())]
    return "\n".join(["| Family | Ops | Limits |", "|---|---|---|", *lines]) + "\n"
