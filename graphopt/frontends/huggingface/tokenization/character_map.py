"""Any step that treats each character alone, as the engine's normalizers.

The engine's own steps know other classes of characters than those of `tokenizers`. So we ask the original what it makes
of every character, and give the engine the answers as a table.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from graphopt.llm.tokenizer_file import character_table, pad_chinese, replace


def _characters(*ranges: tuple[int, int]) -> list[str]:
    return [chr(number) for first, last in ranges for number in range(first, last + 1)]


# Unicode has nothing in the planes 4 to 13, so characters from there can stand for other things.
ALIASES, _STAND_INS = 0xC0000, 0xD0000
_PLANES = range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0x110000)
_ASKED_AT_ONCE = 256
# The engine's table turns these into spaces without looking them up.
_BLANKED = (
    *((1, 8), (0xB, 0xC), (0xE, 0x1F), (0x7F, 0x9F), (0x200B, 0x200F)),
    *((0x202A, 0x202E), (0x2060, 0x2069), (0xFEFF, 0xFEFF), (0xFFF0, 0xFFF8)),
)
# What the engine takes for Chinese.
_CHINESE = (
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF)),
    *((0x20000, 0x2A6DF), (0x2A700, 0x2CEAF), (0x2F800, 0x2FA1F)),
)
_PRIVATE_PLANES, _SHARING_TWO_BYTES = range(0xF0000, 0x110000), 4096


def character_map(convert: Callable[[str], str]) -> list[bytes]:
    """Normalizers that do to each character what `convert` does to it."""
    table = dict(_changes(convert))
    before = [*_pad_chinese(table), *_fold_removed_blocks(table), *_protect_blanked(table)]
    return [*before, character_table(table)] if table else before


def _changes(convert: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    for start in chain.from_iterable(plane[::_ASKED_AT_ONCE] for plane in _PLANES):
        block = "".join(map(chr, range(start, start + _ASKED_AT_ONCE)))
        if (converted := convert(block)) != block:
            results = map(convert, block) if converted else [""] * len(block)
            yield from ((old, new) for old, new in zip(block, results, strict=True) if old != new)


def _pad_chinese(table: dict[str, str]) -> Iterator[bytes]:
    """The engine has a step that puts spaces around Chinese characters, which spares the table 80,000 entries."""
    if table.get("\u4e00") != " \u4e00 ":
        return
    yield pad_chinese()
    for character in _characters(*_CHINESE):
        padded = table.pop(character, character)
        if padded[0] != " ":
            yield replace(f" {character} ", character)
        if padded.strip() != character:
            table[character] = padded.strip()


def _fold_removed_blocks(table: dict[str, str]) -> Iterator[bytes]:
    """BERT removes 131,000 private characters. Changing their first two bytes moves most of them into one block."""
    blocks = (_characters((start, start + _SHARING_TWO_BYTES - 1)) for start in _PRIVATE_PLANES[::_SHARING_TWO_BYTES])
    removed = [block for block in blocks if all(table.get(character) == "" for character in block)]
    for block in removed[1:]:
        yield replace(block[0].encode()[:2], removed[0][0].encode()[:2])
        for character in block:
            del table[character]


def _protect_blanked(table: dict[str, str]) -> Iterator[bytes]:
    for number, character in enumerate(_characters(*_BLANKED), _STAND_INS):
        if result := table.pop(character, character):
            table[chr(number)] = result
        yield replace(character, chr(number) if result else "")
