"""Multiply a convolution's weights by factors, without changing their encoding or losing more than must be."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from graphopt.mnn.values import Array, Values, stored_values
from graphopt.mnn.weights import Weights
from graphopt.storage.payload import Payload
from graphopt.storage.spill import Spill


class _Origin(NamedTuple):
    values: Values
    factors: Array
    was_rounded: bool  # to float16, a second time


# What each scaled vector was made from, so that one which is scaled again and again is rounded only once.
_origins: WeakKeyDictionary[Payload, _Origin] = WeakKeyDictionary()


def rescale(weights: Weights, factors: Array, spill: Spill, *, may_round_halves: bool) -> bool:
    """`factors` broadcasts over the weights' first two axes. False if the encoding cannot take them."""
    if (factors == 1).all():
        return True
    if (scaling := weights.encoding.scaling(weights.table, factors)) is None:
        return False
    segment, dtype, factors = scaling
    assert segment.payload is not None
    origin = _origins.get(segment.payload)
    values = origin.values if origin else stored_values(segment.payload, dtype)
    factors = factors * origin.factors if origin else factors
    rows, columns = factors.shape
    overflows = was_rounded = False

    def scaled_rows(chunk: Array, done: int) -> bytes:
        nonlocal overflows, was_rounded
        block = chunk.reshape(-1, columns, values.size // rows // columns)
        with np.errstate(all="ignore"):
            exact = block * factors[done : done + len(block), :, None].astype(np.float32)
            stored = exact.astype(dtype)
        overflows |= not np.isfinite(stored).all()
        was_rounded |= dtype == "float16" and bool((stored != exact).any())
        return stored.tobytes()

    scaled = spill.store(scaled_rows(chunk, done) for done, chunk in values.rows(rows))
    if overflows or (was_rounded and not may_round_halves):
        return False
    _origins[scaled] = _Origin(values, factors, was_rounded)
    setattr(segment.owner, segment.field, scaled)
    return True


def were_rounded_again(weights: Weights) -> bool:
    origin = _origins.get(weights.stream) if weights.stream else None
    return origin is not None and origin.was_rounded
