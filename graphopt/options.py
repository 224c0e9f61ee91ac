"""Declare an option once. Its keyword, its flag, its help and its type check all come from that declaration.

    @option_group("Weights")
    class QuantizeOptions(Options):
        block: int = declare(INTEGER, "Give every N input channels their own scale.", default=0)

`api/signature.py` turns groups into a function's keywords, and `cli/flags.py` turns those into flags.
"""

from __future__ import annotations

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from graphopt.errors import CallError, OptionError, option

PathLike = str | os.PathLike[str]
PathOrBytes = PathLike | bytes | bytearray | memoryview
Shapes = Mapping[str, Sequence[int]]


class Kind(NamedTuple):
    """A type of value."""

    description: str
    convert: Callable[[Any], Any]  # to one form; raises TypeError or ValueError for another type
    from_text: Callable[[str], Any] | None = str  # for the command line; None if it cannot be typed
    metavar: str | None = None
    repeats: bool = False  # the flag may be given again, and its values add up


def instance_of(*types: Any) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, types):
            raise TypeError
        return value

    return check


def several(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    """A lone text or path is one item, not a sequence of letters."""

    def convert_each(value: Any) -> tuple[Any, ...]:
        is_one = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
        return tuple(map(convert, [value] if is_one else value))

    return convert_each


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def _number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError
    return float(value)


def _path(value: Any) -> Any:
    instance_of(str)(os.fspath(value))
    return value


def _shapes(value: Any) -> Shapes:
    items = instance_of(Mapping)(value).items()
    return {instance_of(str)(name): [operator.index(size) for size in shape] for name, shape in items}


def _shape_from_text(text: str) -> Shapes:
    name, _, dims = text.rpartition("=")
    if not name:
        raise ValueError
    return {name: [int(dim) for dim in dims.strip("[]() ").lower().replace("x", ",").split(",") if dim.strip()]}


def _texts_by_name(value: Any) -> dict[str, str]:
    return {instance_of(str)(key): instance_of(str)(text) for key, text in instance_of(Mapping)(value).items()}


def pairs(metavar: str, split: Callable[[str, str], list[str]] = lambda text, sign: text.rsplit(sign, 1)) -> Kind:
    """Texts by name. On the command line each is NAME=TEXT, split at the last `=` unless `split` says otherwise."""

    def from_text(text: str) -> dict[str, str]:
        name, value = split(text, "=")
        return {name: value}

    return Kind("a mapping from text to text", _texts_by_name, from_text, metavar, repeats=True)


def _samples(value: Any) -> Any:
    """Samples are gone through more than once. What they hold is checked against the model."""
    if isinstance(value, bytes | bool | int | float):
        raise TypeError
    return list(value) if isinstance(value, Iterator) else value


FLAG = Kind("True or False", _flag)
INTEGER = Kind("a whole number", operator.index, int, "N")
NUMBER = Kind("a number", _number, float, "X")
TEXT = Kind("text", instance_of(str), str, "TEXT")
PATH = Kind("a path", _path, str, "FILE")
PATHS = Kind("a path, or a list of paths", several(_path), lambda text: [text], "FILE", repeats=True)
NAMES = Kind("a name, or a list of names", several(instance_of(str)), lambda text: [text], "NAME", repeats=True)
TENSORS = NAMES._replace(metavar="TENSOR...")  # on the command line, several may follow one flag
SHAPES = Kind("a mapping from input names to shapes", _shapes, _shape_from_text, "NAME=1,3,224,224", repeats=True)
SAMPLES = Kind("a path, arrays, or a list of either", _samples, str, "PATH")


class Option(NamedTuple):
    kind: Kind
    help: str
    flag: str | None = None  # if it is not the keyword with dashes
    off_flag: str | None = None  # the flag that sets it to False
    off_help: str | None = None
    metavar: str | None = None
    choices: Sequence[str] = ()  # in lower case; any case is accepted

    def checked(self, name: str, value: Any) -> Any:
        try:
            value = self.kind.convert(value)
        except OptionError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise OptionError(f"{option(name)} must be {self.kind.description}, not {value!r:.60}") from None
        if self.choices and value.lower() not in self.choices:
            raise OptionError(f"{option(name)} must be one of {', '.join(self.choices)}, not {value!r}")
        return value.lower() if self.choices else value


def declare(kind: Kind, help: str, *, default: Any = None, **details: Any) -> Any:
    """A field of a group. `details` are those of `Option`."""
    metadata = {"option": Option(kind, help, **details)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


class Options:
    """A group of options. Each value is checked and converted as the group is made; None means the default."""

    TITLE: ClassVar[str]
    DEFAULTS: ClassVar[dict[str, Any]]
    DECLARED: ClassVar[dict[str, Option]]

    # A dataclass would compile these methods anew for each group, which costs a tenth of a small command's time.
    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self.DECLARED.keys():
            raise CallError(f"{type(self).__name__} has no option {min(unknown)!r}")
        for name, declared in self.DECLARED.items():
            value, default = values.get(name), self.DEFAULTS[name]
            vars(self)[name] = default if value is None or value is default else declared.checked(name, value)
        self.validate()

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}; use dataclasses.replace")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"

    def validate(self) -> None:
        """Raise OptionError for values that are out of range, or that do not go together."""

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = {name: getattr(self, name) for name in self.DECLARED}
        defaults = self.DEFAULTS
        return {
            name: value
            for name, value in values.items()
            if value is not None and (defaults[name] is None or value != defaults[name])
        }

    @classmethod
    def pick(cls, *names: str) -> Selection:
        return Selection(cls, names)

    @classmethod
    def without(cls, *names: str) -> Selection:
        return Selection(cls, tuple(name for name in cls.DECLARED if name not in names))


class Selection(NamedTuple):
    """The options of a group that one function takes."""

    group: type[Options]
    names: tuple[str, ...]


G = TypeVar("G", bound=Options)


@dataclass_transform(kw_only_default=True, frozen_default=True)
def option_group(title: str) -> Callable[[type[G]], type[G]]:
    """Make a group of a class. `title` heads its flags in the command's help."""

    def make(cls: type[G]) -> type[G]:
        cls.__doc__ = cls.__doc__ or title
        group: Any = dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)
        group.TITLE = title
        declared = {each.name: each.metadata["option"] for each in fields(group)}
        own_first = (name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in declared)
        group.DECLARED = {name: declared[name] for name in own_first}
        group.DEFAULTS = {name: getattr(group, name, {}) for name in group.DECLARED}
        cls.__doc__ += "\n\n    Args:" + "".join(f"\n        {n}: {each.help}" for n, each in group.DECLARED.items())
        return cls

    return make
