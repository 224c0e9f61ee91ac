import json
import os
import shutil
from pathlib import Path

import pytest

import graphopt
from tests.support.devices import faults
from tests.support.llm import embedding_bytes, greedy_answer, make_llm_folder
from tests.support.mnn import stored_net
from tests.support.places import FIXTURES, SHARED, listing, needs_shared


@pytest.fixture
def model(tmp_path):
    return make_llm_folder(tmp_path / "llm")


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    return tmp_path / "other"


@pytest.mark.parametrize("as_list", [False, True])
def test_offsets_follow_the_table(as_list, tmp_path):
    model = make_llm_folder(tmp_path / "llm", as_list)
    table, config = embedding_bytes(model.parent), (model.parent / "config.json").read_bytes()
    report = graphopt.externalize(model, align=4096)
    assert embedding_bytes(model.parent) == table
    external = stored_net(model).oplists[-1].main.external
    assert report.after.weight_bytes == sum(external) and external[0] == 4096
    assert json.loads((model.parent / "llm.mnn.json").read_bytes())["oplists"][-1]["main"]["external"] == external
    llm_config = json.loads((model.parent / "llm_config.json").read_bytes())
    assert isinstance(llm_config["tie_embeddings"], list) == as_list and llm_config["prompt"] == "你好"
    assert (model.parent / "config.json").read_bytes() == config
    assert faults(model) == []


def test_another_folder_gets_what_the_engine_needs(model, other):
    for _ in range(2):  # replacing an earlier output is fine
        graphopt.externalize(model, other / "small.mnn", align=512)
    assert listing(other) == [
        "config.json",
        "llm_config.json",
        "small.mnn",
        "small.mnn.json",
        "small.mnn.weight",
        "words.txt",
    ]
    assert json.loads((other / "config.json").read_bytes())["llm_model"] == "small.mnn"
    assert embedding_bytes(other) == embedding_bytes(model.parent)


def test_an_inline_model_keeps_a_weight_file_for_its_embeddings(model, other):
    table = embedding_bytes(model.parent)
    assert graphopt.inline(model, other / "llm.mnn").after.weight_bytes == 1 + len(table[0])
    assert embedding_bytes(other) == table
    assert (
        graphopt.externalize(other / "llm.mnn").after.weight_bytes == (model.parent / "llm.mnn.weight").stat().st_size
    )
    assert embedding_bytes(other) == table
    graphopt.inline(model)
    assert embedding_bytes(model.parent) == table


def test_a_configuration_saved_on_windows(model):
    path = model.parent / "llm_config.json"
    table = embedding_bytes(model.parent)
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), "utf-8-sig", newline="\r\n")
    graphopt.externalize(model, align=64)
    assert embedding_bytes(model.parent) == table


def test_other_models_in_the_folder_are_ordinary(model, digits):
    before = (model.parent / "llm_config.json").read_bytes()
    visual = shutil.copy(digits, model.parent / "visual.mnn")
    assert graphopt.externalize(visual).other_files == graphopt.externalize(visual, align=64).other_files == []
    assert (model.parent / "llm_config.json").read_bytes() == before


def test_check_sees_stale_offsets(model):
    stale = (model.parent / "llm_config.json").read_bytes()
    graphopt.externalize(model, align=64)
    (model.parent / "llm_config.json").write_bytes(stale)
    assert [finding.code for finding in faults(model)] == ["llm-folder"]


def refused(model, output, words):
    before = listing(model.parent)
    with pytest.raises(graphopt.GraphoptError, match=words):
        graphopt.externalize(model, output, align=4096)
    assert listing(model.parent) == before


def test_two_models_cannot_share_one_configuration(model):
    refused(model, model.with_name("second.mnn"), "different offsets")


def test_a_lora_model_pins_the_weight_file(model):
    shutil.copy(model, model.with_name("lora.mnn"))
    refused(model, None, r"lora\.mnn needs it")


def test_somebody_elses_configuration_is_not_overwritten(model, other):
    (other / "config.json").write_text("{}")
    refused(model, other / "llm.mnn", "belongs to another model")


def test_a_broken_configuration(model):
    (model.parent / "llm_config.json").write_text("{,}")
    refused(model, None, "not valid JSON")


@pytest.mark.parametrize("name", ["参数.json", "./inner.json"])
def test_a_renamed_configuration_is_followed(name, tmp_path, other):
    model = make_llm_folder(tmp_path / "llm", llm_config=name)
    path, table = model.parent / name, embedding_bytes(model.parent)
    stale = path.read_bytes()
    graphopt.externalize(model, other / "llm.mnn", align=512)
    refused(model, model.with_name("second.mnn"), f"the one {path.name}")
    graphopt.externalize(model, align=64)
    assert embedding_bytes(model.parent) == embedding_bytes(other) == table
    assert "llm_config.json" not in listing(model.parent) + listing(other)
    with pytest.raises(graphopt.FileError, match=f"another language model.*{path.name}"):
        graphopt.externalize(FIXTURES / "digits.mnn", model)
    path.write_bytes(stale)
    (finding,) = faults(model)
    assert f"{path.name} are stale" in finding.message


