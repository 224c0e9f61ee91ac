"""Decode a flatbuffer into tables, checking every offset on the way."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from mmap import mmap
from typing import Any, NamedTuple, TypeVar

from graphopt.errors import FormatError, LimitError
from graphopt.storage.payload import Memory, Payload
from graphopt.wire.flatbuf.table import (
    HAS_UNKNOWN,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_TABLES,
    UNKNOWN,
    Field,
    Kind,
    OpenEnum,
    Table,
    Unknown,
)

T = TypeVar("T", bound=Table)
BulkMaker = Callable[[int, int], Payload]

# A bulk vector up to this size costs less to copy now than to fetch later.
_SMALL_BULK = 256
# Strings and lists can be shared, so a small file could decode to a huge object. Real ones share little.
_SHARED_BYTES_ALLOWED = 16 << 20
_MAX_LIST = 1 << 24
_MAX_SLOTS = 256
_MAX_LAYOUTS = 10_000  # real models have about a hundred

_uint32 = struct.Struct("<I").unpack_from
_int32 = struct.Struct("<i").unpack_from
_SHORT_LIST = struct.Struct("<I4i")
_TAG = " tag"  # after the name of a union
_new = object.__new__
_vtable_head = struct.Struct("<HH").unpack_from


class _Layout(NamedTuple):
    """How to decode the tables that share one vtable."""

    scalars: struct.Struct  # every known field at once; offsets and union tags come out as numbers
    names: tuple[str, ...]
    enums: tuple[tuple[str, Any, Any], ...]  # name, members by number, enum
    pointers: tuple[tuple[str, int, Callable[..., Any], Field], ...]  # name, offset in the table, decoder, field
    unions: tuple[tuple[Field, int], ...]  # each with its offset in the table, which is 0 if only the tag is there
    unknown: tuple[tuple[int, int, int], ...]  # slot, offset in the table, room up to the next field


def read(root: type[T], buffer: bytes | mmap, bulk: BulkMaker | None = None) -> T:
    """Decode `buffer`. `bulk(offset, nbytes)` makes the payloads of large vectors, which are not touched."""
    if len(buffer) > MAX_BYTES:
        raise LimitError("it is 2 GiB or larger, which a flatbuffer cannot be")
    if len(buffer) < 12:
        raise FormatError("it is too short to be a flatbuffer")
    bulk = bulk or Memory(memoryview(buffer)).slice
    start = _uint32(buffer, 0)[0]
    # The first reading decodes a shared table once, so that limits are met long before memory runs out.
    reader = _Reader(buffer, bulk, seen={})
    result: T = reader.table(root, start, 1)
    if reader.met_shared_table:
        result = _Reader(buffer, bulk, seen=None).table(root, start, 1)  # so that an edit changes one place
    return result


class _Reader:
    def __init__(self, buffer: bytes | mmap, bulk: BulkMaker, seen: dict[Any, Any] | None) -> None:
        self._buffer = buffer
        self._end = len(buffer)
        self._bulk = bulk
        self._seen = seen
        self._layouts: dict[tuple[type[Table], int], _Layout] = {}
        self._layouts_by_content: dict[tuple[type[Table], bytes], _Layout] = {}
        self._tables = 0
        self._bytes_left = self._end + _SHARED_BYTES_ALLOWED
        self._unknown_met = 0
        self.met_shared_table = False

    # This method and the decoders of strings and numbers take most of the time, so they call as little as they can.
    def table(self, cls: type[Table], at: int, depth: int) -> Any:
        buffer, end, seen = self._buffer, self._end, self._seen
        if at & 3 or not 0 < at <= end - 4:
            raise self._broken(f"the {cls.__name__} table", at)
        if depth > MAX_DEPTH:
            raise LimitError(f"its tables nest more than {MAX_DEPTH} deep, which is MNN's limit")
        if seen and at in seen and type((known := seen[at])[0]) is cls:
            self.met_shared_table = True
            self._count_tables(known[1])
            self._spend(known[2])
            return known[0]
        tables_before, bytes_before, unknown_before = self._tables, self._bytes_left, self._unknown_met
        self._tables += 1

        vtable = at - _int32(buffer, at)[0]
        scalars, names, enums, pointers, unions, unknown = self._layouts.get((cls, vtable)) or self._layout(cls, vtable)
        if at + scalars.size > end:
            raise self._broken(f"the {cls.__name__} table", at)
        table = _new(cls)
        values = table.__dict__ = dict(zip(names, scalars.unpack_from(buffer, at)))  # noqa: B905 (planned together)
        for name, members, enum in enums:
            number = values[name]
            values[name] = members[number] if number in members else enum(number)
        for name, offset, decode, field in pointers:
            if not (distance := values[name]):
                raise self._broken(f"{cls.__name__}.{name}", at + offset)
            values[name] = decode(self, field, at + offset + distance, depth)
        for field, offset in unions:
            self._union(values, field, at + offset, depth)
        for slot, offset, room in unknown:
            self._note_unknown(values, self._unknown_field(slot, at + offset, room))
        if self._unknown_met != unknown_before:
            values[HAS_UNKNOWN] = True
        if self._tables > MAX_TABLES or self._bytes_left < 0:
            self._count_tables(0)
            self._spend(0)
        if seen is not None:
            seen[at] = table, self._tables - tables_before, bytes_before - self._bytes_left
        return table

    def _layout(self, cls: type[Table], vtable: int) -> _Layout:
        size = _vtable_head(self._buffer, vtable)[0] if 0 <= vtable <= self._end - 4 else 0
        if vtable & 1 or size & 1 or not 4 <= size <= min(self._end - vtable, 4 + 2 * _MAX_SLOTS):
            raise self._broken(f"the field list of a {cls.__name__} table", vtable)
        content = self._buffer[vtable : vtable + size]
        if (cls, content) not in self._layouts_by_content:
            if len(self._layouts_by_content) >= _MAX_LAYOUTS:
                raise LimitError(f"its tables are laid out in more than {_MAX_LAYOUTS:,} different ways")
            self._layouts_by_content[cls, content] = _plan(cls, content)
        layout = self._layouts[cls, vtable] = self._layouts_by_content[cls, content]
        return layout

    def _union(self, values: dict[str, Any], field: Field, at: int, depth: int) -> None:
        assert field.members is not None
        tag, distance = values.pop(field.name + _TAG, 0), values.pop(field.name, None)
        if not tag:
            return
        if distance is None:
            self._note_unknown(values, Unknown(field.slot - 1, bytes([tag]), what="union tag without a value"))
        elif not distance:
            raise self._broken(field.name, at)
        elif tag in field.members:
            values[field.name] = self.table(field.members[tag], at + distance, depth + 1)
        else:
            self._note_unknown(values, Unknown(field.slot, None, what=f"union member {tag}"))

    def _unknown_field(self, slot: int, at: int, room: int) -> Unknown:
        alignment = min(at & -at, 8, 1 << (room.bit_length() - 1))
        # What follows a narrow field is padding.
        width = alignment if alignment < 4 else room - room % alignment
        if at + width > self._end:
            raise self._broken(f"field {slot} of a table", at)
        self._spend(width + 64)
        if width >= 4 and 0 < _uint32(self._buffer, at)[0] < self._end - at:
            return Unknown(slot, None)
        return Unknown(slot, self._buffer[at : at + width], alignment)

    def _note_unknown(self, values: dict[str, Any], unknown: Unknown) -> None:
        values[UNKNOWN] = (*values.get(UNKNOWN, ()), unknown)
        self._unknown_met += 1

    def _length(self, field: Field, at: int, itemsize: int) -> int:
        if not at & 3 and at + 4 <= self._end:
            length: int = _uint32(self._buffer, at)[0]
            if at + 4 + length * itemsize <= self._end:
                return length
        raise self._broken(f"`{field.name}`", at)

    def _string(self, field: Field, at: int, depth: int) -> str:
        buffer, start = self._buffer, at + 4
        if at & 3 or start > self._end or (stop := start + _uint32(buffer, at)[0]) >= self._end or buffer[stop]:
            raise self._broken(f"`{field.name}`", at)
        self._bytes_left -= stop - at
        if self._bytes_left < 0:
            self._spend(0)
        return buffer[start:stop].decode("utf-8", "surrogateescape")

    def _numbers(self, field: Field, at: int) -> tuple[Any, ...]:
        itemsize = _ITEMSIZES[field.code]
        length = self._length(field, at, itemsize)
        if length > _MAX_LIST:
            raise LimitError(f"`{field.name}` has {length:,} entries, and graphopt reads at most {_MAX_LIST:,}")
        self._spend(length * itemsize)
        return struct.unpack_from(f"<{length}{field.code}", self._buffer, at + 4)

    def _scalars(self, field: Field, at: int, depth: int) -> list[Any]:
        numbers = self._numbers(field, at)
        return list(map(field.enum, numbers) if field.enum else numbers)

    def _int32s(self, field: Field, at: int, depth: int) -> list[int]:
        """The same, quickly for the short lists that every op has."""
        if not at & 3 and at + _SHORT_LIST.size <= self._end:
            length, *numbers = _SHORT_LIST.unpack_from(self._buffer, at)
            if length <= len(numbers):
                self._bytes_left -= 4 * length
                return numbers[:length]
        return self._scalars(field, at, depth)

    def _targets(self, field: Field, at: int) -> list[int]:
        distances = self._numbers(field, at)
        if 0 in distances:
            raise self._broken(f"`{field.name}`", at)
        return [at + 4 * index + distance for index, distance in enumerate(distances, 1)]

    def _strings(self, field: Field, at: int, depth: int) -> list[str]:
        return [self._string(field, target, depth) for target in self._targets(field, at)]

    def _child(self, field: Field, at: int, depth: int) -> Any:
        assert field.table is not None
        return self.table(field.table, at, depth + 1)

    def _children(self, field: Field, at: int, depth: int) -> list[Any]:
        assert field.table is not None
        length = self._length(field, at, 4)
        self._count_tables(length)  # refuse an overlong vector before decoding any of it
        self._tables -= length
        return [self.table(field.table, target, depth + 1) for target in self._targets(field, at)]

    def _payload(self, field: Field, at: int, depth: int) -> Payload:
        itemsize = _ITEMSIZES[field.code]
        nbytes = self._length(field, at, itemsize) * itemsize
        if nbytes > _SMALL_BULK:
            return self._bulk(at + 4, nbytes)
        self._spend(nbytes)
        return Memory(self._buffer[at + 4 : at + 4 + nbytes])

    def _count_tables(self, count: int) -> None:
        self._tables += count
        if self._tables > MAX_TABLES:
            raise LimitError(f"it has more than {MAX_TABLES:,} tables, which is MNN's limit")

    def _spend(self, nbytes: int) -> None:
        self._bytes_left -= nbytes
        if self._bytes_left < 0:
            raise LimitError(
                f"its names and lists are so heavily shared that they unfold by over {_SHARED_BYTES_ALLOWED >> 20} MiB"
            )

    def _broken(self, what: str, at: int) -> FormatError:
        if at >= self._end:
            return FormatError(f"{what} should be at byte {at:,}, but the file has only {self._end:,}")
        return FormatError(f"{what} at byte {at:,} is malformed or runs past the end")


_ITEMSIZES = {code: struct.calcsize("<" + code) for code in "?bBhHiIqQfd"}
_DECODERS: dict[Kind, Callable[..., Any]] = {
    Kind.STRING: _Reader._string,
    Kind.TABLE: _Reader._child,
    Kind.SCALARS: _Reader._scalars,
    Kind.STRINGS: _Reader._strings,
    Kind.TABLES: _Reader._children,
    Kind.BULK: _Reader._payload,
}


@functools.cache
def _members(enum: type[OpenEnum]) -> dict[int, OpenEnum]:
    return {int(member): member for member in enum.__members__.values()}


def _plan(cls: type[Table], vtable: bytes) -> _Layout:
    _, table_size, *offsets = struct.unpack(f"<{len(vtable) // 2}H", vtable)
    fields = {field.slot: field for field in cls.FIELDS}
    unions = [field for field in cls.FIELDS if field.kind is Kind.UNION]
    for union in unions:
        fields[union.slot - 1] = Field(union.name + _TAG, union.slot - 1, Kind.SCALAR, "B")
    offset_of = {slot: offset for slot, offset in enumerate(offsets) if offset}
    for required in cls.FIELDS:
        if required.required and required.slot not in offset_of:
            raise FormatError(f"a table of type {cls.__name__} lacks its `{required.name}`")

    in_order = sorted((offset, slot) for slot, offset in offset_of.items())
    codes, names, enums, pointers, unknown = "<", [], [], [], []
    unpacked = 0
    for index, (offset, slot) in enumerate(in_order):
        field = fields.get(slot)
        code = field.code if field and field.kind is Kind.SCALAR else "I"
        size = _ITEMSIZES[code] if field else 1
        following = in_order[index + 1][0] if index + 1 < len(in_order) else max(table_size, offset + size)
        if offset < 4 or offset % min(size, 4) or offset + size > following:
            raise FormatError(f"the fields of a table of type {cls.__name__} overlap or are misaligned")
        if field is None:
            unknown.append((slot, offset, following - offset))
            continue
        codes += f"{offset - unpacked}x{code}"
        unpacked = offset + size
        names.append(field.name)
        if field.kind is Kind.SCALARS and field.code == "i" and not field.enum:
            pointers.append((field.name, offset, _Reader._int32s, field))
        elif field.kind in _DECODERS:
            pointers.append((field.name, offset, _DECODERS[field.kind], field))
        elif field.enum:
            enums.append((field.name, _members(field.enum), field.enum))
    unions_at = tuple((union, offset_of.get(union.slot, 0)) for union in unions)
    return _Layout(struct.Struct(codes), tuple(names), tuple(enums), tuple(pointers), unions_at, tuple(unknown))
