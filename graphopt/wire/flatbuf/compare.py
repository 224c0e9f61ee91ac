"""Compare tables field by field."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from graphopt.storage.payload import Payload, same_bytes
from graphopt.wire.flatbuf.table import Table, unknown_fields


class FieldDifference(NamedTuple):
    path: str  # such as `main.common.pads`
    a: Any
    b: Any


def differences(a: Any, b: Any, path: str = "") -> Iterator[FieldDifference]:
    """Where two tables differ. Absent differs from empty, but a scalar left out equals its default."""
    if isinstance(a, Table) and type(a) is type(b):
        prefix = f"{path}." if path else ""
        for field in a.FIELDS:
            yield from differences(getattr(a, field.name), getattr(b, field.name), prefix + field.name)
        unknown_a, unknown_b = ({field.slot: field.data for field in unknown_fields(table)} for table in (a, b))
        if unknown_a != unknown_b:
            yield FieldDifference(prefix + "(unknown fields)", unknown_a, unknown_b)
    elif isinstance(a, list) and isinstance(b, list) and a and len(a) == len(b) and isinstance(a[0], Table):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif not _same(a, b):
        yield FieldDifference(path, a, b)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Payload) and isinstance(b, Payload):
        return same_bytes(a, b)
    if isinstance(a, float) and isinstance(b, float):
        return struct.pack("<f", a) == struct.pack("<f", b)  # as stored, so NaN equals itself
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)
