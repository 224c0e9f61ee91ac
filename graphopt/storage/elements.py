"""The types and shapes of stored tensors, in any format."""

import math
from typing import Any

from graphopt.errors import FormatError

ITEMSIZES = {
    "bool": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
}
MAX_AXES = 32  # NumPy 1's own limit
_MAX_ELEMENTS = 2**56


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    is_sizes = isinstance(shape, list | tuple) and all(type(size) is int and size >= 0 for size in shape)
    if not is_sizes or len(shape) > MAX_AXES or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise FormatError(f"'{name}' has the impossible shape {str(shape)[:80]}")
    return tuple(shape)
