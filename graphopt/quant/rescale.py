"""Multiply a convolution's weights by factors, without changing their encoding or losing more than must be."""

from typing import NamedTuple

import numpy as np

from graphopt.mnn.encodings import Idst
from graphopt.mnn.records import Segment, segments
from graphopt.mnn.tables import Convolution2D
from graphopt.mnn.values import Array, Values, convolution_weights, grid_of, stored_values
from graphopt.storage.payload import Payload
from graphopt.storage.spill import Spill


class _Origin(NamedTuple):
    values: Values
    factors: Array


class Rescaler:
    """Remembers what it made each payload from, so that values which are scaled again and again are rounded once."""

    def __init__(self) -> None:
        self._spill = Spill()
        self._origins: dict[Payload, _Origin] = {}
        self.may_round_halves = False
        self.met_inexact_halves = False  # float16 weights that had to be rounded again, or would have had to

    def rescale(self, conv: Convolution2D, factors: Array) -> bool:
        """`factors` has a row for each entry of the weights' first axis, and one column or one for each of the second.

        False if the encoding cannot take them.
        """
        quan, (data, alpha, *_) = conv.quanParameter, segments(conv)
        if (factors == 1).all():
            return True
        if quan is None or quan.type == Idst.FLOAT16:
            return self._scale(data, "float32" if quan is None else "float16", factors)
        if quan.type == Idst.SPARSE_PACKED or quan.index is not None:
            return False  # where their zeros lie depends on the scales, or on the processor's block size
        # Every weight is linear in its group's scale and offset, so those alone change.
        groups = grid_of(conv, convolution_weights(conv).size).groups
        column = factors[:1, :1] if (factors == factors[0, 0]).all() else factors[:, :1]
        if (factors != factors[:, :1]).any() or groups % len(column):
            return False
        if alpha.itemsize == 2:
            return False  # rounding an offset again would shift its whole group one way, and those errors add up
        return self._scale(alpha, "float32", np.repeat(column, groups // len(column), 0))

    def _scale(self, segment: Segment, dtype: str, factors: Array) -> bool:
        assert segment.payload is not None
        values, earlier = self._origins.get(segment.payload) or (stored_values(segment.payload, dtype), np.ones(1))
        factors = factors * earlier
        rows, columns = factors.shape
        is_refused = is_inexact = False

        def scaled_rows(chunk: Array, done: int) -> bytes:
            nonlocal is_refused, is_inexact
            block = chunk.reshape(-1, columns, values.size // rows // columns)
            with np.errstate(all="ignore"):
                exact = block * factors[done : done + len(block), :, None].astype(np.float32)
                stored = exact.astype(dtype)
            is_refused |= not np.isfinite(stored).all()
            is_inexact |= dtype == "float16" and bool((stored != exact).any())
            return stored.tobytes()

        scaled = self._spill.store(scaled_rows(chunk, done) for done, chunk in values.rows(rows))
        self.met_inexact_halves |= is_inexact and not is_refused
        if is_refused or (is_inexact and not self.may_round_halves):
            return False
        self._origins[scaled] = _Origin(values, factors)
        setattr(segment.owner, segment.field, scaled)
        return True
