"""What each op does to shapes, layouts and values. Each module registers a family of ops."""

from graphopt.inference import control, elementwise, reshape, select, sequences, spatial  # noqa: F401
from graphopt.inference.base import PURE_OPS, UNKNOWN, Call, Context, Fact, constant_fact

__all__ = ["PURE_OPS", "UNKNOWN", "Call", "Context", "Fact", "constant_fact"]
