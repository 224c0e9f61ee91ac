"""Encode tables as a flatbuffer.

Parents come before their children, and large vectors after everything else. So the tables form one small
block, and the weights are streamed behind it without passing through memory.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphopt.errors import FormatError, LimitError, UnsupportedError
from graphopt.storage.content import content_numbers
from graphopt.storage.payload import Memory, Payload
from graphopt.wire.flatbuf.table import (
    HAS_UNKNOWN,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_TABLES,
    UNKNOWN,
    Field,
    Kind,
    Table,
    Unknown,
    fields_by_name,
)

_SMALL_BULK = 256
_WORTH_SHARING = 4096  # finding the equals of smaller ones would mean reading them all

_uint32 = struct.Struct("<I")
_put_uint32 = _uint32.pack_into
_PADDING = [bytes(size) for size in range(8)]


class _Layout(NamedTuple):
    """How to encode the tables of one type that have the same fields present."""

    vtable: int
    alignment: int
    pack: Callable[..., bytes]  # takes the distance to the vtable, then the scalars
    scalars: tuple[str, ...]
    pointers: tuple[tuple[str, int, Callable[..., int], Field], ...]  # name, offset in the table, encoder, field
    tag: tuple[str, int, dict[type[Table], int]] | None  # the union's name, its tag's offset, the tags
    unknown: tuple[tuple[int, bytes], ...]


def encode(root: Table, substitutes: Mapping[Table, Table] | None = None, *, share: bool = False) -> list[Payload]:
    """The payloads that make up the flatbuffer, in order. A table in `substitutes` is written as its substitute.

    With `share`, large vectors that are equal are written once.
    """
    return _Writer(substitutes or {}).encode(root, share)


def to_bytes(root: Table) -> bytes:
    """The flatbuffer of a table and all below it, just as they are."""
    return b"".join(payload.read() for payload in encode(root))


@functools.lru_cache(256)
def _vector_packer(code: str, length: int) -> Callable[..., bytes]:
    return struct.Struct(f"<I{length}{code}").pack


class _Writer:
    def __init__(self, substitutes: Mapping[Table, Table]) -> None:
        self._substitutes = substitutes
        self._out = bytearray(4)
        self._layouts: dict[tuple[Any, ...], _Layout] = {}
        self._deferred: list[tuple[int, int, Payload]] = []  # where its offset goes, its element size, its bytes
        self._tables = 0

    def encode(self, root: Table, share: bool) -> list[Payload]:
        out = self._out
        _uint32.pack_into(out, 0, self._table(root, 1))
        out += bytes(-len(out) % 4)
        tail: list[Payload] = []
        patches = []
        size = len(out)
        numbers = content_numbers(
            payload for _, _, payload in self._deferred if share and payload.nbytes > _WORTH_SHARING
        )
        places: dict[tuple[int, int], int] = {}
        for slot_at, itemsize, payload in self._deferred:
            content = itemsize, numbers.get(payload.origin, -slot_at)
            if content not in places:
                padding = -(size + 4) % max(4, itemsize)
                places[content] = size + padding
                tail += Memory(bytes(padding) + _uint32.pack(payload.nbytes // itemsize & 0xFFFFFFFF)), payload
                size += padding + 4 + payload.nbytes
            patches.append((slot_at, places[content] - slot_at))
        if size > MAX_BYTES:
            raise LimitError(f"it would take {size:,} bytes, and MNN loads only .mnn files under 2 GiB")
        for slot_at, distance in patches:
            _uint32.pack_into(out, slot_at, distance)
        return [Memory(out), *tail]

    # This method and the encoders of strings and numbers take most of the time, so they call as little as they can.
    def _table(self, table: Table, depth: int) -> int:
        table = self._substitutes.get(table, table)
        self._tables += 1
        if self._tables > MAX_TABLES or depth > MAX_DEPTH:
            raise LimitError(f"it would pass MNN's limit of {MAX_TABLES:,} tables, nested at most {MAX_DEPTH} deep")
        values, out = table.__dict__, self._out
        key = type(table), tuple([name for name in values if values[name] is not None]), values.get(UNKNOWN)
        vtable, alignment, pack, scalars, pointers, tag, unknown = self._layouts.get(key) or self._layout(*key)
        out += _PADDING[-(len(out) + 4) % alignment]
        at = len(out)
        try:
            out += pack(at - vtable, *map(values.__getitem__, scalars))
            for offset, data in unknown:
                out[at + offset : at + offset + len(data)] = data
            if tag:
                out[at + tag[1]] = tag[2][type(values[tag[0]])]
            for name, offset, encoder, field in pointers:
                if target := encoder(self, field, values[name], at + offset, depth):
                    _put_uint32(out, at + offset, target - at - offset)
        except (struct.error, OverflowError, TypeError, KeyError, AttributeError, UnicodeError) as error:
            raise FormatError(f"a field of {type(table).__name__} holds a value that does not fit: {error}") from error
        return at

    def _layout(self, cls: type[Table], names: tuple[str, ...], unknown: tuple[Unknown, ...] | None) -> _Layout:
        known = fields_by_name(cls)
        if strangers := set(names) - known.keys() - {UNKNOWN, HAS_UNKNOWN}:
            raise FormatError(f"{cls.__name__} has no field {min(strangers)!r}")
        if missing := [field.name for field in cls.FIELDS if field.required and field.name not in names]:
            raise FormatError(f"a table of type {cls.__name__} lacks its `{missing[0]}`")
        # By slot: alignment, size, and what goes there. A union's tag is None.
        cells: dict[int, tuple[int, int, Field | bytes | None]] = {}
        for slot, data, alignment, what in unknown or ():
            if data is None:
                raise UnsupportedError(f"{cls.__name__} has an unknown {what} in slot {slot}")
            cells[slot] = alignment, len(data), data
        for field in (known[name] for name in names if name in known):
            size = field.itemsize if field.kind is Kind.SCALAR else 4
            cells[field.slot] = size, size, field
            if field.kind is Kind.UNION:
                cells[field.slot - 1] = 1, 1, None

        # Widest first leaves no padding, so a reader that lacks a field can still tell its width.
        offsets = [0] * (max(cells, default=-1) + 1)
        codes, scalars, pointers, raw, tag = "<i", [], [], [], None
        at = 4
        for slot, (_, size, content) in sorted(cells.items(), key=lambda cell: (-cell[1][0], cell[0])):
            offsets[slot] = at
            if isinstance(content, Field) and content.kind is Kind.SCALAR:
                codes += content.code
                scalars.append(content.name)
            else:
                codes += f"{size}x"
                if isinstance(content, Field):
                    pointers.append((content.name, at, _ENCODERS[content.kind], content))
                elif content is not None:
                    raw.append((at, content))
                else:
                    union = next(field for field in cls.FIELDS if field.slot == slot + 1)
                    tag = union.name, at, {member: number for number, member in (union.members or {}).items()}
            at += size

        self._out += bytes(len(self._out) % 2)
        vtable = len(self._out)
        self._out += struct.pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), at, *offsets)
        alignment = max([4, *(cell[0] for cell in cells.values())])
        layout = _Layout(vtable, alignment, struct.Struct(codes).pack, tuple(scalars), tuple(pointers), tag, tuple(raw))
        self._layouts[cls, names, unknown] = layout
        return layout

    def _vector(self, length: int, data: bytes, alignment: int = 4) -> int:
        out = self._out
        out += _PADDING[-(len(out) + 4) % alignment]
        at = len(out)
        out += _uint32.pack(length) + data
        return at

    def _string(self, field: Field, text: str, slot_at: int, depth: int) -> int:
        out, data = self._out, text.encode("utf-8", "surrogateescape")
        out += _PADDING[-len(out) % 4]
        at = len(out)
        out += _uint32.pack(len(data)) + data + b"\0"
        return at

    def _scalars(self, field: Field, numbers: list[Any], slot_at: int, depth: int) -> int:
        out, length, code = self._out, len(numbers), field.code
        out += _PADDING[-(len(out) + 4) % (8 if code in "qQd" else 4)]
        at = len(out)
        out += _vector_packer(code, length)(length, *numbers)
        return at

    def _child(self, field: Field, table: Table, slot_at: int, depth: int) -> int:
        if field.table and not isinstance(table, field.table):
            raise TypeError(f"`{field.name}` takes {field.table.__name__} tables")
        return self._table(table, depth + 1)

    def _offsets(self, field: Field, items: list[Any], slot_at: int, depth: int) -> int:
        encoder = self._string if field.kind is Kind.STRINGS else self._child
        at = self._vector(len(items), bytes(4 * len(items)))
        for item_at, item in zip(range(at + 4, at + 4 + 4 * len(items), 4), items, strict=True):
            _put_uint32(self._out, item_at, encoder(field, item, item_at, depth) - item_at)
        return at

    def _payload(self, field: Field, payload: Payload, slot_at: int, depth: int) -> int:
        length, spare = divmod(payload.nbytes, field.itemsize)
        if spare:
            raise TypeError(f"`{field.name}` has {payload.nbytes} bytes, which is not a whole number of elements")
        if payload.nbytes <= _SMALL_BULK:
            return self._vector(length, payload.read(), max(4, field.itemsize))
        self._deferred.append((slot_at, field.itemsize, payload))
        return 0


_ENCODERS: dict[Kind, Callable[..., int]] = {
    Kind.STRING: _Writer._string,
    Kind.TABLE: _Writer._child,
    Kind.UNION: _Writer._child,
    Kind.SCALARS: _Writer._scalars,
    Kind.STRINGS: _Writer._offsets,
    Kind.TABLES: _Writer._offsets,
    Kind.BULK: _Writer._payload,
}
