"""Per-layer rules, and their TOML file. docs/reference/quantize.md defines the format."""

import glob
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from graphopt.errors import FormatError, OptionError, file_errors
from graphopt.quantization.options import BIT_WIDTHS
from graphopt.text import some_names

VERSION = 2  # which has `int8`. A recipe without that is written as version 1
MAX_RECIPE_BYTES = 16 << 20
_SAVED_LINE = r'|\[\[rule]]|layers = \[|    ".*",|]|(version|bits|block|symmetric|fp16_scales|int8|skip) = \w+'
_TYPE_NAMES = {int: "a whole number", bool: "true or false"}
_TYPES = {"bits": int, "block": int, "symmetric": bool, "fp16_scales": bool, "int8": bool, "skip": bool}


class Setting(NamedTuple):
    """What is asked of a layer."""

    bits: int | None = None  # 16 and 32 are floats; None leaves it as it is
    block: int | None = 0  # 0 for a whole output channel; None for what suits the bits
    symmetric: bool = False
    fp16_scales: bool = False
    int8: bool = False  # it computes in int8


class RecipeRule(NamedTuple):
    label: str  # for messages
    patterns: list[str]
    changes: dict[str, Any]  # to the Setting that the options give


def read_recipe(path: str | os.PathLike[str]) -> list[RecipeRule]:
    with file_errors("read", path), Path(path).open("rb") as file:
        data = file.read(MAX_RECIPE_BYTES + 1)
    if len(data) > MAX_RECIPE_BYTES:
        raise FormatError(f"{path} is over {MAX_RECIPE_BYTES >> 20} MiB, too large for a recipe")
    try:
        recipe = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not TOML in UTF-8: {error}") from error
    if recipe.get("version", VERSION) not in range(1, VERSION + 1):
        raise FormatError(f"{path} has version {recipe['version']!r}, but this graphopt reads 1 to {VERSION}")
    rules = recipe.get("rule")
    are_tables = isinstance(rules, list) and all(isinstance(rule, dict) for rule in rules)
    if not (rules and are_tables) or recipe.keys() - {"version", "rule"}:
        raise FormatError(f"{path} must hold [[rule]] tables, and nothing else but `version`")
    return [_rule(f"rule {number} of {path}", rule) for number, rule in enumerate(rules, 1)]


def _rule(label: str, table: dict[str, Any]) -> RecipeRule:
    patterns = table.pop("layers", None)
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not patterns or not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise FormatError(f"{label} needs `layers`: a name or a glob, or a list of them")
    for key, value in table.items():
        if key not in _TYPES:
            raise FormatError(f"{label} has the unknown key `{key}`; the keys are layers, {', '.join(_TYPES)}")
        if type(value) is not _TYPES[key]:
            raise FormatError(f"{label}: `{key}` must be {_TYPE_NAMES[_TYPES[key]]}, not {value!r}")
    if table.get("bits", 8) not in BIT_WIDTHS or table.get("block", 0) < 0:
        raise FormatError(f"{label}: `bits` must be 2 to 8, 16 or 32, and `block` cannot be negative")
    if table.pop("skip", False):
        if table:
            raise FormatError(f"{label} skips its layers, so it cannot also set `{next(iter(table))}`")
        table["bits"] = None
    if table.get("int8") and table.keys() - {"int8"}:
        raise FormatError(f"{label} sets `int8 = true`, which decides the encoding; remove its other keys")
    if "int8" in table or "bits" in table:  # a layer that is given a bit width computes in float
        table = {"int8": False, "bits": 8} | table
    return RecipeRule(label, patterns, table)


def assign(
    rules: Sequence[RecipeRule], names: Sequence[str], others: Sequence[str], by_tensor: Mapping[str, Collection[str]]
) -> dict[str, RecipeRule]:
    """The first rule that matches each name. A pattern that would do nothing is an error; `others` may excuse it.

    A pattern that matches no name is tried on the tensors in `by_tensor`, which gives the layers that write each.
    """
    assigned: dict[str, RecipeRule] = {}
    known = {*names, *others}
    for rule in rules:
        found = set()
        for pattern in rule.patterns:
            own = _matching(pattern, known)
            if not own:
                own = {name for tensor in _matching(pattern, by_tensor) for name in by_tensor[tensor]}
            if not own:
                nearest = some_names(get_close_matches(pattern, sorted(known), cutoff=0)) or "none"
                raise OptionError(f"{rule.label}: '{pattern}' matches no layer; the nearest names are {nearest}")
            found |= own
        if all(name in assigned for name in found):
            raise OptionError(
                f"{rule.label} does nothing: the first rule that matches wins, and earlier ones take all its layers"
            )
        assigned |= {name: rule for name in found if name not in assigned}
    return assigned


def _matching(pattern: str, names: Collection[str]) -> set[str]:
    return {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}


def write_recipe(settings: Mapping[str, Setting]) -> str:
    by_setting: dict[Setting, list[str]] = {}
    for name, setting in settings.items():
        by_setting.setdefault(setting, []).append(name)
    lines = [f"version = {VERSION if any(setting.int8 for setting in by_setting) else 1}"]
    for setting, names in by_setting.items():
        lines += ["", "[[rule]]", *(f"{key} = {json.dumps(value)}" for key, value in _keys(setting).items())]
        lines += ["layers = [", *(f"    {_quoted(name)}," for name in names), "]"]
    return "\n".join(lines) + "\n"


def _keys(setting: Setting) -> dict[str, Any]:
    if setting.int8:
        return {"int8": True}
    if setting.bits is None:
        return {"skip": True}
    keys = ["bits"] if setting.bits > 8 else ["bits", "block", "symmetric", "fp16_scales"]
    return {key: getattr(setting, key) for key in keys}


def _quoted(name: str) -> str:
    """A TOML string that matches just this name. A byte that is not text can only be matched by `?`."""
    text = "".join("?" if "\ud800" <= char <= "\udfff" else char for char in glob.escape(name))
    escaped = (char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08X}" for char in text)
    return f'"{"".join(escaped)}"'


def is_saved_recipe(data: bytes) -> bool:
    """Whether `write_recipe` made it. One that the user wrote, or added comments to, could not be made again."""
    lines = data.decode("utf-8-sig", "replace").splitlines()
    return bool(lines) and lines[0].startswith("version = ") and all(re.fullmatch(_SAVED_LINE, x) for x in lines)
