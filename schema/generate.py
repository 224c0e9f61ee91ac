"""Write the tables of each format from its .fbs files: MNN's beside this script, and TFLite's in tflite/.

    python schema/generate.py

It reads the part of the FlatBuffers schema language that those files use.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SCHEMA = Path(__file__).resolve().parent
PACKAGE = SCHEMA.parent / "graphopt"
TARGETS = {
    ".mnn": (SCHEMA, PACKAGE / "mnn" / "tables.py"),
    ".tflite": (SCHEMA / "tflite", PACKAGE / "frontends" / "tflite" / "tables.py"),
}

SCALARS = {
    "bool": ("?", bool),
    "int8": ("b", int),
    "uint8": ("B", int),
    "uint16": ("H", int),
    "int32": ("i", int),
    "uint32": ("I", int),
    "int64": ("q", int),
    "uint64": ("Q", int),
    "float32": ("f", float),
}
DECLARATION = re.compile(
    r"^/// (?P<doc>.*)\n(?P<kind>table|enum|union) (?P<name>\w+)(?: : (?P<base>\w+))? \{(?P<body>[^}]*)\}",
    re.MULTILINE,
)
FIELD = re.compile(
    r"(?P<name>\w+): (?P<type>\[?\w+\]?)(?: = (?P<default>\S+))? \(id: (?P<slot>\d+)(?P<marks>[\w, ]*)\);"
)
MEMBER = re.compile(r"(?P<name>\w+) = (?P<number>\d+),")

HEADER = '''\
"""The tables and enums of the {suffix} format.

Generated from {folder}/*.fbs by `python schema/generate.py`. Do not edit.
"""

from __future__ import annotations

import builtins

from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Field, Kind, OpenEnum, Table
'''

_LIST_PROPERTY = '''
@property
def {0}s(self) -> builtins.list[int]:
    """`{0}Indexes`, or an empty list if that is absent."""
    return self.{0}Indexes or []'''
PROPERTIES = {"Op": [_LIST_PROPERTY.format("input"), _LIST_PROPERTY.format("output")]}


@dataclass
class Declaration:
    kind: str
    name: str
    doc: str
    base: str | None
    entries: list[re.Match[str]]


def parse(text: str) -> Iterator[Declaration]:
    found = list(DECLARATION.finditer(text))
    if len(found) != len(re.findall(r"^(?:table|enum|union|struct) ", text, re.MULTILINE)):
        raise ValueError("each table, enum and union needs one /// line above it; structs are not supported")
    for match in found:
        pattern = FIELD if match["kind"] == "table" else MEMBER
        entries = []
        for line in filter(None, (line.split("//")[0].strip() for line in match["body"].splitlines())):
            entry = pattern.fullmatch(line)
            if entry is None:
                raise ValueError(f"{match['name']}: cannot read {line!r}")
            entries.append(entry)
        yield Declaration(match["kind"], match["name"], match["doc"], match["base"], entries)


def describe(field: re.Match[str], known: dict[str, Declaration]) -> tuple[str, str]:
    """A field's annotation with its default, and the arguments that tell the codec its type."""
    name, default = field["type"].strip("[]"), field["default"]
    target = known.get(name)
    is_vector = field["type"].startswith("[")
    if name == "string":
        element, kind, details = "str", "STRINGS" if is_vector else "STRING", ""
    elif target is None:
        code, python_type = SCALARS[name]
        element, kind, details = python_type.__name__, "SCALARS" if is_vector else "SCALAR", f', "{code}"'
        if "bulk" in field["marks"]:
            return "Payload | None = None", f"Kind.BULK{details}"
        if not is_vector:
            value = default == "true" if python_type is bool else python_type(default or 0)
            return f"{element} = {value}", f"Kind.{kind}{details}"
    elif target.kind == "enum":
        element, kind = name, "SCALARS" if is_vector else "SCALAR"
        details = f', "{SCALARS[str(target.base)][0]}", enum={name}'
        if not is_vector:
            default = default or next(entry["name"] for entry in target.entries if entry["number"] == "0")
            return f"{name} = {name}.{default}", f"Kind.{kind}{details}"
    elif target.kind == "union":
        return "Table | None = None", f"Kind.UNION, members={name}"
    else:
        element, kind, details = name, "TABLES" if is_vector else "TABLE", f", table={name}"
    # Spelled in full because Attribute has a field named `list`.
    annotation = f"builtins.list[{element}]" if is_vector else element
    required = ", required=True" if "key" in field["marks"] else ""
    return f"{annotation} | None = None", f"Kind.{kind}{details}{required}"


def python_class(declaration: Declaration, base: str, members: list[str]) -> str:
    body = "\n\n".join(filter(None, [f'"""{declaration.doc}"""', "\n".join(members)]))
    return f"class {declaration.name}({base}):\n{textwrap.indent(body, '    ')}\n"


def generate(suffix: str) -> str:
    folder, _ = TARGETS[suffix]
    header = HEADER.format(suffix=suffix, folder=folder.relative_to(SCHEMA.parent).as_posix())
    known = {found.name: found for path in sorted(folder.glob("*.fbs")) for found in parse(path.read_text("utf-8"))}
    enums, tables, unions, fields = [], [], [], []
    for name, declaration in known.items():
        entries = declaration.entries
        if declaration.kind == "enum":
            enums.append(python_class(declaration, "OpenEnum", [f"{e['name']} = {e['number']}" for e in entries]))
        elif declaration.kind == "union":
            members = "".join(f"    {e['number']}: {e['name']},\n" for e in entries)
            unions.append(f"{name}: dict[int, type[Table]] = {{\n{members}}}\n")
        else:
            described = [(e["name"], e["slot"], *describe(e, known)) for e in entries]
            lines = [f"{n}: {hint}" for n, _, hint, _ in described]
            tables.append(python_class(declaration, "Table", [*lines, *PROPERTIES.get(name, ())]))
            rows = "".join(f'    Field("{n}", {slot}, {arguments}),\n' for n, slot, _, arguments in described)
            if rows:
                fields.append(f"{name}.FIELDS = (\n{rows})\n")
    # Tables refer to each other in cycles, so their fields are attached once all classes exist.
    return "\n\n".join([header, *enums, *tables, *unions, "".join(fields)])


if __name__ == "__main__":
    for suffix, (_, target) in TARGETS.items():
        target.write_text(generate(suffix), "utf-8", newline="\n")
