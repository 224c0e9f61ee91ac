"""A Unigram tokenizer, in the forms that XLM-RoBERTa's has been saved in."""

import struct
from collections.abc import Iterator, Sequence
from math import isclose

from graphopt.errors import UnsupportedError
from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.tokenization.pipeline import Step, unsupported
from graphopt.frontends.huggingface.tokenization.words import ByWord, with_every_id
from graphopt.llm.tokenizer_file import UNIGRAM, metaspace, replace, split, string

_SPACE = "\u2581"  # SentencePiece's
_UNKNOWN_PENALTY = 10  # an unknown character scores this much below the worst token


class Unigram(ByWord):
    def __init__(self, original: Original, rows: int, most_words: int) -> None:
        super().__init__(original, rows, most_words)
        model = original.model
        if model.get("byte_fallback") or model.get("unk_id") is None:
            raise UnsupportedError("a Unigram model must have an `unk_id`, and no `byte_fallback`")
        self._scores: list[float] = [score for _, score in model["vocab"]]
        self._scores[model["unk_id"]] = min(self._scores) - _UNKNOWN_PENALTY
        self.normalizers = [each for step in original.steps("normalizer") for each in self._normalizer(step)]
        *first, last = original.steps("pre_tokenizer") or [{"type": "none"}]
        if last != {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}:
            raise unsupported("pre_tokenizer", last)
        if first not in ([], [{"type": "WhitespaceSplit"}]):
            raise unsupported("pre_tokenizer", first[0])
        if not first and {"\n", "\t"} & set(self._normalize("a\na\ta")):
            raise UnsupportedError("a Unigram tokenizer that keeps line breaks or tabs is not supported")
        self._cut_into_words("WhitespaceSplit" if first else None)
        self.normalizers.append(replace(_SPACE, " "))
        self.pre_tokenizers += [split(" [^ ]*", "Isolated"), metaspace(_SPACE, prepends=True)]
        self.notes.append(
            "where two ways to cut a word score the same, as in a run of one character, "
            "the engine may give the same tokens in another order"
        )

    def _normalizer(self, step: Step) -> list[bytes]:
        match step:
            case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "\u2581"}:
                # Each space becomes a pair of brackets, and the brackets between neighbors cancel.
                opening, closing = "\ufdd0\ufdd1"
                pair = opening + closing
                return [replace(" ", pair), replace(closing + opening, ""), replace(pair, " ")]
            case {"type": "Strip", "strip_left": False, "strip_right": True}:
                self.pre_tokenizers.append(split(r" +(?![\s\S])", "Removed"))  # the engine's Strip keeps the end
                return []
        return super()._normalizer(step)

    def is_as_good(self, wanted: Sequence[int], found: Sequence[int]) -> bool:
        """Of two cuts with the same score, the engine takes that with the shorter last token. No setting changes it."""
        scores = [sum(self._score(number) for number in ids) for ids in (wanted, found)]
        return self.spelling(wanted) == self.spelling(found) and isclose(*scores, rel_tol=1e-12)

    def _score(self, number: int) -> float:
        return self._scores[number] if number < len(self._scores) else 0.0

    def _model(self) -> Iterator[bytes]:
        model = self.original.model
        ids = {token: number for number, (token, _) in enumerate(model["vocab"])}
        ids = with_every_id(ids | {_SPACE + alias: number for alias, number in self._aliases.items()})
        yield struct.pack("<BII?", UNIGRAM, len(ids), model["unk_id"], False)
        yield b"".join(string(token) + struct.pack("<Id", ids[token], self._score(ids[token])) for token in sorted(ids))
