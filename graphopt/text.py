"""Numbers and lists, as messages and reports word them."""

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.1f} {unit}"
    return f"{nbytes} B"


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few items, and how many more there are: "a, b, c and 7 more"."""
    words = list(map(str, items))
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def some_names(names: Iterable[object], limit: int = 3) -> str:
    """The same, with each in quotes."""
    return some((f"'{name}'" for name in names), limit)
