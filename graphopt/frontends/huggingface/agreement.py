"""Refuse a checkpoint unless the real engine gives the ids of `tokenizers`, and the prompts of `jinja2`.

`--verify` cannot find such a fault, because both of its sides have our tokenizer.
"""

import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from graphopt.errors import UnsupportedError
from graphopt.frontends.huggingface.probes import CHATS, TEXTS
from graphopt.frontends.huggingface.reference import ChatTemplate, Original
from graphopt.frontends.huggingface.tokenization.pipeline import COMPOSING, Pipeline
from graphopt.frontends.huggingface.tokenizer import FILE, Tokenizer
from graphopt.llm.engine import Engine, without_a_model
from graphopt.llm.folder import LLM_CONFIG, json_payload
from graphopt.runtime.target import Target
from graphopt.storage.payload import Memory

_RANDOM_TEXTS, _TOKENS_IN_EACH, _OF_A_SERIES = 200, 24, 12
# The engine's patterns put these in the wrong class, whatever the tokenizer. docs/reference/llm.md states the limit.
_MISCLASSED = re.compile("[\0-\7\x85\u017f\u2028\u2029]")


def refuse_disagreement(tokenizer: Tokenizer, target: Target | None = None) -> None:
    original = tokenizer.original
    with engine_for(original, tokenizer.data, tokenizer.jinja, target or Target()) as engine:
        for probe in probe_texts(tokenizer.pipeline):
            text = stripped_alike(tokenizer.pipeline, probe)
            wanted = [*tokenizer.prefix, *original.ids(text, is_prompt=True)]
            refuse_other_ids(tokenizer.original, wanted, engine.tokens(text), f"the text {text[:60]!r}")
        if original.template:
            _compare_chats(tokenizer, original.template, engine)


def _compare_chats(tokenizer: Tokenizer, template: ChatTemplate, engine: Engine) -> None:
    bos, stand_in = tokenizer.new_start
    lacking = ", ".join(sorted(tokenizer.lacking))
    for name, chat in CHATS.items():
        if (before := template.render(chat)) is None:
            continue
        rendered = engine.rendered(chat)
        found = bos + rendered.removeprefix(stand_in)
        if found != before and found != template.render(chat):  # it may hold the time, which has moved on
            at = max(_first_difference(before, found) - 10, 0)
            raise UnsupportedError(
                f"{template.path}: for a chat with {name}, the engine's prompt has {found[at : at + 50]!r} where "
                f"jinja2's has {before[at : at + 50]!r}{lacking and f'; the engine lacks {lacking}'}. "
                "Put a simpler template in chat_template.jinja"
            )
        wanted = tokenizer.original.ids(stripped_alike(tokenizer.pipeline, found), is_prompt=True)
        ids = engine.tokens(stripped_alike(tokenizer.pipeline, rendered))
        refuse_other_ids(tokenizer.original, wanted, ids, f"a chat with {name}")
    if lacking:
        tokenizer.notes.append(f"the engine lacks {lacking}; the chat template uses that, but not for ordinary chats")


def stripped_alike(pipeline: Pipeline, text: str) -> str:
    """With only ASCII white space beside the tokens that strip it. The engine strips no other."""
    for token in pipeline.stripping:
        if token.content in text:
            beside = (r"\s*" if token.lstrip else "") + re.escape(token.content) + (r"\s*" if token.rstrip else "")
            text = re.sub(beside, lambda found: re.sub(r"[^\S \t-\r]", " ", found[0]), text)
    return text


def refuse_other_ids(original: Original, wanted: Sequence[int], found: Sequence[int], what: str) -> None:
    if found != wanted:
        at = _first_difference(wanted, found)
        ours, theirs = (list(map(original.tokenizer.id_to_token, ids[at : at + 4])) for ids in (found, wanted))
        raise UnsupportedError(
            f"{original.path}: for {what}, the engine gives the tokens {ours} where the tokenizers "
            f"package gives {theirs}, so the model would be misread"
        )


def _first_difference(a: Sequence[object], b: Sequence[object]) -> int:
    shorter = min(len(a), len(b))
    return next((at for at in range(shorter) if a[at] != b[at]), shorter)


def probe_texts(pipeline: Pipeline) -> Iterator[str]:
    """Fixed ones, then each token that needs care, then runs of tokens, which try this vocabulary's own merges."""
    original, generator = pipeline.original.tokenizer, random.Random(0)
    added = _varied_tokens(pipeline)
    words = [original.decode([pipeline.original.model["vocab"][word]]) for word in pipeline.whole_words]
    texts = [*TEXTS]
    texts += [f"{token}a{token}b {token} c\n{token}\n\u00a0{token}{token}\u3000" for token in added]
    texts += [f"{word}\n{word}s,{word}{word}" for word in words]
    ids = range(original.get_vocab_size())
    for _ in range(_RANDOM_TEXTS):
        texts.append(original.decode(generator.choices(ids, k=_TOKENS_IN_EACH), skip_special_tokens=False))
    composes = any(step["type"] in COMPOSING for step in pipeline.original.steps("normalizer"))
    for text in texts:
        known = "".join(each for each in _MISCLASSED.sub("", text) if unicodedata.category(each) != "Cn")
        yield unicodedata.normalize("NFC", known) if composes else known


def _varied_tokens(pipeline: Pipeline) -> list[str]:
    """The added ones, but only a few of a numbered series: Gemma has six thousand spare tokens."""
    series = defaultdict(list)
    for token in pipeline.added.values():
        flags = token.special, token.normalized, token.lstrip, token.rstrip
        series[re.sub(r"\d+", "0", token.content), flags].append(token.content)
    return [content for each in series.values() for content in each[:_OF_A_SERIES] + each[_OF_A_SERIES:][-1:]]


def engine_for(
    original: Original, data: bytes, jinja: dict[str, str] | None, target: Target
) -> AbstractContextManager[Engine]:
    files = {FILE: Memory(data), LLM_CONFIG: json_payload({"jinja": jinja} if jinja else {})}
    return without_a_model(FILE, files, f"the tokenizer of {original.path.parent}", target)
