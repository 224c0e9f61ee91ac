"""Keywords, flags, help and type checks all come from one declaration."""

import dataclasses
import inspect
import re
import shlex

import numpy as np
import pytest

import graphopt
from graphopt.api.signature import option_groups
from graphopt.cli import flags
from graphopt.cli.main import COMMANDS, command_named
from tests.support.places import FIXTURES

DIGITS, ONNX = FIXTURES / "digits.mnn", FIXTURES / "digits.onnx"
SAMPLE = {"image": np.zeros((1, 1, 8, 8), np.float32)}
CALLS = {
    "load": [DIGITS],
    "externalize": [DIGITS, "out.mnn"],
    "externalize_together": [[DIGITS], "set", "all.weight"],
    "inline": [DIGITS, "out.mnn"],
    "optimize": [DIGITS, "out.mnn"],
    "cut": [DIGITS, "out.mnn"],
    "quantize": [DIGITS, "out.mnn"],
    "convert": [ONNX, "out.mnn"],
    "from_onnx": [ONNX],
    "inspect": [DIGITS],
    "check": [DIGITS],
    "diff": [DIGITS, DIGITS],
    "verify": [DIGITS, DIGITS, graphopt.Verify()],
    "profile": [DIGITS],
    "run": [DIGITS, SAMPLE],
    "chat": [DIGITS, "Hi"],
    "embed": [DIGITS, "Hi"],
    "to_bytes": [DIGITS],
    "to_external_bytes": [DIGITS],
    "list_weights": [DIGITS],
    "export_weights": [DIGITS, "out.npz"],
    "import_weights": [DIGITS, DIGITS, "out.mnn"],
}
FUNCTIONS = [name for name in graphopt.__all__ if inspect.isfunction(getattr(graphopt, name))]


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type_is_an_option_error(name, tmp_path):
    function, arguments = getattr(graphopt, name), CALLS[name]
    keywords = [each.name for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY]
    for wrong in (object(), 2.5j, [object()]):
        for position in range(len(arguments)):
            with pytest.raises(graphopt.OptionError):
                function(*arguments[:position], wrong, *arguments[position + 1 :])
        for keyword in keywords:
            with pytest.raises(graphopt.OptionError):
                function(*arguments, **{keyword: wrong})
    with pytest.raises(graphopt.OptionError, match="alignment"):
        function(*arguments, alignment=64)
    assert not any(tmp_path.iterdir())


def test_every_function_is_tried():
    assert set(FUNCTIONS) - CALLS.keys() == {"list_passes", "rule"}


def test_numbers_from_numpy_are_numbers():
    assert graphopt.quantize(DIGITS, "out.mnn", np.int64(8), symmetric=np.True_, align=np.uint8(4)).quantize.layers


@pytest.mark.parametrize("name", [*CALLS, "Model.save", "Model.optimize", "Model.cut", "Model.quantize", "Runner.run"])
def test_a_docstring_gives_the_arguments_the_result_and_the_errors(name):
    function = eval(name, vars(graphopt) | {each: getattr(graphopt, each) for each in graphopt.__all__})
    text = inspect.getdoc(function)
    described = re.findall(r"^    (\w+): \S", text.partition("Args:")[2].partition("Returns:")[0], re.MULTILINE)
    assert sorted(described) == sorted(inspect.signature(function).parameters.keys() - {"self"})
    assert "Returns:" in text and "Raises:" in text


def test_the_help_of_verify_describes_each_setting():
    described = re.findall(r"^    (\w+): \S", inspect.getdoc(graphopt.Verify), re.MULTILINE)
    assert sorted(described) == sorted(field.name for field in dataclasses.fields(graphopt.Verify))


def test_an_error_names_the_option_as_its_caller_wrote_it(cli):
    with pytest.raises(graphopt.OptionError, match="`min_elements` applies only with `external=True`"):
        graphopt.optimize(DIGITS, "out.mnn", min_elements=5)
    assert (
        "--min-elements applies only with --external" in cli("optimize", DIGITS, "-o", "o", "--min-elements", 5).stderr
    )
    assert "--approximate cannot be used with --no-optimize" in (
        cli("convert", ONNX, "-o", "o", "--approximate", "--no-optimize").stderr
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_examples_that_parse(name, cli):
    command, text = command_named(name), cli(*name.split(), "--help").stdout
    examples = re.findall(rf"^  graphopt {name} (.*)", text[: text.index("Arguments:")], re.MULTILINE)
    assert 2 <= len(examples) <= 3
    for example in examples:
        flags.parse(name, command, flags.flags_of(command), shlex.split(example))
    assert max(section.count("\n  --") for section in text.split("\n\n")) <= 14


@pytest.mark.parametrize("name", COMMANDS)
def test_each_keyword_has_a_flag(name):
    command = command_named(name)
    keywords = {keyword for _, names in option_groups(command.function) for keyword in names}
    assert keywords - {flag.keyword for flag in flags.flags_of(command)} <= {"extra_passes"}


def test_values_may_start_with_a_dash_and_come_in_any_order():
    command = command_named("cut")
    words = ["--outputs", "a", "b", "-o", "-out.mnn", "m.mnn", "--rename", "a=b=c", "--outputs=-c", "--verify"]
    given = flags.parse(
        "cut", command, flags.flags_of(command), [*words, "--mean", "-1,0,1", "--samples", "s", "--samples", "t"]
    )
    assert given == {
        "model": "m.mnn",
        "output": "-out.mnn",
        "outputs": ["a", "b", "-c"],
        "rename": {"a=b": "c"},
        "verify": {"inputs": ["s", "t"], "mean": "-1,0,1"},
    }


@pytest.mark.parametrize("command", [["quantize", DIGITS, "--bits", 4], ["convert", ONNX, "--bits", 3, "--external"]])
def test_a_report_fits_a_screen_and_verbose_has_every_layer(command, cli):
    short, full = (cli(*command, "-o", "out.mnn", *more).stdout for more in ([], ["--verbose"]))
    assert short.startswith("Wrote out.mnn") and "Next: " in short and short.count("\n") <= 12
    assert "encoding  block" in full and "encoding  block" not in short
