"""Tables as plain objects, and the descriptions of their fields."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

# What the FlatBuffers verifier accepts with its default settings.
MAX_BYTES = 2**31 - 2
MAX_TABLES = 1_000_000
MAX_DEPTH = 64


class OpenEnum(IntEnum):
    """An enum that also takes the numbers that a newer schema may use. Their name is the number."""

    @property
    def is_known(self) -> bool:
        return self.name in type(self).__members__

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = str(value), value
        return member


class Kind(Enum):
    SCALAR = auto()
    STRING = auto()
    TABLE = auto()
    UNION = auto()  # its tag is in the slot before it
    SCALARS = auto()
    STRINGS = auto()
    TABLES = auto()
    BULK = auto()  # a vector of scalars, held as a Payload


class Field(NamedTuple):
    name: str
    slot: int
    kind: Kind
    code: str = "I"  # the `struct` code of a scalar, or of a vector's elements
    enum: type[OpenEnum] | None = None
    table: type[Table] | None = None
    members: Mapping[int, type[Table]] | None = None
    required: bool = False

    @property
    def itemsize(self) -> int:
        return struct.calcsize("<" + self.code)


class Unknown(NamedTuple):
    """A field that the schema lacks."""

    slot: int
    data: bytes | None  # None if it may be an offset: what it points at cannot be carried along
    alignment: int = 1
    what: str = "field"


@dataclass_transform(kw_only_default=True, eq_default=False)
class Table:
    """A table. The instance holds the fields that are present; the class holds the defaults of the others.

    An absent string, vector or table is None, which is not the same as an empty one.
    Tables compare and hash by identity, so that they can be the nodes of a graph.
    """

    FIELDS: ClassVar[tuple[Field, ...]] = ()

    def __init__(self, **fields: Any) -> None:
        if strangers := fields.keys() - fields_by_name(type(self)).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(strangers)!r}")
        self.__dict__.update(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{field.name}={value!r}' for field, value in present(self))})"


# Keys that the reader may add to an instance, beside its fields.
UNKNOWN = "_unknown"  # the table's own Unknown fields
HAS_UNKNOWN = "_has_unknown"  # set on that table and on each one above it


_FIELDS_BY_NAME: dict[type[Table], dict[str, Field]] = {}


def fields_by_name(cls: type[Table]) -> dict[str, Field]:
    if cls not in _FIELDS_BY_NAME:
        _FIELDS_BY_NAME[cls] = {field.name: field for field in cls.FIELDS}
    return _FIELDS_BY_NAME[cls]


def present(table: Table) -> Iterator[tuple[Field, Any]]:
    values = vars(table)
    return ((field, values[field.name]) for field in table.FIELDS if values.get(field.name) is not None)


def unknown_fields(table: Table) -> tuple[Unknown, ...]:
    fields: tuple[Unknown, ...] = vars(table).get(UNKNOWN, ())
    return fields


def has_unknown(table: Table) -> bool:
    """Whether the table, or one below it, was read with a field that the schema lacks."""
    return HAS_UNKNOWN in vars(table)


def changed(table: Any, **fields: Any) -> Any:
    """A shallow copy of a table, with some fields replaced."""
    copy = object.__new__(type(table))
    copy.__dict__ = vars(table) | fields
    return copy


def drop_defaults(table: Table) -> None:
    """Leave out the scalars that have their default value, which some writers spell out."""
    for field, value in list(present(table)):
        if field.kind is Kind.SCALAR and value == getattr(type(table), field.name):
            delattr(table, field.name)


def children(table: Table) -> Iterator[Table]:
    for value in vars(table).values():
        if isinstance(value, Table):
            yield value
        elif isinstance(value, list) and value and isinstance(value[0], Table):
            yield from value


def walk(table: Table) -> Iterator[Table]:
    """The table and all those below it."""
    yield table
    for child in children(table):
        yield from walk(child)
