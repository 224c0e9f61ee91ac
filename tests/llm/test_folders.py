"""Commands that are given a folder, and text as samples."""

import json
import random
import shutil
import tracemalloc

import pytest

import graphopt
from graphopt import Verify
from graphopt.llm.texts import read_texts
from tests.llm.checkpoints import IDS, TEXT, make_checkpoint
from tests.support.devices import faults
from tests.support.llm import edit_json, greedy_answer
from tests.support.places import SHARED, needs_shared


def kl(a, b, text):
    return graphopt.verify(a, b, Verify(inputs=text)).outputs[0].kl_divergence


def test_verify_reports_kl_agreement_and_perplexity(cli, checkpoint, folder, text, tmp_path):
    same = graphopt.verify(folder, folder, Verify(inputs=text))
    assert same.ok and same.outputs[0].top1_agreement == 1 and same.perplexity[0] == same.perplexity[1] > 1
    graphopt.convert(checkpoint, tmp_path / "coarse", plain=True)
    result = cli("verify", folder, tmp_path / "coarse", "--inputs", text, "--json")
    (output,) = json.loads(result.stdout)["outputs"]
    coarse = graphopt.verify(tmp_path / "coarse", tmp_path / "coarse", Verify(inputs=text))
    assert json.loads(result.stdout)["perplexity"] == pytest.approx([same.perplexity[0], coarse.perplexity[0]])
    assert result.exit_code == 1 and output["kl_divergence"] > 1e-3 and output["top1_agreement"] < 1


@pytest.mark.parametrize(("name", "min_runtime"), [("llama", "3.5.0"), ("qwen2", None)])
def test_calibrating_on_text_beats_plain_rounding(name, min_runtime, short_text, text, tmp_path):
    source = make_checkpoint(tmp_path / "in", name)
    graphopt.convert(source, tmp_path / "plain", min_runtime=min_runtime, plain=True)
    report = graphopt.convert(source, tmp_path / "out", calibration=text, min_runtime=min_runtime, verify=True)
    assert report.verification.outputs[0].kl_divergence < 0.7 * kl(source, tmp_path / "plain", text)


def test_a_folder_calibrates_on_its_own_samples(cli, folder, short_text, text, monkeypatch, tmp_path):
    monkeypatch.setattr("graphopt.llm.quantize._OWN_TOKENS", 2048)
    # On the 80 tokens of TEXT, chance moves the loss by as much as calibration does.
    text.write_text("".join(random.Random(0).choices(TEXT, k=2000)))
    graphopt.quantize(folder, tmp_path / "plain", bits=4, block=64, plain=True)
    result = cli("quantize", folder, "-o", tmp_path / "out", "--bits", 4, "--block", 64, "--calibration", "self")
    assert result.exit_code == 0, result.output
    assert kl(folder, tmp_path / "out", text) < 0.9 * kl(folder, tmp_path / "plain", text)
    assert json.loads((tmp_path / "out" / "llm_config.json").read_bytes())["tie_embeddings"]["alpha_dtype"] == "fp16"


def test_a_result_past_the_tolerance_is_not_written(checkpoint, text, tmp_path):
    with pytest.raises(graphopt.VerificationError, match="KL"):
        graphopt.convert(checkpoint, tmp_path / "out", verify=Verify(inputs=text, tolerance=1e-5), plain=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [["optimize"], ["externalize", "--align", 64], ["inline"]])
def test_rewriting_a_folder_keeps_its_answers(command, cli, folder, text, tmp_path):
    result = cli(*command, folder, "-o", tmp_path / "out", "--verify")
    assert result.exit_code == 0, result.output
    assert kl(folder, tmp_path / "out", text) < 1e-5


def test_the_other_commands_take_a_folder(cli, folder, tmp_path):
    exported = tmp_path / "weights.safetensors"
    for command in (
        ["inspect", folder],
        ["check", folder],
        ["profile", folder],
        ["weights", "list", folder],
        ["weights", "export", folder, "-o", exported],
        ["weights", "import", folder, exported, "-o", tmp_path / "out"],
        ["diff", folder, folder / "llm.mnn"],
    ):
        result = cli(*command)
        assert result.exit_code == 0, result.output
    assert not faults(tmp_path / "out")


def test_a_folder_is_profiled_on_text(checkpoint, text, tmp_path):
    graphopt.convert(checkpoint, tmp_path / "out", fp16=True)
    errors = {
        layer.name: layer.output_error for layer in graphopt.profile(tmp_path / "out", inputs=text, bits=4).layers
    }
    assert 0 < errors["/layers.1/mlp/up_proj/Linear"] < 0.5


