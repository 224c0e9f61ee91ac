"""Integers that may be unknown until the model runs, such as a batch size, with enough algebra to tell equal ones.

A size is a number, or a number times some symbols. Whatever does not fit that form becomes a new symbol, the same
one each time the same thing is asked.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

_numbers = itertools.count(1)


@dataclass(frozen=True, slots=True)
class DynamicDim:
    """`factor` times the product of `symbols`. A positive symbol is a length; a negative one may be any integer."""

    factor: int
    symbols: tuple[int, ...]


Size = int | DynamicDim
Shape = tuple[Size, ...]


def fresh(*, positive: bool = True) -> DynamicDim:
    return DynamicDim(1, (next(_numbers) * (1 if positive else -1),))


def is_positive(size: Size) -> bool:
    return size > 0 if isinstance(size, int) else size.factor > 0 and size.symbols[0] > 0


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size, ()) if isinstance(size, int) else (size.factor, size.symbols)


def _size(factor: int, symbols: Iterable[int]) -> Size:
    ordered = tuple(sorted(symbols))
    return DynamicDim(factor, ordered) if factor and ordered else factor


def product(sizes: Iterable[Size]) -> Size:
    parts = [_parts(size) for size in sizes]
    return _size(math.prod(factor for factor, _ in parts), (symbol for _, symbols in parts for symbol in symbols))


def exact_quotient(a: Size, b: Size) -> Size | None:
    (factor_a, symbols_a), (factor_b, symbols_b) = _parts(a), _parts(b)
    if not is_positive(b) or factor_a % factor_b or Counter(symbols_b) - Counter(symbols_a):
        return None
    return _size(factor_a // factor_b, (Counter(symbols_a) - Counter(symbols_b)).elements())


def symbols_in(sizes: Iterable[Size]) -> set[int]:
    return {symbol for size in sizes for symbol in _parts(size)[1]}


def with_ones(size: Size, symbols: Collection[int]) -> Size:
    """What it comes to if those symbols are 1."""
    factor, own = _parts(size)
    return _size(factor, (symbol for symbol in own if symbol not in symbols))


def may_be_equal(a: Size, b: Size) -> bool:
    """Of lengths whose symbols are all above 1."""
    is_a_multiple = exact_quotient(a, b) is not None or exact_quotient(b, a) is not None
    if a == b or is_a_multiple or _parts(a)[1] == _parts(b)[1]:
        return a == b
    fixed, other = (a, b) if isinstance(a, int) else (b, a)
    return not isinstance(fixed, int) or (fixed % _parts(other)[0] == 0 and fixed > _parts(other)[0])


class Symbols:
    """Remembers the symbols that stand for expressions."""

    def __init__(self) -> None:
        self._named: dict[Hashable, DynamicDim] = {}
        self._broadcast_of: dict[DynamicDim, frozenset[Size]] = {}

    def named(self, *expression: Hashable, positive: bool = True) -> DynamicDim:
        if (expression, positive) not in self._named:
            self._named[expression, positive] = fresh(positive=positive)
        return self._named[expression, positive]

    def add(self, a: Size, b: Size) -> Size:
        if a == 0 or b == 0:
            return a if b == 0 else b
        if _parts(a)[1] == _parts(b)[1]:
            return _size(_parts(a)[0] + _parts(b)[0], _parts(a)[1])
        return self.named("add", frozenset((a, b)), positive=is_positive(a) and is_positive(b))

    def broadcast(self, a: Size, b: Size) -> Size:
        """A dynamic dimension may turn out to be 1, so two different ones give a third."""
        if a == b or b == 1:
            return a
        if a == 1 or isinstance(b, int):
            return b
        if isinstance(a, int):
            return a
        members = self._broadcast_of.get(a, frozenset([a])) | self._broadcast_of.get(b, frozenset([b]))
        result = self.named("broadcast", members)
        self._broadcast_of[result] = members if len(members) < 32 else frozenset([result])
        return result
