"""The results of `optimize` and `cut`. They live apart so that naming them does not import NumPy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizeReport:
    """Ops are counted with those of subgraphs."""

    ops_before: int
    ops_after: int
    op_counts_before: dict[str, int]
    op_counts_after: dict[str, int]
    changes: dict[str, int]  # by pass, for those that changed anything
    notes: list[str]
    approximate_gain: int = 0  # how many more ops `approximate` would remove
    lossy: bool = False  # float16 weights were rounded again, or GELU was approximated with tanh


@dataclass(frozen=True)
class CutReport:
    ops_before: int
    ops_after: int
    inputs: list[str]
    outputs: list[str]
    notes: list[str]
