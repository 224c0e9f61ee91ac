"""The engine's `tokenizer.mtok`: three lines of text, then a little-endian transcription of a `tokenizer.json`."""

import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from graphopt.errors import FormatError

MAGIC, PIPELINE = 430, 4
BPE, WORDPIECE, UNIGRAM = range(3)
BEHAVIORS = {"Isolated": 0, "Removed": 1, "MergedWithPrevious": 2}
# What follows the tag of each kind of normalizer and pre-tokenizer: "s" is a string, "B" a byte, "t" a table of
# characters and "*" a list of more.
NORMALIZERS = {0: "", 2: "s", 3: "ss", 4: "*", 5: "BBBB", 6: "t", 8: "BB"}
PRE_TOKENIZERS = {0: "", 1: "B", 2: "B", 3: "sB", 4: "sBB", 5: "", 6: "*"}


class Header(NamedTuple):
    kind: int
    special: Sequence[int]
    stop: Sequence[int]
    prefix: Sequence[int]  # these start every encoding

    def encode(self) -> bytes:
        lists = self.special, self.stop, self.prefix
        ids = "".join(f"{number} " for each in lists for number in each)
        counts = " ".join(str(len(each)) for each in lists)
        # The engine reads these lines as text, and asks where they end. MSVC's library counts two bytes for each line
        # break, so after a bare LF it would start the tables three bytes late. Elsewhere a CR is only white space.
        return f"{MAGIC} {self.kind}\r\n{counts}\r\n{ids}\r\n".encode()


def string(text: str | bytes) -> bytes:
    data = text.encode("utf-8", "replace") if isinstance(text, str) else text
    if len(data) > 0xFFFF:
        raise FormatError(f"a token or a pattern is over 65,535 bytes long: {text[:40]!r}")
    return struct.pack("<H", len(data)) + data


def prepend(text: str) -> bytes:
    return b"\2" + string(text)


def replace(old: str | bytes, new: str | bytes) -> bytes:
    return b"\3" + string(old) + string(new)


def pad_chinese() -> bytes:
    """The engine's BertNormalizer, with all else turned off."""
    return bytes([5, False, True, False, False])


def character_table(table: Mapping[str, str]) -> bytes:
    entries = (struct.pack("<I", ord(character)) + string(table[character]) for character in sorted(table))
    return struct.pack("<BI", 6, len(table)) + b"".join(entries)


def metaspace(replacement: str, prepends: bool) -> bytes:
    return b"\3" + string(replacement) + bytes([prepends])


def split(pattern: str, behavior: str, invert: bool = False) -> bytes:
    return b"\4" + string(pattern) + bytes([invert, BEHAVIORS[behavior]])


def steps(normalizers: Sequence[bytes], pre_tokenizers: Sequence[bytes]) -> bytes:
    def sequence(tag: int, parts: Sequence[bytes]) -> bytes:
        return struct.pack("<BI", tag, len(parts)) + b"".join(parts) if parts else bytes(1)

    return sequence(4, normalizers) + sequence(6, pre_tokenizers)


def read(data: bytes) -> tuple[Header, bool]:
    """The header; and False if the tables are out of the order by which the engine searches them."""
    try:
        first, counts, ids, body = data.split(b"\n", 3)
        (magic, kind), (special, stop, _), numbers = (list(map(int, line.split())) for line in (first, counts, ids))
        if magic != MAGIC:
            raise ValueError
        header = Header(kind, numbers[:special], numbers[special : special + stop], numbers[special + stop :])
        return header, kind != PIPELINE or _Body(body).is_in_order()
    except (ValueError, struct.error, RecursionError):
        raise FormatError("it is not a tokenizer file of MNN's, or is cut short") from None


class _Body:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def _take(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _string(self) -> bytes:
        (size,) = self._take("H")
        self._at += size
        return self._data[self._at - size : self._at]

    def _skip(self, kinds: dict[int, str]) -> bool:
        """False for a kind whose length we do not know."""
        if (fields := kinds.get(self._take("B")[0])) == "*":
            return all(self._skip(kinds) for _ in range(self._take("I")[0]))
        for field in fields or "":
            if field == "t":
                for _ in range(self._take("I")[0]):
                    self._take("I"), self._string()
            else:
                self._string() if field == "s" else self._take(field)
        return fields is not None

    def is_in_order(self) -> bool:
        if not (self._skip(NORMALIZERS) and self._skip(PRE_TOKENIZERS)):
            return True  # not known
        (kind, count), merges = self._take("BI"), 0
        if kind == BPE:
            _, _, merges = self._take("BBI")
        elif kind == WORDPIECE:
            self._string(), self._string(), self._take("I")
        elif kind == UNIGRAM:
            self._take("IB")
        else:
            return True
        tokens = [(self._string(), self._take("Id" if kind == UNIGRAM else "I"))[0] for _ in range(count)]
        pairs = [self._take("III")[:2] for _ in range(merges)]
        return all(a <= b for a, b in pairwise(tokens)) and all(a <= b for a, b in pairwise(pairs))
