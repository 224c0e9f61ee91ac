"""What all kinds of tokenizer have in common: normalizers, added tokens, and the layout of the file."""

import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from graphopt.errors import FormatError, UnsupportedError
from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.tokenization.character_map import character_map
from graphopt.llm.tokenizer_file import PIPELINE, Header, prepend, replace, steps, string

Step = Mapping[str, Any]

_BYTE_LEVEL_DECODER, _NO_DECODER = 0, 255  # without one, the engine still turns "\u2581" and "<0x0A>" back
_BY_CHARACTER = "BertNormalizer", "Lowercase", "Precompiled", "StripAccents"
COMPOSING = "NFC", "Precompiled"


class Pipeline(ABC):
    """A subclass fills `normalizers` and `pre_tokenizers`, and encodes its model. The embedding table has `rows`."""

    def __init__(self, original: Original, rows: int) -> None:
        self.original, self.rows, self.notes = original, rows, list[str]()
        self.added = dict(sorted(original.tokenizer.get_added_tokens_decoder().items()))
        self.stripping = [token for token in self.added.values() if token.lstrip or token.rstrip]
        self.aliased: set[str] = set()  # added tokens that the normalizers find
        self.whole_words: list[str] = []  # tokens that no merges lead to
        self.normalizers, self.pre_tokenizers = list[bytes](), list[bytes]()
        if not original.model["vocab"]:
            raise FormatError("its `vocab` is empty")
        if (last := max(original.tokenizer.get_vocab().values())) >= rows:
            raise FormatError(f"it has the id {last:,}, but the model has only {rows:,} tokens")

    @abstractmethod
    def _model(self) -> Iterable[bytes]: ...

    def _special_ids(self) -> list[int]:
        """Those that the engine looks for before all else. The search for added tokens finds the others."""
        return []

    def is_as_good(self, wanted: Sequence[int], found: Sequence[int]) -> bool:
        """Whether the engine may give `found` for the original's `wanted`."""
        return wanted == found

    def spelling(self, ids: Iterable[int]) -> str:
        """The tokens end to end, as the files write them."""
        token_of = self.original.tokenizer.id_to_token
        return "".join(self.added[number].content if number in self.added else token_of(number) or "" for number in ids)

    def file(self, stop: Sequence[int], prefix: Sequence[int], template: str) -> bytes:
        is_byte_level = any(step["type"] == "ByteLevel" for step in self.original.steps("decoder"))
        eos, bos = (self.original.tokens.get(name, "") for name in ("eos_token", "bos_token"))
        parts = [
            Header(PIPELINE, self._special_ids(), stop, prefix).encode(),
            steps(self.normalizers, self.pre_tokenizers),
            *self._model(),
            bytes([_BYTE_LEVEL_DECODER if is_byte_level else _NO_DECODER]),
            *self._added_tokens(),
            struct.pack("<I", len(text := template.encode("utf-8", "replace"))) + text,
            string(eos) + bytes(1) + string(bos),
        ]
        return b"".join(parts)

    def ids_around_a_text(self) -> tuple[list[int], list[int]]:
        """Those that the post-processor puts before each text, and after it."""
        before, after = list[int](), list[int]()
        for step in self.original.steps("post_processor"):
            if step["type"] == "TemplateProcessing":
                places = [at for at, item in enumerate(step["single"]) if "Sequence" in item]
                if len(places) != 1:
                    raise UnsupportedError("the template of its post_processor must hold the text once")
                before[:0] = self._template_ids(step, step["single"][: places[0]])
                after += self._template_ids(step, step["single"][places[0] + 1 :])
            elif step["type"] in ("BertProcessing", "RobertaProcessing"):
                before[:0] = self._known(step["cls"][0], step["cls"][1:])
                after += self._known(step["sep"][0], step["sep"][1:])
            elif step["type"] != "ByteLevel":
                raise UnsupportedError(f"its post_processor {step['type']} is not supported")
        return before, after

    def _template_ids(self, step: Step, items: Iterable[Step]) -> Iterator[int]:
        for item in items:
            name = item["SpecialToken"]["id"]
            yield from self._known(name, step["special_tokens"].get(name, {}).get("ids"))

    def _known(self, name: str, ids: list[int] | None) -> list[int]:
        if not ids or None in map(self.original.tokenizer.id_to_token, ids):
            raise FormatError(f"its post_processor adds {name!r} to a text, and has no id for that")
        return ids

    def _added_tokens(self) -> Iterator[bytes]:
        tokens = {number: token for number, token in self.added.items() if token.content not in self.aliased}
        yield struct.pack("<I", len(tokens))
        for number, token in tokens.items():
            if token.single_word:
                raise UnsupportedError(f"its token {token.content!r} is a `single_word`, which the engine lacks")
            yield struct.pack("<I3?", number, token.special, token.lstrip, token.rstrip) + string(token.content)

    def _normalize(self, text: str) -> str:
        normalizer = self.original.tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def _normalizer(self, step: Step) -> list[bytes]:
        if step["type"] in COMPOSING:
            self.notes.append("the engine cannot compose characters; for the same ids, give it text in NFC")
        match step:
            case {"type": "NFC"}:
                return []
            case {"type": "Prepend", "prepend": text}:
                return [prepend(text)]
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                return [replace(old, new)]
            case {"type": kind} if kind in _BY_CHARACTER:
                return list(_character_map_of(json.dumps(step)))
        raise unsupported("normalizer", step)


@lru_cache(maxsize=4)
def _character_map_of(step: str) -> tuple[bytes, ...]:
    holder = {"normalizer": json.loads(step), "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return tuple(character_map(Tokenizer.from_str(json.dumps(holder)).normalizer.normalize_str))


def unsupported(part: str, step: Step) -> UnsupportedError:
    return UnsupportedError(f"its {part} {step['type']} is not supported, or not with these settings")
