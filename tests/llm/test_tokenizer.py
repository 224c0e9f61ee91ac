"""The engine's token ids and chat template, against the originals'."""

import ast
import itertools
import json
import random
import re
import subprocess
import sys

import jinja2
import pytest
from tokenizers import Tokenizer

import graphopt
from graphopt.llm import tokenizer_file as tokenizer
from tests.llm.checkpoints import CONFIGS, TEMPLATE, TEXT, make_checkpoint
from tests.support.devices import faults, launcher
from tests.support.llm import edit_json, engine_of

TEXTS = [
    TEXT,
    "  two spaces,   three\tand a tab \n\n\n the end  ",
    "IT'S 1234567.89, or ½, or ٣٤; x² isn't",
    "naïve café, Привет, 你好，世界。 🙂👩\u200d👧",  # noqa: RUF001
    "def f(x):\r\n    return x**2  # <think>",
    "<|start|>user\nthe tides<|end|>\n",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " When's the ferry? "},
    {"role": "assistant", "content": 'At "7:45".'},
    {"role": "user", "content": "谢谢 {{ x }}"},
]


@pytest.mark.parametrize("name", CONFIGS)
def test_ids_and_chats_are_the_originals(name, tmp_path):
    graphopt.convert(make_checkpoint(tmp_path / "in", name), tmp_path / "out", plain=True)
    original = Tokenizer.from_file(str(tmp_path / "in" / "tokenizer.json"))
    chat = jinja2.Template(TEMPLATE).render(
        messages=CHAT, bos_token="<|begin|>", eos_token="<|end|>", add_generation_prompt=True
    )
    with engine_of(tmp_path / "out") as engine:
        for text in TEXTS:
            assert engine.tokens(text) == original.encode(text).ids, text
        assert engine.tokens(CHAT) == original.encode(chat, add_special_tokens=False).ids


def test_the_stop_ids_come_from_every_file(folder):
    header, _ = tokenizer.read((folder / "tokenizer.mtok").read_bytes())
    assert sorted(header.stop) == [1, 2]


def test_the_report_says_where_the_engine_differs(tmp_path):
    report = graphopt.convert(make_checkpoint(tmp_path / "in", "qwen2"), tmp_path / "out", plain=True)
    assert any("NFC" in note for note in report.notes)


def test_files_with_a_byte_order_mark_give_the_same_folder(checkpoint, folder, tmp_path):
    for path in checkpoint.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    graphopt.convert(checkpoint, tmp_path / "again", bits=8, plain=True)
    for path in folder.iterdir():
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"model": {"type": "WordLevel"}}, "WordLevel"),
        ({"model": None}, "tokenizer.json"),
    ],
)
def test_what_the_engine_lacks_is_refused(changes, named, checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer.json", **changes)
    with pytest.raises(graphopt.GraphoptError, match=named):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)


def edit_tokenizer(checkpoint, edit):
    stored = json.loads((checkpoint / "tokenizer.json").read_bytes())
    edit(stored)
    (checkpoint / "tokenizer.json").write_text(json.dumps(stored))
    return checkpoint


def add_token(stored, content, **flags):
    off = dict.fromkeys(("special", "normalized", "lstrip", "rstrip", "single_word"), False)
    number = max(*stored["model"]["vocab"].values(), *(token["id"] for token in stored["added_tokens"])) + 1
    stored["added_tokens"].append({"id": number, "content": content, **off, **flags})


def assert_same_ids(checkpoint, output, texts, **target):
    graphopt.convert(checkpoint, output, min_runtime="3.5.0", plain=True)
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    with engine_of(output, **target) as engine:
        for text in texts:
            assert engine.tokens(text) == original.encode(text).ids, text
    assert not faults(output)
    return original


def with_pattern(folder, pattern):
    """Merges join any two of a few characters, so that a wrong cut shows in the ids."""

    def edit(stored):
        stored["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": pattern}
        vocab = dict(list(stored["model"]["vocab"].items())[:259])
        merges = list(itertools.product("ab1.ĠĊ", repeat=2))
        vocab |= {"".join(pair): number for number, pair in enumerate(merges, len(vocab))}
        stored["model"] |= {"vocab": vocab, "merges": merges}
        del stored["added_tokens"][3:]

    return edit_tokenizer(make_checkpoint(folder, "qwen2"), edit)


