"""Give a public function the keywords of its option groups."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from graphopt.errors import CallError, OptionError
from graphopt.options import Options, Selection

R = TypeVar("R")

_PARTS = ("optimize", "cut", "quantize", "verification", "saved")  # the fields in which reports hold other reports


def public(*positional: str, **groups: type[Options] | Selection) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Callers pass each option as a keyword. The function gets each group as one value, by the name given here.

    The options named in `positional` may also follow the function's own arguments. The docstring gains a line for each
    option, and the notes of the result go to `logging`.
    """
    selections = {name: each if isinstance(each, Selection) else each.without() for name, each in groups.items()}

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        signature = _signature(function, selections, positional)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> R:
            try:
                given = signature.bind(*arguments, **keywords).arguments
            except TypeError as error:
                hint = "; give options by keyword" if "too many" in str(error) else ""
                raise CallError(f"{function.__qualname__}(): {error}{hint}") from None
            if given.get("progress") is not None and not callable(given["progress"]):
                raise OptionError(f"`progress` must be a function, not {given['progress']!r:.60}")
            values = {
                name: group(**{key: given[key] for key in keys if key in given})
                for name, (group, keys) in selections.items()
            }
            own = {key: value for key, value in given.items() if not any(key in s.names for s in selections.values())}
            result = function(**own, **values)
            _log_notes(result)
            return result

        vars(call).update(__signature__=signature, option_groups=tuple(selections.values()))
        call.__doc__ = _with_options(function.__doc__, selections)
        return call

    return decorate


def option_groups(function: Callable[..., Any]) -> tuple[Selection, ...]:
    groups: tuple[Selection, ...] = vars(function)["option_groups"]
    return groups


def _signature(
    function: Callable[..., Any], selections: dict[str, Selection], positional: tuple[str, ...]
) -> inspect.Signature:
    signature, new = inspect.signature(function), inspect.Parameter
    parameters = {name: each for name, each in signature.parameters.items() if name not in selections}
    for group, names in selections.values():
        for name in names:
            kind = new.POSITIONAL_OR_KEYWORD if name in positional else new.KEYWORD_ONLY
            parameters[name] = new(name, kind, default=None if group.DEFAULTS[name] == {} else group.DEFAULTS[name])
    return signature.replace(parameters=sorted(parameters.values(), key=lambda parameter: parameter.kind))


def _with_options(docstring: str | None, selections: dict[str, Selection]) -> str:
    lines = {
        name: f"\n    {name}: {group.DECLARED[name].help}" for group, names in selections.values() for name in names
    }
    return inspect.cleandoc(docstring or "").replace("\n\nReturns:", "".join(lines.values()) + "\n\nReturns:")


def _notes_of(report: object) -> Iterator[str]:
    yield from getattr(report, "notes", ())
    if hasattr(report, "__dataclass_fields__"):
        for part in (*(getattr(report, name, None) for name in _PARTS), *getattr(report, "models", ())):
            yield from _notes_of(part)


def _log_notes(report: object) -> None:
    if notes := dict.fromkeys(_notes_of(report)):
        import logging  # which is slow to import, and most calls have no note

        logger = logging.getLogger("graphopt")
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())  # or Python would print them
        for note in notes:
            logger.warning("%s", note)
