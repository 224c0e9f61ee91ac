import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from tests.support.mnn import field_differences
from tests.support.nets import Builder, floats
from tests.support.places import FIXTURES


def test_there_and_back_in_a_folder_with_spaces_and_chinese(cli, tmp_path):
    folder = tmp_path / "我的 模型"
    folder.mkdir()
    model = shutil.copyfile(FIXTURES / "digits.mnn", folder / "数字 v2.mnn")
    result = cli("externalize", model, "--verify")
    assert result.exit_code == 0
    assert all(
        words in result.stdout for words in ("数字 v2.mnn.weight", "The input was", "within the tolerance", "Next: ")
    )
    assert "matches its fingerprint" in cli("check", model).stdout
    assert cli("inline", model, "-o", folder / "回来.mnn").exit_code == 0
    assert field_differences(FIXTURES / "digits.mnn", folder / "回来.mnn") == []


def test_json_reports_keep_their_keys(digits, cli):
    def keys(*arguments):
        return set(json.loads(cli(*arguments, "--json").stdout))

    saved = {"before", "after", "external_records", "inline_records", "shared_bytes", "kept_inline", "notes"}
    assert keys("externalize", digits) >= saved <= keys("inline", digits)
    assert keys("inspect", digits) >= {"inputs", "outputs", "op_counts", "encodings", "largest", "external_bytes"}
    assert keys("check", digits) >= {"ok", "fingerprint", "findings"}
    assert keys("diff", digits, digits) >= {"same", "differences"}
    assert keys("verify", digits, digits) >= {"ok", "outputs", "first_difference"}


def test_settings_of_verify_need_the_flag(digits, cli):
    assert "settings of --verify" in cli("externalize", digits, "--tolerance", 0).stderr


@pytest.mark.parametrize("command", ["inspect", "externalize", "check"])
def test_names_from_a_model_stay_text(command, cli, tmp_path):
    b = Builder()
    b.op(OpType.PReLU, [b.input(1, 2, 2, 2)], t.PRelu(slope=floats([1, 2])), name="[red]\x1b[2J\n\u202e\udcff")
    b.last.inputIndexes = [1] if command == "check" else [0]
    result = cli(command, b.write(tmp_path / "m.mnn"))
    assert r"[red]\x1b[2J\n\u202e\udcff" in result.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_progress_bar_appears_on_a_terminal(digits):
    controller, terminal = os.openpty()
    script = "import graphopt.cli.display as d; d._PROGRESS_DELAY = 0; import graphopt.__main__"
    command = [sys.executable, "-c", script, "externalize", digits, "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    drawn = os.read(controller, 1 << 16)
    assert b"Writing digits.mnn" in drawn and b"100%" in drawn
    assert json.loads(result.stdout)["external_records"] > 0


def test_a_file_that_a_write_removes_is_named(external_digits, cli):
    result = cli("inline", external_digits)
    assert f"Removed {external_digits}.weight" in result.stdout


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("externalise m.mnn", "did you mean externalize?"),
        ("externalize m.mnn --verfy", "did you mean --verify?"),
        ("externalize m.mnn out.mnn", "put -o before it"),
        ("externalize m.mnn -o new/", "such as new/model.mnn"),
        ("--json inspect m.mnn", "the command must come first"),
        ("cut --outputs logits m.mnn -o c.mnn", "put MODEL before it"),
    ],
)
def test_a_slip_on_the_command_line_gets_advice(words, advice, cli):
    result = cli(*words.split())
    assert result.exit_code == 2 and advice in result.stderr


@pytest.mark.parametrize("flags", [["--bits", 8], ["--fp16"]])
def test_the_next_step_after_quantizing_passes_a_good_model(flags, digits, cli, tmp_path):
    np.save(sample := tmp_path / "x.npy", np.random.default_rng(0).random((4, 1, 8, 8)))
    command = cli("quantize", digits, "-o", tmp_path / "q.mnn", *flags).stdout.split("`")[-2]
    assert cli(*(sample if word == "SAMPLES" else word for word in shlex.split(command)[1:])).exit_code == 0


def test_json_names_an_error_by_a_documented_class(cli, tmp_path):
    (tmp_path / "junk.mnn").write_text("junk" * 9)
    assert json.loads(cli("inspect", tmp_path / "junk.mnn", "--json").stdout)["error"]["type"] == "FormatError"


def test_a_model_with_nothing_to_move_and_an_op_that_the_cpu_lacks(cli, tmp_path):
    b = Builder()
    x = b.input(1, 2, 2, 2)
    b.op(OpType.EltwiseInt8, [x, x], t.EltwiseInt8())
    said = cli("externalize", b.write(tmp_path / "m.mnn")).stdout
    assert "No weights could move" in said and "does not run on the CPU" in said and "ship both" not in said
