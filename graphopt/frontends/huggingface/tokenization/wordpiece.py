"""A WordPiece tokenizer, as BERT has."""

import struct
from collections.abc import Iterator

from graphopt.errors import FormatError, UnsupportedError
from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.tokenization.words import ByWord, with_every_id
from graphopt.llm.tokenizer_file import WORDPIECE, metaspace, split, string

_BYTES_IN_A_CHARACTER = 4  # at most


class WordPiece(ByWord):
    def __init__(self, original: Original, rows: int, most_words: int) -> None:
        super().__init__(original, rows, most_words)
        self._settings = model = original.tokenizer.model
        if model.unk_token not in original.model["vocab"]:
            raise FormatError(f"its `unk_token`, {model.unk_token!r}, is not in its `vocab`")
        self.normalizers = [each for step in original.steps("normalizer") for each in self._normalizer(step)]
        match original.steps("pre_tokenizer"):
            case [{"type": "BertPreTokenizer" | "WhitespaceSplit" as splitter}]:
                self._cut_into_words(splitter)
            case steps:
                names = ", ".join(step["type"] for step in steps) or "missing"
                raise UnsupportedError(f"its pre_tokenizer is {names}, and WordPiece needs BertPreTokenizer")
        # A word of too many characters is unknown, but the engine counts bytes. So its own limit is set high, and
        # such a word gets a space in front, with which no token starts.
        not_too_long = f" (?![^ ]{{{model.max_input_chars_per_word + 1}}})"
        self.pre_tokenizers += [metaspace(" ", prepends=True), split(not_too_long, "Removed")]

    def _model(self) -> Iterator[bytes]:
        model, vocabulary = self._settings, self.original.model["vocab"]
        ids = with_every_id({token: number for token, number in vocabulary.items() if token[:1] != " "} | self._aliases)
        yield struct.pack("<BI", WORDPIECE, len(ids)) + string(model.unk_token)
        yield string(model.continuing_subword_prefix)
        yield struct.pack("<I", min(_BYTES_IN_A_CHARACTER * model.max_input_chars_per_word, 2**31 - 1))
        yield b"".join(string(token) + struct.pack("<I", ids[token]) for token in sorted(ids))