@pytest.mark.parametrize(
    "pattern",
    [r"[^\s\p{L}]?+\p{L}++|\p{N}{1,3}+|\s++$|\s", r"[ab]++b|[ab1]?+1|\p{L}(?=\p{N}|\.)|\.$"],
)
def test_a_pattern_gets_an_equivalent_form(pattern, tmp_path):
    generator = random.Random(0)
    texts = ["".join(generator.choices("ab1. \n", k=30)) for _ in range(100)]
    assert_same_ids(with_pattern(tmp_path / "in", pattern), tmp_path / "out", texts)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (r"\p{Lu}\p{L}*", r"\p{Lu}"),
        (r"\d+", r"\d"),
        ("a+?", "lazy"),
        ("(?<=a)b", "(?<"),
        ("^a", "^"),
        ("(a|ab)1", "group"),
    ],
)
def test_a_pattern_with_none_is_refused(pattern, named, tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match=f"split pattern has .*{re.escape(named)}"):
        graphopt.convert(with_pattern(tmp_path / "in", pattern), tmp_path / "out", plain=True)


@pytest.mark.parametrize("runtime", [None, "mnn-3.5.0", "a53"])
def test_a_word_that_no_merges_lead_to_gets_its_token(runtime, tmp_path):
    def edit(stored):
        vocab = stored["model"]["vocab"]
        del stored["added_tokens"][3:]
        vocab |= {word: number for number, word in enumerate(["Ġzq", "Ġzqx", "ĠViá»ĩt", "(*)"], len(vocab))}
        stored["model"]["ignore_merges"] = True

    checkpoint = edit_tokenizer(make_checkpoint(tmp_path / "in", "llama3"), edit)
    texts = [" Việt", " zq zqx zqxx zqy,zq Việt Việts(*)", TEXT]
    original = assert_same_ids(checkpoint, tmp_path / "out", texts, python=runtime and launcher(runtime))
    _, word = original.encode(" Việt").ids
    assert printed(tmp_path / "out", word) == " Việt"


def printed(folder, token):
    script = "import sys, MNN; m = MNN.llm.create(sys.argv[1]); m.load(); print(ascii(m.tokenizer_decode(%d)))"
    run = subprocess.run([sys.executable, "-c", script % token, folder / "config.json"], capture_output=True, text=True)
    return ast.literal_eval(next(line for line in run.stdout.splitlines() if line.startswith("'")))


def test_a_special_token_may_begin_another(checkpoint, tmp_path):
    edit_tokenizer(checkpoint, lambda stored: add_token(stored, "<|end|>!", special=True))
    edit_tokenizer(checkpoint, lambda stored: add_token(stored, "<a\u2581b>", special=True))
    assert_same_ids(checkpoint, tmp_path / "out", ["a<|end|>!<|end|>?", "<a b> <a\u2581b>"])


def test_a_token_that_only_the_settings_list_is_added(checkpoint, tmp_path):
    number = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).get_vocab_size()
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder={number: {"content": "<tool>"}})
    graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    with engine_of(tmp_path / "out") as engine:
        assert engine.tokens("<tool>") == [number]


def test_a_token_that_the_engine_would_find_otherwise_is_refused(checkpoint, tmp_path):
    edit_tokenizer(checkpoint, lambda stored: add_token(stored, "<x>", single_word=True))
    with pytest.raises(graphopt.UnsupportedError, match="single_word"):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    assert not (tmp_path / "out").exists()


def test_other_ids_than_the_originals_are_refused(tmp_path):
    def edit(stored):  # the engine joins a whole run of matches to the piece before, and the original only the first
        stored["pre_tokenizer"]["pretokenizers"][0]["behavior"] = "MergedWithPrevious"

    with pytest.raises(graphopt.UnsupportedError, match="the engine gives"):
        graphopt.convert(edit_tokenizer(with_pattern(tmp_path / "in", r"\."), edit), tmp_path / "out", plain=True)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda stored: stored["model"].pop("merges"), "merges"),
        (lambda stored: stored["model"]["merges"].append(["no", "such"]), "`such` out of vocabulary"),
        (lambda stored: stored["added_tokens"][0].pop("content"), "missing field `content`"),
    ],
)
def test_a_damaged_tokenizer_names_the_cause(damage, said, checkpoint, tmp_path):
    with pytest.raises(graphopt.FormatError, match=rf"tokenizer\.json.*{said}"):
        graphopt.convert(edit_tokenizer(checkpoint, damage), tmp_path / "out", plain=True)


def test_without_the_runtime_a_conversion_says_that_it_needs_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "MNN", None)
    with pytest.raises(graphopt.RunError, match="needs the MNN package"):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)
