"""An engine that answers with the range of each tensor, so that the tensors themselves never leave the child.

This file's text is run after that of worker.py, and keeps to the same limits.
"""

from __future__ import annotations

import json
import math
from typing import Any

if "ENGINES" not in globals():  # in the child, worker.py has defined them
    from graphopt.runtime.worker import ENGINES, ModuleEngine

LOWEST_OCTAVE, OCTAVES = -148, 277  # of float32, with its subnormals


def summarize(x: Any, by_octave: bool) -> list[float]:
    """Of its finite floats: the lowest, the highest, the sum of squares and the count. Then whether all are finite.

    With `by_octave`, that is followed by the number of values just under each power of two.
    """
    import numpy as np

    if x.dtype.kind != "f" or not x.size:
        return [math.inf, -math.inf, 0, 0, True]
    flat = x.ravel()
    low, high = float(flat.min()), float(flat.max())
    if not math.isfinite(high - low):
        summary = summarize(flat[np.isfinite(flat)], by_octave)
        summary[4] = False
        return summary
    with np.errstate(all="ignore"):
        squares = float(np.einsum("i,i->", flat, flat))
    if not 1e-30 < squares < math.inf:
        squares = float(np.square(flat, dtype=np.float64).sum())
    octaves = np.bincount(np.frexp(flat[flat != 0])[1] - LOWEST_OCTAVE, minlength=OCTAVES).tolist() if by_octave else []
    return [low, high, squares, flat.size, True, *octaves]


class RangeEngine(ModuleEngine):
    """For each output it gives the rank, the shape and the summary. `settings` lists those to count by octave."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__(job)
        self._by_octave = set(json.loads(job["settings"]))

    def _array(self, name: str, variable: Any) -> Any:
        import numpy as np

        x = super()._array(name, variable)
        return np.array([x.ndim, *x.shape, *summarize(x, name in self._by_octave)], np.float64)


ENGINES["ranges"] = RangeEngine
