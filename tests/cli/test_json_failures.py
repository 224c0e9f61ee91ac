"""With --json, standard output is one object, however the command ends."""

import json
import subprocess
import sys

import pytest

from tests.support.places import posix_only


def parsed(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (["inspect", "missing.mnn", "--json"], "FileError", "missing.mnn"),
        (["inspect", "m.mnn", "--no-such-flag", "--json"], "UsageError", "--no-such-flag"),
        (["weights", "export", "--json"], "UsageError", "SOURCE"),
        (["no-such-command", "--json"], "UsageError", "no-such-command"),
        (["--json", "inspect", "m.mnn"], "UsageError", "--json"),
    ],
)
def test_an_error(arguments, kind, words, cli):
    result = cli(*arguments)
    said = parsed(result.stdout)
    assert (said["ok"], said["error"]["type"], said["verification"]) == (False, kind, None)
    assert said["error"]["exit_code"] == result.exit_code == 2
    assert words in said["error"]["message"] and words in result.stderr


def test_a_file_of_that_name_is_no_flag(cli):
    assert cli("inspect", "--", "--json").stdout == ""


def test_a_failed_verification_has_its_figures(digits, cli, tmp_path):
    result = cli(
        "quantize", digits, "-o", tmp_path / "m.mnn", "--bits", 4, "--plain", "--verify", "--tolerance", 1e-4, "--json"
    )
    said = parsed(result.stdout)
    assert (result.exit_code, said["error"]["type"]) == (1, "VerificationError")
    assert said["verification"]["outputs"][0]["relative_l2"] > said["verification"]["tolerance"] == 1e-4


@posix_only
@pytest.mark.parametrize(
    ("mishap", "kind", "code"),
    [
        ("signal.raise_signal(signal.SIGINT)", "Interrupted", 130),
        ("signal.raise_signal(signal.SIGTERM)", "Interrupted", 143),
        ("{}['key']", "UnexpectedError", 2),
        ("dict(error={'type': 'none', 'far': 1e999})", "none", 143),  # and then a signal, after the report
    ],
)
def test_a_command_that_is_cut_short(mishap, kind, code):
    script = (
        "import signal, graphopt.cli.commands.inspect as module;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "late = lambda report: signal.raise_signal(signal.SIGTERM);"
        f"module.COMMAND = module.COMMAND._replace(run=lambda model: {mishap}, is_negative=late);"
        "import graphopt.__main__"
    )
    result = subprocess.run([sys.executable, "-c", script, "inspect", "m.mnn", "--json"], capture_output=True)
    assert (result.returncode, parsed(result.stdout)["error"]["type"]) == (code, kind)
    assert (b"Traceback" in result.stderr) == (kind == "UnexpectedError")
