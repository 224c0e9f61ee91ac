"""The bounds of a ReLU6, which serves as any clip. OpenCL prints them into its kernel's source, with six decimals."""

import math

LARGEST_FLOAT = (2 - 2**-23) * 2.0**127


def finite_bounds(low: float, high: float) -> tuple[float, float]:
    """`inf` does not compile."""
    return max(low, -LARGEST_FLOAT), min(high, LARGEST_FLOAT)


def survives_printing(bound: float) -> bool:
    return math.isclose(round(bound, 6), bound, rel_tol=1e-4)
