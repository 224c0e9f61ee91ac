"""Which files a write may replace, and which it takes along."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import graphopt
from tests.storage.test_atomic_write import contents, interrupted, mocked_hold, states_between_renames
from tests.support.llm import make_llm_folder
from tests.support.places import FIXTURES, listing, posix_only, weights_of

A, B = FIXTURES / "digits.mnn", FIXTURES / "transformer.mnn"


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(cli, folder, words, *arguments):
    before = contents(folder)
    result = cli(*arguments)
    assert result.exit_code == 2 and words in result.stderr, result.stderr
    assert contents(folder) == before


def with_other_weights(model):
    loaded = graphopt.load(model)
    name = next(iter(loaded.weights))
    loaded.weights[name] = loaded.weights[name] * 2
    return loaded


WRITERS = {
    "externalize": ("m.mnn", ["externalize", A, "-o"]),
    "inline": ("m.mnn", ["inline", A, "-o"]),
    "optimize": ("m.mnn", ["optimize", A, "-o"]),
    "cut": ("m.mnn", ["cut", A, "-o"]),
    "quantize": ("m.mnn", ["quantize", A, "--fp16", "-o"]),
    "import": ("m.mnn", ["weights", "import", A, A, "-o"]),
    "recipe": ("pyproject.toml", ["quantize", A, "--fp16", "-o", "m.mnn", "--plain", "--save-recipe"]),
    "shared": ("all.weight", ["externalize", A, B, "-o", ".", "--shared"]),
    "safetensors": ("model.safetensors", ["weights", "export", A, "-o"]),
    "npz": ("m.npz", ["weights", "export", A, "-o"]),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_command_replaces_only_what_it_writes(writer, cli, tmp_path):
    name, command = WRITERS[writer]
    target = tmp_path / name
    target.write_text("[project]\nname = 'mine'\n")
    assert_refused(cli, tmp_path, "--force", *command, name)
    assert cli(*command, name, "--force").exit_code == 0
    assert cli(*command, name).exit_code == 0  # twice
    target.chmod(0o444)
    assert_refused(cli, tmp_path, "read-only", *command, name)
    assert cli(*command, name, "--force").exit_code == 0


@pytest.mark.parametrize("name", ["notes.txt", "model.pt", "m.json", "m"])
def test_content_decides_and_not_the_name(name, cli, tmp_path):
    (tmp_path / name).touch()  # as mktemp leaves it
    for model in (A, B):
        assert cli("externalize", model, "-o", name).exit_code == 0
    np.savez(tmp_path / "sample.npz", x=np.ones(3))
    os.replace(tmp_path / "sample.npz", tmp_path / name)
    assert_refused(cli, tmp_path, "not an MNN model", "inline", A, "-o", name)


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "raw"])
def test_an_export_replaces_an_earlier_one_of_another_model(name, tmp_path):
    for model in (B, A):
        graphopt.export_weights(model, name)
    assert graphopt.list_weights(name).tensors[0].name in graphopt.load(A).weights


def test_an_export_spares_files_of_its_format_from_other_programs(cli, tmp_path):
    arrays = {"x": np.ones(3, np.float32)}
    save_file(arrays, tmp_path / "model.safetensors", {"format": "pt"})
    np.savez(tmp_path / "sample.npz", **arrays)
    np.savez_compressed(tmp_path / "packed.npz", **arrays)
    for name in listing(tmp_path):
        assert_refused(cli, tmp_path, "that graphopt exported", "weights", "export", A, "-o", name)


def test_neon_text_spares_a_tokenizer(cli, tmp_path):
    for outputs in (4, 8):
        weights = {"fc.weight": np.ones((outputs, 4), np.float32), "fc.bias": np.ones(outputs, np.float32)}
        np.savez(tmp_path / "dense.npz", **weights)
        graphopt.export_weights("dense.npz", "dense.txt")
    (tmp_path / "tokenizer.txt").write_text("430 3\n0 0 0\n")
    assert_refused(cli, tmp_path, "not a NEON text", "weights", "export", "dense.npz", "-o", "tokenizer.txt")


def test_a_raw_export_spares_files_past_its_manifest(cli, tmp_path):
    graphopt.export_weights(A, "raw")
    (tmp_path / "raw" / f"snoop_bin_{len(listing(tmp_path / 'raw')) - 1}.bin").write_bytes(b"mine")
    for model in (A, B):
        assert_refused(cli, tmp_path / "raw", "no export wrote it", "weights", "export", model, "-o", "raw")


def test_a_recipe_that_the_user_wrote_is_spared(cli, tmp_path):
    command = "quantize", A, "-o", "m.mnn", "--save-recipe", "r.toml"
    for bits in (8, 6):
        assert cli(*command, "--bits", bits).exit_code == 0
    (tmp_path / "r.toml").write_text((tmp_path / "r.toml").read_text() + "# the first layer is touchy\n")
    assert_refused(cli, tmp_path, "not a recipe that graphopt saved", *command, "--recipe", "r.toml")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("external", [False, True])
def test_an_update_since_loading_is_never_lost(external, force, digits):
    if external:
        graphopt.externalize(digits)
    late = graphopt.load(digits)
    graphopt.import_weights(digits, with_other_weights(digits), digits)
    with pytest.raises(graphopt.FileError, match="has changed since it was loaded"):
        late.save(digits, force=force)
    with pytest.raises(graphopt.FileError, match="has changed since it was loaded"):
        graphopt.externalize_together({digits.name: late}, digits.parent, "all.weight", force=force)
    assert graphopt.diff(with_other_weights(A), digits).same


@posix_only
def test_a_model_may_replace_what_it_saved_itself(external_digits, tmp_path, monkeypatch):
    model = graphopt.load(external_digits.name)
    monkeypatch.chdir(tmp_path.parent)
    model.save(external_digits, external=False)
    graphopt.externalize(model, external_digits, align=64)
    model.save(external_digits, external=True)
    assert graphopt.diff(A, external_digits).same


def test_of_commands_at_once_each_is_applied_or_fails(digits):
    names, gate, applied = list(graphopt.load(digits).weights)[:4], threading.Barrier(4), []

    def fill(name):
        model = graphopt.load(digits)
        model.weights[name] = np.full_like(model.weights[name], 3)
        gate.wait()
        try:
            model.save(digits)
            applied.append(name)
        except graphopt.FileError as error:
            assert "has changed" in str(error)

    threads = [threading.Thread(target=fill, args=[name]) for name in names]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(applied) == 1 and (graphopt.load(digits).weights[applied[0]] == 3).all()


@pytest.mark.parametrize(
    "how", ["renamed", "copied", "moved away", "swapped", pytest.param("linked", marks=posix_only)]
)
def test_weights_that_another_model_needs_are_kept(how, cli, tmp_path):
    graphopt.externalize(A, "m.mnn")
    shutil.copy("m.mnn", "old.bak")
    if how in ("renamed", "moved away"):
        os.remove("m.mnn")
    if how in ("moved away", "swapped"):
        os.remove("old.bak")
    if how == "swapped":  # for a model whose weights have the same size
        with_other_weights(A).save("twin.mnn", external=True)
        os.replace("twin.mnn", "m.mnn")
    if how == "linked":
        os.symlink("m.mnn.weight", "old.bak.weight")
    words = "only copy" if how in ("moved away", "swapped") else "old.bak needs it"
    assert_refused(cli, tmp_path, words, "externalize", B, "-o", "m.mnn")
    assert cli("externalize", A, "-o", "m.mnn").exit_code == 0  # the same bytes lose nothing
    assert cli("externalize", B, "-o", "m.mnn", "--force").exit_code == 0


def test_a_copy_with_weights_of_its_own_is_no_obstacle(external_digits):
    graphopt.externalize(external_digits, "backup.mnn")
    graphopt.externalize(B, external_digits)
    assert graphopt.diff(A, "backup.mnn").same


def test_a_pair_from_another_tool_has_an_owner_too(cli, tmp_path):
    model = make_llm_folder(tmp_path / "llm")  # which has no fingerprint
    for suffix in ("", ".weight"):
        shutil.copy(f"{model}{suffix}", f"m.mnn{suffix}")
    shutil.copy("m.mnn", "old.mnn")
    assert_refused(cli, tmp_path, "old.mnn needs it", "externalize", A, "-o", "m.mnn")
    os.remove("old.mnn")
    assert cli("externalize", A, "-o", "m.mnn").exit_code == 0


@posix_only
def test_a_link_to_the_model_does_not_lose_its_weights(digits, cli, tmp_path):
    os.symlink(digits.name, "latest.mnn")
    assert_refused(cli, tmp_path, "latest.mnn is a link to it", "externalize", digits)
    os.symlink(f"{digits.name}.weight", "latest.mnn.weight")
    for align in (1, 64):
        graphopt.externalize(digits, align=align)
    assert graphopt.diff(A, "latest.mnn").same


@posix_only
def test_a_link_into_a_read_only_store_can_be_rewritten_twice(digits):
    digits.chmod(0o444)
    os.symlink(digits, "link.mnn")
    for align in (1, 64):
        graphopt.externalize("link.mnn", align=align)
    assert digits.read_bytes() == A.read_bytes()


def test_a_weight_file_goes_with_the_last_model_that_used_it(tmp_path):
    graphopt.externalize(A, "m.mnn")
    assert graphopt.inline("m.mnn").removed_files == ["m.mnn.weight"]
    graphopt.externalize("m.mnn")
    graphopt.inline(B, "m.mnn")
    assert listing(tmp_path) == ["m.mnn"]
    graphopt.externalize_together([A, B], ".", "all.weight")
    graphopt.externalize_together([A.name, B.name], ".", "both.weight")
    assert "transformer.mnn needs it" in graphopt.inline(A.name, force=True).notes[0]
    assert listing(tmp_path) == ["both.weight", "digits.mnn", "m.mnn", "transformer.mnn"]
    graphopt.inline(B.name)
    assert listing(tmp_path) == ["digits.mnn", "m.mnn", "transformer.mnn"]


def test_a_file_that_is_not_the_models_stays(digits):
    weights_of(digits).write_bytes(b"mine")
    graphopt.inline(digits, force=True)
    assert weights_of(digits).read_bytes() == b"mine"


def test_joining_a_set_takes_the_old_weight_file_away(external_digits, cli, tmp_path):
    command = "externalize", external_digits, "-o", ".", "--shared", "all.weight"
    shutil.copy(external_digits, "old.mnn")
    assert_refused(cli, tmp_path, "old.mnn needs it", *command)
    os.remove("old.mnn")
    with mocked_hold(weights_of(external_digits).relative_to(tmp_path)):
        assert_refused(cli, tmp_path, "Nothing was changed", *command)
    assert cli(*command).exit_code == 0
    assert listing(tmp_path) == ["all.weight", "digits.mnn"] and graphopt.diff(A, external_digits).same


@pytest.mark.parametrize("name", [A.name, B.name])
def test_any_member_finishes_a_killed_write_of_its_set(name, tmp_path):
    """Also one that is not yet renamed, and so does not know that it is a member."""
    folder = tmp_path / "set"
    folder.mkdir()
    members = [graphopt.externalize(model, folder / model.name).after.model for model in (A, B)]
    with states_between_renames(folder) as states:
        graphopt.externalize_together(members, folder, "all.weight")
    assert len(states) > 4
    for state in states:
        graphopt.inline(A, state / name)
        other = ({A.name, B.name} - {name}).pop()
        assert listing(state) == ["all.weight", A.name, B.name]
        assert graphopt.diff(FIXTURES / other, state / other).same and graphopt.diff(A, state / name).same


@pytest.mark.parametrize(("how", "recipe"), [("terminate", "r.toml"), ("kill", "recipes/r.toml")])
def test_a_model_and_its_recipe_change_together(how, recipe, tmp_path):
    def state(folder):
        return (folder / "m.mnn").read_bytes(), (folder / recipe).read_bytes()

    for folder, bits in ((tmp_path / "old", 32), (tmp_path / "new", 16)):
        (folder / "recipes").mkdir(parents=True)
        graphopt.quantize(A, folder / "m.mnn", bits, plain=True, save_recipe=folder / recipe)
    outcomes = []
    for step in itertools.count(6, 3):
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"step{step}")
        arguments = "quantize", A, "--fp16", "-o", folder / "m.mnn", "--save-recipe", folder / recipe
        if interrupted(how, step, *arguments).returncode == 99:
            break
        if how == "kill":
            graphopt.load(A).quantize(recipe=folder / recipe, plain=True)  # the next command that reads it
            graphopt.inspect(folder / "m.mnn")
        assert state(folder) in (state(tmp_path / "old"), state(tmp_path / "new")), step
        outcomes.append(state(folder) == state(tmp_path / "new"))
    assert set(outcomes) == {False, True}


def test_writers_of_different_files_share_a_folder(tmp_path):
    script = "import sys, graphopt\nfor n in range(25): graphopt.externalize(sys.argv[1], sys.argv[2], align=n + 1)"
    root = {"PYTHONPATH": str(FIXTURES.parent)}
    writers = [subprocess.Popen([sys.executable, "-c", script, A, name], env=os.environ | root) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert listing(tmp_path) == ["a", "a.weight", "b", "b.weight", "c", "c.weight"]


@pytest.mark.parametrize("model", [A, "another"])
def test_a_language_model_is_not_replaced_by_another_model(model, cli, tmp_path):
    theirs = make_llm_folder(tmp_path / "theirs")
    if model == "another":
        model = make_llm_folder(tmp_path / "ours")
        model.with_name("words.txt").write_text("x y z")
    for command in ("inline", "externalize"):
        assert_refused(cli, theirs.parent, "--force", command, model, "-o", theirs)


def test_writing_a_folder_again_keeps_the_users_settings(tmp_path):
    model = make_llm_folder(tmp_path / "llm", thread_num=4)
    graphopt.externalize(model.parent, "copy")
    config = tmp_path / "copy" / "config.json"
    settings = json.loads(config.read_bytes()) | {"thread_num": 2, "system_prompt": "Be brief."}
    config.write_text(json.dumps(settings))
    (note,) = graphopt.externalize(model.parent, "copy", align=64).notes
    assert json.loads(config.read_bytes()) == settings and "thread_num, system_prompt" in note


@posix_only
def test_a_configuration_edited_since_loading_keeps_the_edit(tmp_path):
    path = make_llm_folder(tmp_path / "llm")
    config, model = path.with_name("llm_config.json"), graphopt.load(path)
    before = json.loads(config.read_bytes())
    config.write_text(json.dumps(before | {"mine": 1}))
    model.save(path, external=True, align=4096)
    model.save(path, external=True)  # which moves the table back
    assert json.loads(config.read_bytes()) == before | {"mine": 1}
