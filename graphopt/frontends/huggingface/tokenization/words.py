"""What WordPiece and Unigram share: each cuts a text into words, and then each word into tokens."""

from collections.abc import Iterator
from functools import cache

from tokenizers import pre_tokenizers

from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.tokenization.character_map import ALIASES, character_map
from graphopt.frontends.huggingface.tokenization.pipeline import Pipeline
from graphopt.llm.tokenizer_file import prepend, replace, split

# The normalizers leave neither in the text, so they can mark where words part and where the text starts.
BREAK, START = "\n", "\t"


class ByWord(Pipeline):
    """Only the first `most_words` are tokenized, since the engine makes a mask of tokens by tokens for a whole text."""

    def __init__(self, original: Original, rows: int, most_words: int) -> None:
        super().__init__(original, rows)
        self._aliases: dict[str, int] = {}
        gap, word = f"[ {BREAK}]*", f"[^ {BREAK}]+"
        self._first_words = split(f"{START}(?:{gap}{word}){{0,{most_words}}}{gap}", "Removed", invert=True)

    def _find_normalized_tokens(self) -> Iterator[bytes]:
        """The engine seeks added tokens only in the raw text. So each of the others becomes a word of one character."""
        tokens = {number: token for number, token in self.added.items() if token.normalized and not token.single_word}
        texts = {self._normalize(token.content): number for number, token in tokens.items()}
        # Those that close a text are sought in the raw text too, so that they are never cut off with its last words.
        _, closing = self.ids_around_a_text()
        self.aliased = {token.content for number, token in tokens.items() if number not in closing}
        for alias, text in enumerate(sorted(texts, key=len, reverse=True), ALIASES):
            self._aliases[chr(alias)] = texts[text]
            yield replace(text, BREAK + chr(alias) + BREAK)

    def _cut_into_words(self, splitter: str | None) -> None:
        self.normalizers += [*self._find_normalized_tokens(), *(_breaks_of(splitter) if splitter else ())]
        self.normalizers.append(prepend(START))
        self.pre_tokenizers += [self._first_words, split(f"[{START}{BREAK}]", "Removed")]


@cache
def _breaks_of(splitter: str) -> tuple[bytes, ...]:
    """Normalizers that put a break wherever that pre-tokenizer would cut."""
    cut = getattr(pre_tokenizers, splitter)().pre_tokenize_str
    return tuple(character_map(lambda text: BREAK.join(word for word, _ in cut(f"a{text}a"))[1:-1]))


def with_every_id(ids: dict[str, int]) -> dict[str, int]:
    """The engine has a place for as many ids as there are entries. No word holds a break, so none gets these."""
    unused = set(range(max(ids.values()))).difference(ids.values())
    return ids | {f"{BREAK}{number}": number for number in unused}
