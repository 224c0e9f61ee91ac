"""A tokenizer's split pattern, in the few forms that the engine's regular expressions read as `tokenizers` does.

The engine passes over what it does not know, so each part of a pattern is either listed here or refused.
"""

import re

from graphopt.errors import UnsupportedError

_ESCAPE = r"\\[pP]\{[^}]*\}|\\."
_PART = re.compile(
    rf"(?P<set>{_ESCAPE}|\[\^?\]?(?:\\.|[^\]\\])*\]|[^()|$^?*+])(?P<count>[?*+]|\{{[\d,]+\}})?(?P<mode>[?+])?"
    r"|\((?:\?[a-z]*.)?|\)(?:[?*+]|\{[\d,]+\})?|.",
    re.DOTALL,
)
# Outside ASCII it tells apart only the main classes of Unicode.
_KNOWN_ESCAPE = re.compile(r"\\[pP]\{[LNMPS]\}|\\[sSrntfv]|\\[^0-9A-Za-z]")
_OPENINGS = {"(": "(", "(?:": "(?:", "(?i:": "(?i:", "(?!": "(?!", "(?=": "(?!(?!"}
_END_OF_LINE = r"(?![^\n])"


def engine_pattern(pattern: str) -> str:
    parts = list(_PART.finditer(pattern))
    if not pattern.isascii() and re.search(r"\\[pP]", pattern):
        raise _lacks("a class such as \\p{L} beside characters outside ASCII")
    finished, forms, groups = list[str](), [""], list[str]()  # `forms` are the ways to spell the branch so far
    for number, part in enumerate(parts):
        text, ways = part[0], [part[0]]
        if part["set"]:
            ways = _repeated(part["set"], part["count"] or "", part["mode"])
            if groups and len(ways) > 1:
                raise _lacks(f"{text} inside a group")
        elif text == "|" and not groups:
            finished, forms = [*finished, *forms], [""]
            continue
        elif text in _OPENINGS:
            groups.append(text)
            ways = [_OPENINGS[text]]
        elif text.startswith(")") and groups:
            opening, is_last = groups.pop(), number + 1 == len(parts) or parts[number + 1][0] in ("|", ")")
            if opening not in ("(?=", "(?!") and not is_last:  # it never goes back into a group
                raise _lacks("a group in the middle of a branch")
            ways = [")" + text] if opening == "(?=" else ways
        elif text == "$":
            ways = [_END_OF_LINE]
        elif text != "|":
            raise _lacks(text)
        forms = [form + way for form in forms for way in ways]
        if len(forms) > 64:
            raise _lacks("so many possessive parts in one branch")
    return "|".join([*finished, *forms])


def _repeated(one: str, count: str, mode: str | None) -> list[str]:
    """The ways to spell a character or a set with its count. Each needs a branch of its own."""
    for escape in re.findall(_ESCAPE, one, re.DOTALL):
        if not _KNOWN_ESCAPE.fullmatch(escape):
            raise _lacks(escape)
    if re.search(r"\[|&&", re.sub(_ESCAPE, "", one)[1:]):
        raise _lacks("a set inside a set")
    if mode == "?":
        raise _lacks(f"the lazy {count}?")
    if mode is None:
        return [one + count]
    if count == "?":
        return [one, f"(?!{one})"]
    if count in ("*", "+"):
        return [f"{one}{count}(?!{one})"]
    return [f"(?:{one}{count})+"]  # to `tokenizers`, {1,3}+ is not possessive


def _lacks(what: str) -> UnsupportedError:
    return UnsupportedError(f"its split pattern has {what}, which the engine's regular expressions lack")
