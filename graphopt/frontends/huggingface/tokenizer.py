"""A checkpoint's tokenizer and chat template, in the engine's form."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.frontends.huggingface.checkpoint import Checkpoint
from graphopt.frontends.huggingface.probes import CHATS
from graphopt.frontends.huggingface.reference import ChatTemplate, Original
from graphopt.frontends.huggingface.sampler import token_ids
from graphopt.frontends.huggingface.split_patterns import engine_pattern
from graphopt.frontends.huggingface.template import EngineTemplate
from graphopt.frontends.huggingface.vocabulary import Vocabulary, any_of
from graphopt.llm.tokenizer_file import PIPELINE, Header, string

Step = Mapping[str, Any]

FILE = "tokenizer.mtok"
_BYTE_LEVEL_DECODER, _NO_DECODER = 0, 255  # without one, the engine still turns "\u2581" and "<0x0A>" back
_BEHAVIORS = {"Isolated": 0, "Removed": 1, "MergedWithPrevious": 2}
# Noncharacters, which Unicode keeps for a program's own use. The first three spell aliases.
_MARK, _ZERO, _ONE, _START, _AFTER_BOS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_WORD_LEAD = "\1"  # no byte-level token has it, or sorts before it


class Tokenizer:
    """`data` is the file, and `jinja` the entry for the configuration.

    The engine puts `prefix` before every text. So where each prompt starts with those ids too, its template writes the
    second of `new_start` in place of the first. `whole_words` are the tokens that no merges lead to.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.original = original = Original(checkpoint)
        self.notes, self.lacking, self.whole_words = list[str](), set[str](), list[str]()
        self.new_start = "", ""
        self._added = dict(sorted(original.tokenizer.get_added_tokens_decoder().items()))
        self._aliased: set[str] = set()  # added tokens that the normalizers find
        with naming(original.path):
            added = {token.content: number for number, token in self._added.items()}
            self._vocabulary = Vocabulary(original.model, added, checkpoint.architecture.vocabulary)
            self.prefix = self._prefix()
            normalizers, pre_tokenizers = self._pipeline()
        template, eos = self._template(original.template), original.tokens.get("eos_token", "")
        self.jinja = {"chat_template": template, "eos": eos} if template else None
        is_byte_level = any(step["type"] == "ByteLevel" for step in original.steps("decoder"))
        with naming(original.path):
            parts = [
                Header(PIPELINE, self._special_ids(), self._stop_ids(checkpoint), self.prefix).encode(),
                _sequence(4, normalizers),
                _sequence(6, pre_tokenizers),
                *self._vocabulary.encode(bool(original.model.get("byte_fallback"))),
                bytes([_BYTE_LEVEL_DECODER if is_byte_level else _NO_DECODER]),
                *self._added_tokens(),
                struct.pack("<I", len(text := template.encode("utf-8", "replace"))) + text,
                string(eos) + bytes(1) + string(original.tokens.get("bos_token", "")),
            ]
        self.data = b"".join(parts)

    def _stop_ids(self, checkpoint: Checkpoint) -> list[int]:
        eos = self._vocabulary.ids.get(self.original.tokens.get("eos_token", ""))
        stop = [] if eos is None else [eos]
        for name in ("generation_config.json", "config.json"):
            with naming(name):
                stop += token_ids(checkpoint.settings(name), "eos_token_id")
        if not stop:
            raise FormatError("no file of its folder names a token that ends a reply")
        if max(stop) >= (rows := checkpoint.architecture.vocabulary):
            raise FormatError(f"an `eos_token_id` beside it is {max(stop):,}, but the model has only {rows:,} tokens")
        return list(dict.fromkeys(stop))

    def _special_ids(self) -> list[int]:
        """The engine looks for these first, by how they print, and takes the first that fits, not the longest.

        Where that could be wrong, a token is left to the search for added tokens.
        """
        every = "\0".join(token.content for token in self._added.values())
        return [
            number
            for number, token in self._added.items()
            if token.special and not (token.lstrip or token.rstrip or token.content in self._aliased)
            if token.content.isascii() and "<0x" not in token.content and every.count(token.content) == 1
        ]

    def _added_tokens(self) -> Iterator[bytes]:
        tokens = {number: token for number, token in self._added.items() if token.content not in self._aliased}
        yield struct.pack("<I", len(tokens))
        for number, token in tokens.items():
            if token.single_word:
                raise UnsupportedError(f"its token {token.content!r} is a `single_word`, which the engine lacks")
            yield struct.pack("<I3?", number, token.special, token.lstrip, token.rstrip) + string(token.content)

    def _prefix(self) -> list[int]:
        prefix = []
        for step in self.original.steps("post_processor"):
            if step["type"] == "TemplateProcessing":
                if not step["single"] or "Sequence" not in step["single"][-1]:
                    raise UnsupportedError(
                        "its post_processor puts a token after each text, which the engine cannot do"
                    )
                for item in step["single"][:-1]:
                    name = item.get("SpecialToken", {}).get("id")
                    ids = step["special_tokens"].get(name, {}).get("ids")
                    if not ids or None in map(self.original.tokenizer.id_to_token, ids):
                        raise FormatError(f"its post_processor starts a text with {name!r}, and has no id for that")
                    prefix += ids
            elif step["type"] != "ByteLevel":
                raise UnsupportedError(f"its post_processor {step['type']} is not supported")
        return prefix

    def _template(self, original: ChatTemplate | None) -> str:
        if original is None:
            self.notes.append("it has no chat template, so the engine will pass messages on as they are")
            return ""
        prompts = [prompt for prompt in map(original.render, CHATS.values()) if prompt is not None]
        if not prompts:
            raise UnsupportedError(f"{original.path}: its chat template raises an error for every ordinary chat")
        template = EngineTemplate(original.tree, original.tokens)
        texts = {number: text for text, number in self.original.model["vocab"].items()}
        texts |= {number: token.content for number, token in self._added.items()}
        bos = "".join(texts[number] for number in self.prefix)
        if bos and all(prompt.startswith(bos) for prompt in prompts):
            self.new_start = bos, _AFTER_BOS if bos in self._aliased else ""
            template.replace_start(*self.new_start)
        elif bos:
            self.prefix = []
            self.notes.append(f"its chats do not start with {bos}, so put that before a text that skips the template")
        self.lacking = template.lacking
        return template.text

    def _pipeline(self) -> tuple[list[bytes], list[bytes]]:
        """The normalizers and the pre-tokenizers."""
        normalizers = list(filter(None, map(self._normalizer, self.original.steps("normalizer"))))
        steps = self.original.steps("pre_tokenizer")
        pre_tokenizers = list(map(_pre_tokenizer, steps))
        space = next((step for step in steps if step["type"] == "Metaspace"), None)
        only_first = space is not None and space["prepend_scheme"] == "first"

        # The engine cuts a text at its added tokens, and then treats all pieces alike. That is wrong for a token that
        # is sought in normalized text, and where only the first piece gets a space. Normalizers must find those.
        tokens = [token for token in self._added.values() if not token.single_word]
        raw = [token.content for token in tokens if only_first and not token.normalized]
        normalized = [token.content for token in tokens if token.normalized and (only_first or normalizers)]
        if raw or normalized or only_first:
            lead = min((token for token in self._vocabulary.ids if len(token.strip()) == len(token) == 1), default="!")
            normalizer = self.original.tokenizer.normalizer
            normalize = normalizer.normalize_str if normalizer else str
            normalizers = [
                *(_replace(mark, "\ufffd") for mark in (_MARK, _ZERO, _ONE, _START)),
                *self._aliases(lead, {token: token for token in raw}),
                *normalizers,
                *self._aliases(lead, {normalize(token): token for token in normalized}),
            ]
            if only_first:
                assert space is not None
                normalizers += [_replace(space["replacement"], " "), _prepend(_START)]
                normalizers += [_replace(_START + start, start) for start in (" ", lead + _MARK, _AFTER_BOS)]
                normalizers.append(_replace(_START, " "))
            normalizers.append(_replace(normalize(_AFTER_BOS), ""))
            pre_tokenizers.insert(0, _split(f".{_MARK}[{_ZERO}{_ONE}]+", "Isolated"))
        elif space:  # the engine would put a second one before a text that starts with the replacement
            normalizers.append(_replace(space["replacement"], " "))
        if self.original.model.get("ignore_merges"):
            pre_tokenizers += self._mark_whole_words(bool(steps) and steps[-1]["type"] == "ByteLevel")
        return normalizers, pre_tokenizers

    def _aliases(self, lead: str, tokens: Mapping[str, str]) -> Iterator[bytes]:
        """Normalizers that turn each text into an alias of its token, the longest first."""
        for text in sorted(tokens, key=len, reverse=True):
            marked = _MARK + f"{len(self._aliased):b}".replace("0", _ZERO).replace("1", _ONE)
            self._vocabulary.add_alias(lead, marked, tokens[text])
            self._aliased.add(tokens[text])
            yield _replace(text, lead + marked)

    def _mark_whole_words(self, is_byte_level: bool) -> list[bytes]:
        """With `ignore_merges`, a piece that is a token stays whole, even if no merges lead to it.

        One step marks every piece, and the next takes the mark off all but those.
        """
        model, added = self.original.tokenizer.model, {token.content for token in self._added.values()}
        model.ignore_merges = False
        unreached = (word for word in self.original.model["vocab"] if len(model.tokenize(word)) > 1)
        self.whole_words = [
            word for word in unreached if word not in added and set(word) <= self._vocabulary.ids.keys()
        ]
        model.ignore_merges = True
        if not self.whole_words:
            return []
        if not is_byte_level:
            raise UnsupportedError("the engine can follow `ignore_merges` only after a ByteLevel pre_tokenizer")
        for word in self.whole_words:
            self._vocabulary.add_alias(_WORD_LEAD, _MARK + word, word)
        # A pattern that is not ASCII goes to C++'s own regular expressions, which have `$` and tell all letters apart.
        others = f"{_WORD_LEAD}{_MARK}(?!{any_of(self.whole_words)}$)"
        return [_metaspace(_WORD_LEAD + _MARK, prepends=True), _split(others, "Removed")]

    def _normalizer(self, step: Step) -> bytes:
        match step:
            case {"type": "NFC"}:
                self.notes.append("the engine cannot compose characters; for the same ids, give it text in NFC")
                return b""
            case {"type": "Prepend", "prepend": text}:
                return _prepend(text)
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                return _replace(old, new)
        raise UnsupportedError(f"its normalizer {step['type']} is not supported, or not with these settings")