def test_a_second_launch_with_mmap_gives_the_same_answer(folder, tmp_path):
    (tmp_path / "cache").mkdir()
    first, second = (greedy_answer(folder, IDS, use_mmap=True, tmp_path=str(tmp_path / "cache")) for _ in range(2))
    assert first == second == greedy_answer(folder, IDS) != "[]"
    assert any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": 32}, "hidden_size"),
        ({"attention_mask": None}, "attention_mask"),
        ({"attention_type": "mix"}, "attention_type"),
        ({"layer_nums": None}, "layer_nums"),
        ({"tie_embeddings": None}, "no token table"),
        ({"tokenizer_file": "tokenizer.txt"}, "tokenizer.txt"),
        ({"tokenizer_file": "config.json"}, "tokenizer_file"),
        ({"alpha_dtype": "fp32"}, "alpha_dtype"),
        ({"quant_bit": 4}, "quant_bit"),
        ({"quant_block": 32}, "quant_block"),
        ({"sampler_type": "mixed", "top_k": 0}, "top_k"),
        ({"sampler_type": "mixed", "temperature": 0}, "temperature"),
    ],
)
def test_check_finds_what_makes_the_engine_talk_nonsense(changes, named, folder):
    tie = json.loads((folder / "llm_config.json").read_bytes())["tie_embeddings"]
    edit_json(folder / "llm_config.json", **({"tie_embeddings": tie | changes} if changes.keys() & tie else changes))
    assert any(named in finding.message for finding in faults(folder))


def test_check_finds_a_tokenizer_that_never_stops(folder):
    kind, counts, ids, rest = (folder / "tokenizer.mtok").read_bytes().split(b"\n", 3)
    special = int(counts.split()[0])
    lines = kind, b"%d 0 0" % special, b" ".join(ids.split()[:special]), rest
    (folder / "tokenizer.mtok").write_bytes(b"\n".join(lines))
    assert any("no stop id" in finding.message for finding in faults(folder))


def test_texts_and_chats_as_users_save_them(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "Human ", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    records = ["one", {"text": "two\u2028"}, {"messages": chat}, chat, {"conversations": shared}]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "a.jsonl").write_text(lines, "utf-8-sig", newline="\r\n")
    (tmp_path / "b.TXT").write_text(TEXT, "utf-8-sig", newline="\r\n")
    (tmp_path / "._b.txt").write_bytes(b"\0\5")
    assert read_texts(tmp_path) == ["one", "two\u2028", chat, chat, chat, TEXT]


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"", "no text"), (b'"a"\n{', "line 2"), (b'{"prompt": 1}', "line 1"), ("é".encode("utf-16"), "UTF-8")],
)
def test_bad_text_is_named(data, said, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(graphopt.GraphoptError, match=said):
        read_texts(tmp_path / "a.jsonl")


def test_only_the_start_of_a_long_line_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("graphopt.llm.texts._MOST_BYTES", 1 << 16)
    (tmp_path / "a.txt").write_text("a" + "é" * (1 << 21), "utf-8")
    tracemalloc.start()
    try:
        assert read_texts(tmp_path / "a.txt") == ["a" + "é" * ((1 << 15) - 1)]
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    (tmp_path / "a.jsonl").write_text(f'"one"\n"{"x" * (1 << 17)}"')
    assert read_texts(tmp_path / "a.jsonl") == ["one"]
    (tmp_path / "a.jsonl").write_text(f'"{"x" * (1 << 17)}"')
    with pytest.raises(graphopt.LimitError, match="line 1"):
        read_texts(tmp_path / "a.jsonl")


@needs_shared
def test_the_exporters_folder_is_calibrated_and_still_answers(short_text, text, tmp_path):
    source = shutil.copytree(SHARED / "data" / "smollm2", tmp_path / "in", copy_function=shutil.copyfile)
    others = ["*mlp*", "*lm_head*", "*layers.??/*"]
    report = graphopt.quantize(source, tmp_path / "out", bits=8, calibration=text, skip=others).quantize
    assert len(report.layers) == 40 and all(layer.calibrated for layer in report.layers)
    # Nearly all of this comes from rounding activations, which the exporter's settings do for a whole row at once.
    assert 0 < report.language.kl_divergence < 0.1
    assert "Paris" in report.language.reply
