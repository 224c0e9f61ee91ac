"""`convert` onto what is already there."""

import json

import pytest

import graphopt
from tests.llm.checkpoints import make_checkpoint
from tests.support.devices import faults
from tests.support.llm import edit_json, make_llm_folder
from tests.support.places import FIXTURES


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def settings(folder):
    return json.loads((folder / "config.json").read_bytes())


@pytest.mark.parametrize("other", ["another tool's", "another architecture"])
def test_another_model_is_replaced_only_by_force(other, cli, checkpoint, tmp_path):
    out = tmp_path / "out"
    if other == "another tool's":
        make_llm_folder(out)
    else:
        graphopt.convert(make_checkpoint(tmp_path / "qwen", "qwen3"), out, plain=True)
    before = contents(out)
    with pytest.raises(graphopt.FileError, match="force=True"):
        graphopt.convert(checkpoint, out, plain=True)
    assert contents(out) == before
    result = cli("convert", checkpoint, "-o", out, "--force", "--plain")
    assert result.exit_code == 0, result.output
    assert json.loads((out / "llm_config.json").read_bytes())["model_type"] == "llama" and not faults(out)


def test_the_users_settings_stay_and_the_rest_follow_the_checkpoint(checkpoint, tmp_path):
    out = tmp_path / "out"
    edit_json(checkpoint / "generation_config.json", do_sample=True, top_k=5, top_p=0.5)
    graphopt.convert(checkpoint, out, plain=True)
    edit_json(out / "config.json", thread_num=2, system_prompt="Be brief.")
    edit_json(checkpoint / "generation_config.json", top_k=9, top_p=None)
    graphopt.convert(checkpoint, out, plain=True)
    found = settings(out)
    assert (found["thread_num"], found["system_prompt"], found["top_k"]) == (2, "Be brief.", 9) and "top_p" not in found


def test_a_folder_of_the_first_release_gets_the_new_sampler(checkpoint, folder):
    expected = settings(folder)
    edit_json(checkpoint / "generation_config.json", top_k=0)
    edit_json(folder / "config.json", sampler_type="mixed", top_k=0, dynamic_option=None)
    edit_json(folder / "llm_config.json", graphopt_defaults=None)
    graphopt.convert(checkpoint, folder, plain=True)
    assert settings(folder) == expected


def test_a_table_that_is_no_longer_used_goes(checkpoint, tmp_path):
    graphopt.convert(checkpoint, tmp_path / "out", fp32=True)
    assert any((tmp_path / "out").glob("embeddings*"))
    graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    assert not any((tmp_path / "out").glob("embeddings*"))


def test_an_onnx_model_replaces_another_file_only_by_force(text):
    before = text.read_bytes()
    with pytest.raises(graphopt.FileError, match="force=True"):
        graphopt.convert(FIXTURES / "digits.onnx", text)
    assert text.read_bytes() == before
    graphopt.convert(FIXTURES / "digits.onnx", text, force=True)
    assert not faults(text)


def test_a_cache_outside_the_folder_is_refused_before_calibration(checkpoint, folder, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "0_2_2_0_sync.static").write_bytes(b"old")
    edit_json(folder / "config.json", use_mmap=True, tmp_path=str(tmp_path / "cache"))
    steps = []
    with pytest.raises(graphopt.FileError, match="outside the model's folder"):
        graphopt.convert(checkpoint, folder, calibration="self", progress=lambda *step: steps.append(step))
    assert not steps
