"""`check`: find what would crash the runtime or mislead it, without running it."""

from graphopt.analysis.check.checker import check_model

__all__ = ["check_model"]
