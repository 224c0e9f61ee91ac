"""MNN's releases."""

import re
from typing import NamedTuple, Self

from graphopt.errors import OptionError, option


class Release(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """As the option `min_runtime` takes it."""
        match = re.fullmatch(r"v?([0-9]{1,3})(?:\.([0-9]{1,3}))?(?:\.([0-9]{1,3}))?", str(text).strip().lower())
        if match is None:
            raise OptionError(
                f"{option('min_runtime')} takes an MNN release such as {DEFAULT_MIN_RUNTIME}, not {text!r}"
            )
        release = cls(*map(int, match.groups("0")))
        if release < OLDEST:
            raise OptionError(f"{option('min_runtime')} cannot be {release}: graphopt supports MNN from {OLDEST}")
        return release

    def __str__(self) -> str:
        return "{}.{}.{}".format(*self)


OLDEST = Release(3, 0, 0)
DEFAULT_MIN_RUNTIME = Release(3, 5, 0)
NEWEST = Release(3, 6, 1)
