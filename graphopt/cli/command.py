"""What a command is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphopt.options import Selection


class UsageError(Exception):
    """The command line makes no sense."""


class Argument(NamedTuple):
    """One that is not an option of the library: a path, or a switch of the command alone."""

    keyword: str
    metavar: str | None  # None for a switch
    help: str
    flags: Sequence[str] = ()  # none for a positional argument
    is_required: bool = True
    takes_several: bool = False


class Call(NamedTuple):
    """One run of a command."""

    keywords: dict[str, Any]  # for the library's function
    verbose: bool


class Command(NamedTuple):
    function: Callable[..., Any]  # of the library; its option groups become the flags
    show: Callable[[Any, Call], None]
    description: str
    examples: Sequence[str]  # what follows the command's name
    arguments: Sequence[Argument]
    # For the few that are more than one call of the function:
    run: Callable[..., Any] | None = None
    live: Callable[[Call], None] | None = None  # prints as it works, in place of `run` and `show`, unless for --json
    more_groups: Sequence[Selection] = ()
    flag_names: Mapping[str, str] = {}  # in place of the usual ones, by "Group.keyword"
    is_negative: Callable[[Any], bool] = lambda report: False  # the exit code is then 1
    shortcuts: Mapping[str, Callable[[], None]] = {}  # switches that print something in place of the work


MODEL = Argument("model", "MODEL", "The model: a .mnn file, or an LLM folder.")
OUTPUT = Argument("output", "OUT", "Where to write.", ("-o", "--output"))
OUTPUT_OR_IN_PLACE = OUTPUT._replace(help="Where to write. Without it, MODEL is replaced.", is_required=False)
