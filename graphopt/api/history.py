"""What has been done to a model, as far as later steps must know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from graphopt.compat.releases import Release
from graphopt.runtime.options import EXACT_ERROR
from graphopt.runtime.preprocessing import Preprocessing

if TYPE_CHECKING:
    from graphopt.runtime.samples import Samples

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class History:
    floor: Release | None = None  # once one has been asked for, every step keeps to it
    input_shapes: Shapes = field(default_factory=dict)  # that it was made for
    calibration: Samples | None = None  # that it was rounded for
    built_in: Preprocessing | None = None  # what it now does to the pixels of one input
    expected_error: float = EXACT_ERROR
    is_pooled: bool = False  # that error is of all samples together, as a search measures it
    old_names: Mapping[str, str] | None = None  # set once it is cut: what the whole called its renamed tensors


def fixed_shapes(shapes: Shapes | None) -> dict[str, Sequence[int]]:
    """A shape that opens a dimension says nothing of the size to run at."""
    return {name: shape for name, shape in (shapes or {}).items() if -1 not in shape}
