"""The keys of a checkpoint's `config.json`, each checked as it is read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from graphopt.errors import FormatError, UnsupportedError


class Settings(dict[str, Any]):
    """A key that is null counts as absent."""

    def size(self, key: str, default: int | None = None) -> int:
        value = self._value(key, default)
        if type(value) is not int or not 0 < value < 2**24:
            raise FormatError(f"`{key}` must be a whole number above 0, not {value!r:.80}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self._value(key, default)):
            raise FormatError(f"`{key}` must be a number above 0, not {value!r:.80}")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        if not isinstance(values := self.get(key), list) or len(values) != count or not all(map(_is_positive, values)):
            raise FormatError(f"`{key}` must be a list of {count} numbers above 0")
        return values

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self._value(key, default)) not in (False, True):
            raise FormatError(f"`{key}` must be true or false, not {value!r:.80}")
        return bool(value)

    def words(self, key: str, count: int, known: Collection[str]) -> list[str]:
        if not isinstance(values := self.get(key), list) or len(values) != count:
            raise FormatError(f"`{key}` must be a list of {count} names")
        for value in values:
            if str(value) not in known:
                raise UnsupportedError(f"its `{key}` has {value!r:.80}, which is not supported in this family")
        return values

    def part(self, key: str) -> "Settings":
        if not isinstance(value := self._value(key, {}), dict):
            raise FormatError(f"`{key}` must be an object")
        return Settings(value)

    def refuse_other_values(self, harmless: Mapping[str, tuple[Any, ...]]) -> None:
        """For keys that would change the result, each with the values that do not."""
        for key, values in harmless.items():
            if self.get(key) not in (None, *values):
                raise UnsupportedError(f"its `{key}` is {self[key]!s:.80}, which is not supported")

    def _value(self, key: str, default: object) -> Any:
        return default if self.get(key) is None else self[key]


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf and value < 2**128
