"""Shorthand for the two kinds of finding."""

from collections.abc import Sequence

from graphopt.analysis.reports import Finding


def error(code: str, message: str) -> Finding:
    return Finding("error", code, message)


def warning(code: str, message: str) -> Finding:
    return Finding("warning", code, message)


def some_of(places: Sequence[str]) -> str:
    return places[0] + (f" and {len(places) - 1:,} more" if len(places) > 1 else "")
