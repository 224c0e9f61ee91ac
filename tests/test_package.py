import csv
import runpy
import subprocess
import sys

from importlinter.cli import lint_imports

import graphopt
from graphopt.mnn import tables
from graphopt.wire.flatbuf.table import Kind, OpenEnum, Table
from tests.support.places import FIXTURES, ROOT, SHARED, needs_shared


def test_the_generated_tables_are_fresh():
    script = runpy.run_path(str(ROOT / "schema" / "generate.py"))
    for suffix, (_, target) in script["TARGETS"].items():
        assert script["generate"](suffix) == target.read_text("utf-8"), "run `python schema/generate.py`"


def test_folders_import_only_from_those_below():
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_the_main_job_imports_nothing_slow(tmp_path):
    script = (
        "import sys; from graphopt.cli.main import run; run(sys.argv[1:]);"
        "print('slow:', {'numpy', 'networkx', 'rich', 'MNN', 'onnx'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "externalize", FIXTURES / "digits.mnn", "-o", tmp_path / "m.mnn"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("slow: set()\n")


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "reference" / "library.md").read_text("utf-8")
    assert [name for name in graphopt.__all__ if name not in manual] == []


@needs_shared
def test_the_schema_states_every_fact_of_the_wire_format():
    codes = {
        "bool": "?",
        "int8": "b",
        "uint8": "B",
        "uint16": "H",
        "int32": "i",
        "uint32": "I",
        "int64": "q",
        "float32": "f",
    }
    with open(SHARED / "mnn-wire-format.tsv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["name"] and row["note"] != "union tag"]
    widths = {row["owner"]: codes[row["type"]] for row in rows if row["kind"] == "enum"}
    for row in rows:
        owner, number, element = getattr(tables, row["owner"]), int(row["number"]), row["type"].strip("[]")
        if row["kind"] == "enum":
            assert owner[row["name"]] == number
        elif row["kind"] == "union":
            assert owner[number].__name__ == row["name"]
        else:
            (field,) = (field for field in owner.FIELDS if field.name == row["name"])
            assert field.slot == number
            assert (field.kind in (Kind.SCALARS, Kind.STRINGS, Kind.TABLES, Kind.BULK)) == ("[" in row["type"])
            assert field.code == (codes | widths).get(element, "I")
            assert (field.enum or field.table) is (None if field.members else getattr(tables, element, None))
            if field.kind is Kind.SCALAR:
                default = {"true": 1, "false": 0, "": 0}.get(row["default"], row["default"])
                expected = field.enum[default] if field.enum and default else float(default)
                assert getattr(owner(), field.name) == expected
    ours = sum(len(cls.FIELDS) for cls in Table.__subclasses__() if cls.__module__ == tables.__name__)
    members = sum(len(cls) for cls in OpenEnum.__subclasses__() if cls.__module__ == tables.__name__)
    assert ours + members + len(tables.OpParameter) == len(rows)
