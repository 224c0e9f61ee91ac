"""List the public interface of the graphopt that Python imports: a line for each name, with what it offers.

To record a release, run this at its commit and keep the output in fixtures/stored/.
"""

import contextlib
import dataclasses
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import graphopt
from graphopt.cli.flags import flags_of, parser_of
from graphopt.cli.main import COMMANDS, command_named
from graphopt.mnn import tables
from tests.support.command import run_command

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
# The other methods of these two are our own.
_DOCUMENTED = {
    "Graph": "producer readers tensor_name sole_producer sole_reader is_exposed fact constant add_op add_constant "
    "rewrite set_inputs absorb bypass",
    "Payload": "of read array",
}
_COMMANDS = [
    "externalize digits.mnn -o external.mnn --verify",
    "inline external.mnn -o inline.mnn",
    "inspect external.mnn",
    "optimize digits.mnn -o fast.mnn",
    "cut digits.mnn -o part.mnn",
    "quantize digits.mnn -o small.mnn --bits 5 --skip *0*",
    "convert digits.onnx -o converted.mnn --bits 8",
    "check small.mnn",
    "diff digits.mnn small.mnn",
    "verify digits.mnn fast.mnn",
    "weights list digits.mnn --stats",
    "weights export digits.mnn -o weights.npz",
    "weights import digits.mnn weights.npz -o filled.mnn",
]


def _arguments(function):
    """`name` can be passed by keyword, `name@0` by position, and `name!` must be passed."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield parameter.name
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{parameter.name}@{position}"
            default = repr(parameter.default).replace(" ", "")
            yield f"{parameter.name}!" if parameter.default is parameter.empty else f"{parameter.name}={default}"


def _library():
    yield "graphopt", graphopt.__all__
    for name in graphopt.__all__:
        value = getattr(graphopt, name)
        if inspect.isfunction(value):
            yield f"{name}()", _arguments(value)
        elif issubclass(value, Exception):
            yield name, [base.__name__ for base in value.__mro__]
        elif dataclasses.is_dataclass(value):
            yield name, [field.name for field in dataclasses.fields(value)]
        else:
            members = _DOCUMENTED.get(name, "").split() or [member for member in vars(value) if member[0] != "_"]
            yield name, [member for member in members if hasattr(value, member)]
            for member in members:
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield f"{name}.{member}()", _arguments(method)
    yield "passes", graphopt.list_passes()
    yield (
        "tables",
        [name for name, value in vars(tables).items() if getattr(value, "__module__", "") == tables.__name__],
    )


def _flags():
    for name in COMMANDS:
        command, words = command_named(name), []
        for action in parser_of(name, command, flags_of(command))._actions:
            flags = action.option_strings or [action.dest]
            words += [*flags, *(f"{flag}!" for flag in flags if action.required and action.nargs != "*")]
            if (action.metavar or "").startswith("{"):
                words += [f"{flags[-1]}={choice}" for choice in action.metavar.strip("{}").split(",")]
        yield f"graphopt {name}", words


def _keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict) and not any(word in path for word in ("counts", "changes", "bytes_", "shapes")):
        for key, item in value.items():  # the keys of those come from the model
            yield path + key
            yield from _keys(item, f"{path}{key}.")


def _json():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("digits.mnn", "digits.onnx"):
            shutil.copy(FIXTURES / name, folder)
        for line in _COMMANDS:
            result = run_command(*line.split(), "--json")
            yield f"{line.partition('.')[0].rpartition(' ')[0]} --json", list(_keys(json.loads(result.stdout)))


def surface():
    return {name: set(words) for name, words in (*_library(), *_flags(), *_json())}


if __name__ == "__main__":
    for name, words in surface().items():
        print(f"{name}: {' '.join(sorted(words))}")
