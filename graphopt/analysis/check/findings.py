"""Shorthand for the two kinds of finding."""

from graphopt.analysis.check.report import Finding


def error(code: str, message: str) -> Finding:
    return Finding("error", code, message)


def warning(code: str, message: str) -> Finding:
    return Finding("warning", code, message)
