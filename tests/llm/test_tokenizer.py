"""The engine's token ids and chat template, against the originals'."""

import json

import jinja2
import pytest
from tokenizers import Tokenizer

import graphopt
from graphopt.mnn import tokenizer
from tests.llm.checkpoints import CONFIGS, TEMPLATE, TEXT, make_checkpoint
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
    graphopt.convert(make_checkpoint(tmp_path / "in", name), tmp_path / "out")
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
    report = graphopt.convert(make_checkpoint(tmp_path / "in", "qwen2"), tmp_path / "out")
    assert any("NFC" in note for note in report.notes)


def test_files_with_a_byte_order_mark_give_the_same_folder(checkpoint, folder, tmp_path):
    for path in checkpoint.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    graphopt.convert(checkpoint, tmp_path / "again", bits=8)
    for path in folder.iterdir():
        assert (tmp_path / "again" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": None}, "tokenizer.json"),
    ],
)
def test_what_the_engine_lacks_is_refused(changes, named, checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer.json", **changes)
    with pytest.raises(graphopt.GraphoptError, match=named):
        graphopt.convert(checkpoint, tmp_path / "out")
