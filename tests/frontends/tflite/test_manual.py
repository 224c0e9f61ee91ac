import graphopt.frontends.tflite.ops  # noqa: F401 (fills LOWERINGS)
from graphopt.frontends.tflite.node import LOWERINGS
from tests.support.places import ROOT

MANUAL = ROOT / "docs" / "reference" / "tflite.md"


def fresh_manual():
    rows = {}
    for op, (lower, limits) in sorted(LOWERINGS.items()):
        rows.setdefault((lower.__module__.rpartition(".")[2].capitalize(), limits), []).append(op)
    lines = [f"| {family} | {', '.join(names)} | {limits} |\n" for (family, limits), names in sorted(rows.items())]
    prose, marker, _ = MANUAL.read_text("utf-8").partition("-->\n")
    return f"{prose}{marker}\n| Family | Ops | Limits |\n|---|---|---|\n{''.join(lines)}"


def test_the_table_of_ops_is_fresh():
    assert MANUAL.read_text("utf-8") == fresh_manual(), "run `python -m tests.frontends.tflite.test_manual`"


if __name__ == "__main__":
    MANUAL.write_text(fresh_manual(), "utf-8")
