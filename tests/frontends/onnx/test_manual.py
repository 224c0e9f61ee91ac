from graphopt.frontends.onnx.manual import table_of_ops
from tests.support.places import ROOT

MANUAL = ROOT / "docs" / "reference" / "convert.md"


def fresh_manual():
    prose, marker, _ = MANUAL.read_text("utf-8").partition("-->\n")
    return f"{prose}{marker}\n{table_of_ops()}"


def test_the_table_of_ops_is_fresh():
    assert MANUAL.read_text("utf-8") == fresh_manual(), "run `python -m tests.frontends.onnx.test_manual`"


if __name__ == "__main__":
    MANUAL.write_text(fresh_manual(), "utf-8")
