import json
import os
import shutil
import subprocess
import sys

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
