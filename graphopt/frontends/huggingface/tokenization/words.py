"""What WordPiece and Unigram share: each cuts a text into words, and then each word into tokens."""

from collections.abc import Iterator
from functools import cache

from tokenizers import pre_tokenizers

from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.tokenization.character_map import ALIASES, character_map
from graphopt.frontends.huggingface.tokenization.pipeline import Pipeline
from graphopt.llm.tokenizer_file import prepend, replace, split

BREAK = "\n"  # the normalizers leave none of the text's own, so it can mark where words part


class ByWord(Pipeline):
    """Only the first `most_words` of a text are tokenized."""

    def __init__(self, original: Original, rows: int, most_words: int) -> None:
        super().__init__(original, rows)
        self._aliases: dict[str, int] = {}
        self._most_words = most_words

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
        keep_first_words(self, self._most_words, "\t")  # no tab is left, and so a zero byte may stay
        self.pre_tokenizers.append(split(BREAK, "Removed"))


def keep_first_words(pipeline: Pipeline, most: int, mark: str = "\0") -> None:
    """Drop the later words. The engine makes a mask of tokens by tokens before the graph can cut a text short.

    The `mark` shows where the text starts, so no text may hold it.
    """
    start = f"\\x{ord(mark):02x}"
    pipeline.normalizers.append(prepend(mark))
    first_words = rf"{start}(?:\s*\S+){{0,{most}}}\s*"
    pipeline.pre_tokenizers[:0] = [split(first_words, "Removed", invert=True), split(start, "Removed")]


@cache
def _breaks_of(splitter: str) -> tuple[bytes, ...]:
    """Normalizers that put a break wherever that pre-tokenizer would cut."""
    cut = getattr(pre_tokenizers, splitter)().pre_tokenize_str
    return tuple(character_map(lambda text: BREAK.join(word for word, _ in cut(f"a{text}a"))[1:-1]))


def with_every_id(ids: dict[str, int]) -> dict[str, int]:
    """The engine has a place for as many ids as there are entries. No word holds a break, so none gets these."""
    unused = set(range(max(ids.values()))).difference(ids.values())
    return ids | {f"{BREAK}{number}": number for number in unused}
