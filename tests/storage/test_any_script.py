"""Paths in any script, whatever the encoding of the output."""

import json
import os
import subprocess
import sys

import pytest

import graphopt
from tests.support.devices import faults
from tests.support.llm import embedding_bytes, make_llm_folder
from tests.support.places import FIXTURES


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "模型 😀").mkdir()
    return tmp_path / "模型 😀"


def test_a_model_and_its_weights_go_out_and_back(folder):
    model = folder / "数字😀.mnn"
    graphopt.externalize(FIXTURES / "digits.mnn", model)
    for name in ("权重.npz", "权重.safetensors"):
        graphopt.export_weights(model, folder / name)
        graphopt.import_weights(model, folder / name, model)
    graphopt.inline(model)
    assert graphopt.diff(FIXTURES / "digits.mnn", model).same


def test_an_llm_folder(folder, tmp_path):
    model = make_llm_folder(tmp_path / "原")
    graphopt.externalize(model, folder / "语言😀.mnn", align=64)
    assert embedding_bytes(folder) == embedding_bytes(model.parent)
    assert faults(folder / "语言😀.mnn") == []


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "utf-8"])
def test_names_are_printed_to_a_pipe_in_any_encoding(encoding, folder):
    def run(*arguments):
        command = [sys.executable, "-m", "graphopt", *arguments]
        result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": encoding})
        return result.stdout + result.stderr

    model = folder / "数字😀.mnn"
    shown = str(model).encode(encoding, "backslashreplace")
    assert b"cannot read " + shown in run("inline", model)
    assert shown in run("externalize", FIXTURES / "digits.mnn", "-o", model)
    assert str(model) in json.loads(run("inspect", model, "--json")).values()
