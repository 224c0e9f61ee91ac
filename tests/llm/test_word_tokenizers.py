"""The engine's ids for WordPiece and Unigram, against those of the tokenizers package."""

# ruff: noqa: RUF001

import contextlib
import random

import pytest
from tokenizers import AddedToken

from graphopt.frontends.huggingface.agreement import engine_for
from graphopt.frontends.huggingface.embeddings.tokenizer import SentenceTokenizer
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.llm import tokenizer_file
from graphopt.runtime.target import Target
from tests.llm.checkpoints import TEXT, VOCABULARY
from tests.llm.embedding_models import unigram, wordpiece, write_files
from tests.support.devices import launcher

TEXTS = [
    TEXT,
    "Naïve CAFÉ cafe\u0301 İ ẞ Ø ΑΣ कि 한 ǅ",
    "a你好b a\U0002b820b a\U0002b920b a\uf900b",
    "it's (a)b—c¿d「e」f$g_h\u2e43i\u061dj",
    "a\x01b\x0bc\x1fd\x7fe\x85f\u200bg\u200dh\xadi\ufeffj\ufffdk\u2028l\u3000m\ufff0n\ue000o\U000f5555p\U0010ffffq",
    *(letter * count + " ferry" for letter in "aс" for count in (60, 100, 101, 500)),
    "[CLS]a[SEP] [MASK]\t[UNK] [unk] ferry[SE",
    " a  ferry\n\n \u2581 a\u2581b  ",
    "a Tide Table, tidetables tide tablex TIDE table",
]


@contextlib.contextmanager
def engine_ids(folder, original, max_length=1 << 20, **target):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    write_files(folder, {"tokenizer.json": original, "tokenizer_config.json": settings, "model.safetensors": {}})
    ours = SentenceTokenizer(ModelFolder(folder), VOCABULARY, max_length, lowers_case=False)
    assert tokenizer_file.read(ours.data)[1] and not tokenizer_file.read(ours.data.replace(b"ferry", b"zerry"))[1]
    with engine_for(ours.original, ours.data, ours.jinja, Target(**target)) as engine:
        yield lambda text: engine.tokens([{"role": "user", "content": text}])


def with_added_tokens(tokenizer):
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ("tide", "Tide Table")])
    return tokenizer


def characters_of_every_kind():
    """Half of the first plane, and a sample of the others, each between two letters."""
    generator = random.Random(0)
    numbers = [*range(1, 0x3500), *range(0x9F00, 0xAD00), *range(0xF800, 0x10000)]
    numbers += generator.sample(range(0x10000, 0x40000), 4000) + generator.sample(range(0xE0000, 0x110000), 2000)
    return [" ".join(f"a{chr(each)}b" for each in numbers[at : at + 4000]) for at in range(0, len(numbers), 4000)]


@pytest.mark.parametrize(
    ("normalizing", "runtime"), [({}, None), ({"lowercase": False, "clean_text": False}, None), ({}, "mnn-3.5.0")]
)
def test_wordpiece_gives_the_same_ids(normalizing, runtime, tmp_path):
    original = with_added_tokens(wordpiece(**normalizing))
    with engine_ids(tmp_path, original, python=runtime and launcher(runtime)) as ids:
        for text in [*TEXTS, *characters_of_every_kind()]:
            assert ids(text) == original.encode(text).ids, text[:80]


def test_a_long_text_is_cut_short_but_keeps_its_closing_token(tmp_path):
    original = wordpiece()
    original.add_special_tokens([AddedToken("[SEP]", normalized=True, special=True)])
    with engine_ids(tmp_path, original, max_length=8) as ids:
        assert ids("a b " * 50) == original.encode("a b " * 4).ids


@pytest.mark.parametrize("splits_at_white_space", [True, False])
def test_unigram_gives_the_same_ids_but_for_ties(splits_at_white_space, tmp_path):
    original = with_added_tokens(unigram(splits_at_white_space))
    with engine_ids(tmp_path, original) as ids:
        for text in TEXTS[1:]:
            assert ids(text) == original.encode(text).ids, text
        assert sorted(ids(TEXT)) == sorted(original.encode(TEXT).ids)  # "3000" has two cuts that score the same