def test_a_configuration_left_under_the_default_name(tmp_path):
    model = make_llm_folder(tmp_path / "llm", llm_config="inner.json")
    shutil.copy(model.with_name("inner.json"), model.with_name("llm_config.json"))
    (note,) = graphopt.externalize(model, align=64).notes
    assert "llm_config.json was left as it is" in note
    model.with_name("inner.json").replace(model.with_name("llm_config.json"))
    (finding,) = faults(model)
    assert "inner.json as its `llm_config`, which is missing" in finding.message


@pytest.mark.parametrize(("name", "words"), [("sub/inner.json", "subfolder"), ("../inner.json", "outside")])
def test_a_configuration_in_another_folder_is_not_left_stale(name, words, tmp_path, other):
    model = make_llm_folder(tmp_path / "llm", llm_config=name)
    refused(model, None, words)
    refused(model, other / "llm.mnn", words)


@pytest.mark.parametrize("text", ["{,}", "[]", '{"llm_config": {"layers": 2}}', '{"llm_config": "\\u0000"}'])
def test_another_programs_config_json_makes_no_llm_folder(text, digits):
    digits.with_name("config.json").write_text(text)
    assert graphopt.externalize(digits).other_files == []


def make_cache(folder, name="0_2_2_0_sync.static"):
    folder.mkdir(exist_ok=True)
    (folder / name).touch()
    return folder / name


@pytest.mark.parametrize("ending", ["static", "metal.weight", "opencl.weight"])
@pytest.mark.parametrize("where", ["absolute", "working directory", "model's folder", "set by the app"])
def test_no_stale_mmap_cache_is_left(where, ending, tmp_path, other, monkeypatch):
    monkeypatch.chdir(other)
    tmp, place = {
        "absolute": (str(tmp_path / "cache"), tmp_path / "cache"),
        "working directory": ("cache", Path("cache")),
        "model's folder": ("cache", tmp_path / "llm" / "cache"),
        "set by the app": ("", tmp_path / "llm" / "tmp"),
    }[where]
    model = make_llm_folder(tmp_path / "llm", **({"use_mmap": True, "tmp_path": tmp} if tmp else {}))
    cache = make_cache(place, f"0_2_2_0_sync.{ending}")
    assert faults(model) == []
    os.utime(cache, (1e9, 1e9))
    (finding,) = faults(model)
    assert (finding.code, finding.severity) == ("llm-cache", "error") and str(place / f"*.{ending}") in finding.message
    bystander, is_outside = make_cache(place, f"mine.{ending}"), where in ("absolute", "working directory")
    if is_outside:
        refused(model, None, "outside the model's folder")
        assert cache.exists()
    assert graphopt.externalize(model, align=64, force=is_outside).removed_files == [str(cache)]
    assert faults(model) == [] and listing(place) == [bystander.name]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_mmap": True, "tmp_path": "/data/local/tmp"}, "(/data/local/tmp)"),
        ({"use_mmap": True}, "`tmp_path`"),
        ({"use_mmap": True, "tmp_path": "cache", "use_cached_mmap": False}, None),
        ({}, None),
    ],
)
def test_a_cache_that_may_lie_out_of_sight(settings, words, tmp_path, other):
    model = make_llm_folder(tmp_path / "llm", **settings)
    for output in (other / "llm.mnn", None):
        notes = graphopt.externalize(model, output).notes
        assert [words in note for note in notes] == ([True] if words else [])


def test_the_cache_of_what_is_replaced_goes_too(model, tmp_path, digits):
    earlier = make_llm_folder(tmp_path / "earlier", use_mmap=True, tmp_path="cache")
    visual = shutil.copy(digits, earlier.with_name("visual.mnn"))
    for source, output in ((visual, None), (model, earlier)):
        cache = make_cache(earlier.parent / "cache")
        assert graphopt.externalize(source, output).removed_files == [str(cache)] and not cache.exists()


@needs_shared
def test_a_real_llm_gives_the_same_answer(tmp_path, other):
    folder = tmp_path / "smollm2"
    folder.mkdir()
    for path in (SHARED / "data" / "smollm2").iterdir():
        shutil.copyfile(path, folder / path.name)
    expected = greedy_answer(folder)
    assert "Paris" in expected
    exported = json.loads((folder / "llm.mnn.json").read_bytes())
    graphopt.externalize(folder / "llm.mnn", align=4096)
    assert greedy_answer(folder) == expected
    rewritten = json.loads((folder / "llm.mnn.json").read_bytes())
    for op in exported["oplists"] + rewritten["oplists"]:
        op.get("main", {}).get("external", [0])[0] = 0
    assert rewritten == exported
    graphopt.inline(folder / "llm.mnn", other / "renamed.mnn")
    assert greedy_answer(other) == expected
