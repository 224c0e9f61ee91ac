"""The tokens and merges of a BPE model, and aliases: marked spellings that the merges turn into one token.

Aliases stand in for what the engine lacks. A step before the model marks the text that is to become a token, and since
no other text has the mark, no other text changes.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from graphopt.errors import UnsupportedError
from graphopt.llm.tokenizer_file import BPE, string

_GROWING, _FINISHING, _FIRST_RANK = 0, 1, 2  # an alias is merged before all else


class Vocabulary:
    def __init__(self, model: Mapping[str, Any], added: Mapping[str, int], rows: int) -> None:
        """With the added tokens, which the engine could not otherwise print."""
        self.ids: dict[str, int] = {**model["vocab"], **added}
        self._next_id, self._ranks = rows, dict[tuple[int, int], int]()
        for rank, merge in enumerate(model["merges"], _FIRST_RANK):
            if not (isinstance(merge, str) and merge.startswith("#version")):
                left, right = merge.split(" ") if isinstance(merge, str) else merge
                self._ranks[model["vocab"][left], model["vocab"][right]] = rank

    def add_alias(self, lead: str, marked: str, token: str) -> None:
        """Make `lead + marked` merge into the token. `lead` is one character, and `marked` starts with a mark.

        The marked part grows from the left, through ids past the model's, and the lead joins it last. So one alias may
        begin another. Of two spellings of an id the engine prints the later, so the lead must sort before the token.
        """
        if lead + marked > token:
            raise UnsupportedError(f"the engine cannot be made to find its token {token!r}")
        for end in range(1, len(marked)):
            self._ranks[self._id(marked[:end]), self._id(marked[end])] = _GROWING
        self._ranks[self._id(lead), self._id(marked)] = _FINISHING
        self.ids[lead + marked] = self.ids[token]

    def _id(self, text: str) -> int:
        if text not in self.ids:
            self.ids[text], self._next_id = self._next_id, self._next_id + 1
        return self.ids[text]

    def encode(self, byte_fallback: bool) -> Iterator[bytes]:
        unused = set(range(max(self.ids.values()))).difference(self.ids.values())  # the engine needs every id
        ids, ranks = self.ids | {f"<unused {number}>": number for number in unused}, self._ranks
        yield struct.pack("<BI??I", BPE, len(ids), byte_fallback, False, len(ranks))
        yield b"".join(string(token) + struct.pack("<I", ids[token]) for token in sorted(ids))
        yield b"".join(struct.pack("<3I", *pair, ranks[pair]) for pair in sorted(ranks))


def any_of(words: Iterable[str]) -> str:
    """A pattern for the words. Those that begin alike share a branch, so that a match takes few steps."""
    branches = []
    for first, group in groupby(sorted(words), lambda word: word[:1]):
        literal = re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", first)
        branches.append(literal + any_of(word[1:] for word in group) if first else "")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
