"""Just enough of protobuf's wire format to find fields. Long ones are not copied, so tensors stay in their files."""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from graphopt.errors import FormatError
from graphopt.storage.source import SourceFile

Buffer = bytes | mmap.mmap

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


@contextmanager
def mapped(source: SourceFile) -> Iterator[Buffer]:
    """The bytes of a file that is not empty."""
    with source.opened() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        yield view


class Field(NamedTuple):
    number: int
    value: int | range | None  # a varint, or where the bytes of a delimited field are. None for a fixed width
    span: range  # with its key


class Message:
    """The fields of one message, by number. An absent field reads as empty or as 0."""

    def __init__(self, buffer: Buffer, span: range | None = None) -> None:
        self.buffer = buffer
        self.span = range(len(buffer)) if span is None else span

    def fields(self) -> Iterator[Field]:
        at, stop = self.span.start, self.span.stop
        while (start := at) < stop:
            key, at = self._varint(at, stop)
            number, kind = divmod(key, 8)
            value: int | range | None = None
            if number < 1 or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
                raise FormatError(f"it is damaged near byte {at:,}")
            if kind in _FIXED_WIDTHS:
                at += _FIXED_WIDTHS[kind]
            else:
                given, at = self._varint(at, stop)
                value, at = (given, at) if kind == _VARINT else (range(at, at + given), at + given % 2**64)
            if at > stop:
                raise FormatError(f"it is cut short or damaged: a field runs past byte {stop:,}")
            yield Field(number, value, range(start, at))

    @cached_property
    def _values(self) -> defaultdict[int, list[int | range]]:
        values = defaultdict(list)
        for number, value, _ in self.fields():
            if value is not None:
                values[number].append(value)
        return values

    def _varint(self, start: int, stop: int) -> tuple[int, int]:
        value = 0
        for at in range(start, min(stop, start + 10)):
            byte = self.buffer[at]
            value |= (byte & 0x7F) << 7 * (at - start)
            if byte < 0x80:
                return (value + 2**63) % 2**64 - 2**63, at + 1
        raise FormatError(f"it is cut short or damaged near byte {start:,}")

    def read(self, span: range) -> bytes:
        return self.buffer[span.start : span.stop]

    def spans(self, number: int) -> list[range]:
        return [value for value in self._values[number] if isinstance(value, range)]

    def integers(self, number: int) -> list[int]:
        """Packed or not."""
        result = []
        for value in self._values[number]:
            if isinstance(value, int):
                result.append(value)
                continue
            at = value.start
            while at < value.stop:
                integer, at = self._varint(at, value.stop)
                result.append(integer)
        return result

    def integer(self, number: int, default: int = 0) -> int:
        return (self.integers(number) or [default])[-1]

    def texts(self, number: int) -> list[str]:
        return [self.read(span).decode("utf-8", "backslashreplace") for span in self.spans(number)]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def messages(self, number: int) -> list[Message]:
        return [Message(self.buffer, span) for span in self.spans(number)]

    def message(self, number: int) -> Message:
        return Message(self.buffer, (self.spans(number) or [range(0)])[-1])


def delimited(number: int, data: bytes) -> bytes:
    """The bytes of a field that holds a message or a text."""
    return _varint(number << 3 | _DELIMITED) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
