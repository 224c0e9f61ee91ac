"""What the tokenizers of Gemma, Phi and Mistral have that others lack."""

import itertools
import json
import random

import pytest
from tokenizers import Tokenizer, pre_tokenizers

import graphopt
from tests.llm.checkpoints import TEMPLATE, TEXT, VOCABULARY, make_checkpoint
from tests.llm.test_tokenizer import CHAT, add_token, edit_tokenizer
from tests.support.devices import launcher
from tests.support.llm import edit_json, engine_of

_WORD = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_OTHERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def assert_same_ids(checkpoint, texts, **target):
    report = graphopt.convert(checkpoint, checkpoint.parent / "out", fp16=True, min_runtime="3.5.0")
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    with engine_of(checkpoint.parent / "out", **target) as engine:
        for text in texts:
            assert engine.tokens(text) == original.encode(text).ids, text
    return report


@pytest.mark.parametrize(("ending", "runtime"), [("", None), ("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", None), ("", "a53")])
def test_words_are_cut_where_their_case_changes(ending, runtime, tmp_path):
    letters = "rEéÉ中\u0301' "

    def edit(stored):
        """A merge joins the last byte of any of these to the first of any, so each cut shows in the ids."""
        pattern = "|".join([_WORD % ("*", "+") + ending, _WORD % ("+", "*") + ending, _OTHERS])
        stored["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": pattern}
        spelled = [pre_tokenizers.ByteLevel(False).pre_tokenize_str(each)[0][0] for each in letters]
        merges = list(dict.fromkeys((a[-1], b[0]) for a, b in itertools.product(spelled, repeat=2)))
        vocab = dict(list(stored["model"]["vocab"].items())[:259])
        vocab |= {"".join(pair): number for number, pair in enumerate(merges, len(vocab))}
        stored["model"] |= {"vocab": vocab, "merges": merges}
        del stored["added_tokens"][3:]

    generator = random.Random(0)
    texts = ["".join(generator.choices(letters, k=40)) for _ in range(20 if runtime else 200)]
    texts += ["'rE", "r'rE", "E'rE r'rEr"]
    checkpoint = edit_tokenizer(make_checkpoint(tmp_path / "in", "llama3"), edit)
    assert_same_ids(checkpoint, texts, python=runtime and launcher(runtime))


def test_a_split_at_a_plain_string(tmp_path):
    split = {"type": "Split", "pattern": {"String": "."}, "behavior": "Isolated", "invert": False}
    edit_json(make_checkpoint(tmp_path / "in", "biased") / "tokenizer.json", pre_tokenizer=split)
    assert_same_ids(tmp_path / "in", [TEXT])


def test_tokens_that_strip_white_space(checkpoint):
    edit_tokenizer(checkpoint, lambda stored: add_token(stored, "<x>", rstrip=True, special=True))
    edit_tokenizer(checkpoint, lambda stored: add_token(stored, "<y>", lstrip=True, rstrip=True))
    report = assert_same_ids(checkpoint, ["a <x>\n b <y> \tc<x> <y>"])
    assert any("not ASCII" in note for note in report.notes)


@pytest.mark.parametrize("is_in_chats", [False, True])
def test_a_token_without_an_embedding_is_plain_text_unless_chats_need_it(is_in_chats, checkpoint, tmp_path):
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    wanted = original.encode("a <image>").ids
    original.add_tokens([*(f"<spare{n}>" for n in range(original.get_vocab_size(), VOCABULARY)), "<image>"])
    original.save(str(checkpoint / "tokenizer.json"))
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder={VOCABULARY: {"content": "<image>"}})
    if is_in_chats:
        (checkpoint / "chat_template.jinja").write_text("<image>" + TEMPLATE)
        with pytest.raises(graphopt.FormatError, match=f"only {VOCABULARY} tokens"):
            graphopt.convert(checkpoint, tmp_path / "out", fp16=True)
        return
    assert any("<image>" in note for note in graphopt.convert(checkpoint, tmp_path / "out", fp16=True).notes)
    with engine_of(tmp_path / "out") as engine:
        assert engine.tokens("a <image>") == wanted


def test_the_template_of_a_processor_serves_where_there_is_no_other(checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)
    (checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    graphopt.convert(checkpoint, tmp_path / "out", fp16=True)
    with engine_of(tmp_path / "out") as engine:
        assert engine.rendered(CHAT) == "Q: Be brief."
