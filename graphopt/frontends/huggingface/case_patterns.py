"""Split patterns that tell capitals from small letters, as those of Phi-4-mini and of Mistral's Tekken do.

The engine's own expressions know no case outside ASCII, and those of C++, which it also has, know no classes. So the
first cut out whole runs of letters, and the second, with each class spelled out, cut a run where its case changes.
"""

import re
from functools import cache

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

_NOT_SMALL, _NOT_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def without_case(pattern: str) -> str | None:
    """The pattern with one branch for any run of letters, if it starts with the usual two that tell cases apart."""
    for end in (_CONTRACTION, ""):
        words = f"{_LEAD}{_NOT_SMALL}*{_NOT_CAPITAL}+{end}|{_LEAD}{_NOT_SMALL}+{_NOT_CAPITAL}*{end}|"
        if pattern.startswith(words):
            return rf"{_LEAD}[\p{{L}}\p{{M}}]+{end}|{pattern.removeprefix(words)}"
    return None


@cache
def before_a_change_of_case() -> str:
    """Each match ends a word. Matches are short, since C++ may use some stack for each character of one."""
    capital, small, caseless = map(_spelled_out, (r"[\p{Lu}\p{Lt}]", r"\p{Ll}", r"[\p{Lm}\p{Lo}\p{M}]"))
    branches = [
        f"^'[rvl](?={capital})",  # here the apostrophe leads a word
        "'[rvl][EL]$",  # and here it starts a contraction, which stays whole
        f"{small}{caseless}*(?={capital})",
        f"{caseless}(?={capital}+(?:'|$))",  # capitals that no small letter follows
    ]
    return "|".join(branches)


def _spelled_out(letters: str) -> str:
    """As `tokenizers` knows the class. Only up to U+FFFF, since a wide character has 16 bits on Windows."""
    every = re.sub("[\ud800-\udfff]", " ", "".join(map(chr, range(1 << 16))))
    runs = (run for run, _ in Split(Regex(letters + "+"), "removed", invert=True).pre_tokenize_str(every))
    return "[" + "".join(run if len(run) < 3 else f"{run[0]}-{run[-1]}" for run in runs) + "]"
