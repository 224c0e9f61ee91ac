"""The result of `diff`. It lives apart so that naming it does not import NumPy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Difference:
    kind: Literal["added", "removed", "changed", "weights"]
    op: str | None  # None for the model as a whole
    field: str | None
    message: str
    relative_l2: float | None = None  # between the decoded weights, where both have one shape


@dataclass(frozen=True)
class DiffReport:
    a: str
    b: str
    same: bool
    ops_a: int
    ops_b: int
    differences: list[Difference]