def _pre_tokenizer(step: Step) -> bytes:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return bytes([1, step["use_regex"]])
        case {"type": "Digits"}:  # the engine's own knows only those of ASCII
            return _split(r"\p{N}" if step["individual_digits"] else r"\p{N}+", "Isolated")
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior} if behavior in _BEHAVIORS:
            return _split(engine_pattern(pattern), behavior, step["invert"])
        case {"type": "Metaspace", "split": False, "prepend_scheme": scheme}:
            return _metaspace(step["replacement"], prepends=scheme == "always")
    raise UnsupportedError(f"its pre_tokenizer {step['type']} is not supported, or not with these settings")


def _prepend(text: str) -> bytes:
    return b"\2" + string(text)


def _replace(old: str, new: str) -> bytes:
    return b"\3" + string(old) + string(new)


def _metaspace(replacement: str, prepends: bool) -> bytes:
    return b"\3" + string(replacement) + bytes([prepends])


def _split(pattern: str, behavior: str, invert: bool = False) -> bytes:
    return b"\4" + string(pattern) + bytes([invert, _BEHAVIORS[behavior]])


def _sequence(tag: int, parts: list[bytes]) -> bytes:
    return struct.pack("<BI", tag, len(parts)) + b"".join(parts) if parts else bytes(1)
