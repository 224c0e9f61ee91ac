"""The parts that pages are made of. Pages get shared, so files go by their base names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL

Page = dict[str, Any]  # as page.js describes it
Row = dict[str, Any]

FLOAT16_LIMITS = [[FLOAT16_MAX, "float16's largest"], [SMALLEST_NORMAL, "its smallest normal"]]


def chart(kind: str, title: str, key: str, **options: Any) -> dict[str, Any]:
    return {"kind": kind, "title": title, "key": key, "limits": [], **options}


def shapes_text(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {dims}" for name, dims in shapes.items())


def base_name(path: str | os.PathLike[str]) -> str:
    return Path(path).name or "."


def note_sentences(notes: Sequence[str], *paths: str) -> list[str]:
    """A report's notes, as the command prints them, but without the folders of `paths`."""
    for path in sorted(paths, key=len, reverse=True):
        notes = [note.replace(path, base_name(path)) for note in notes]
    return [f"Note: {note}." for note in notes]
