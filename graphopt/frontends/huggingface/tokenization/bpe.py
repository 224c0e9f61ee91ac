"""A BPE tokenizer, either byte-level or with byte fallback."""

from collections.abc import Iterator, Mapping

from graphopt.errors import UnsupportedError
from graphopt.frontends.huggingface.case_patterns import before_a_change_of_case, without_case
from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.split_patterns import engine_pattern
from graphopt.frontends.huggingface.tokenization.pipeline import Pipeline, Step, unsupported
from graphopt.frontends.huggingface.tokenization.vocabulary import Vocabulary, any_of
from graphopt.llm.tokenizer_file import BEHAVIORS, metaspace, prepend, replace, split

# Noncharacters, which Unicode keeps for a program's own use. The first three spell aliases.
_MARK, _ZERO, _ONE, _START, AFTER_BOS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_WORD_LEAD = "\1"  # no byte-level token has it, or sorts before it


class Bpe(Pipeline):
    def __init__(self, original: Original, rows: int) -> None:
        super().__init__(original, rows)
        added = {token.content: number for number, token in self.added.items()}
        self._vocabulary = Vocabulary(original.model, added, rows)
        self.normalizers, self.pre_tokenizers = self._steps()

    def _model(self) -> Iterator[bytes]:
        return self._vocabulary.encode(bool(self.original.model.get("byte_fallback")))

    def _special_ids(self) -> list[int]:
        """The engine looks for these first, by how they print, and takes the first that fits, not the longest.

        Where that could be wrong, a token is left to the search for added tokens.
        """
        every = "\0".join(token.content for token in self.added.values())
        return [
            number
            for number, token in self.added.items()
            if token.special and not (token.lstrip or token.rstrip or token.content in self.aliased)
            if token.content.isascii() and "<0x" not in token.content and every.count(token.content) == 1
        ]

    def _steps(self) -> tuple[list[bytes], list[bytes]]:
        """The normalizers and the pre-tokenizers."""
        normalizers = [each for step in self.original.steps("normalizer") for each in self._normalizer(step)]
        steps = self.original.steps("pre_tokenizer")
        pre_tokenizers = [each for step in steps for each in _pre_tokenizers(step)]
        space = next((step for step in steps if step["type"] == "Metaspace"), None)
        only_first = space is not None and space["prepend_scheme"] == "first"

        # The engine cuts a text at its added tokens, and then treats all pieces alike. That is wrong for a token that
        # is sought in normalized text, and where only the first piece gets a space. Normalizers must find those.
        tokens = [token for token in self.added.values() if not token.single_word]
        raw = [token.content for token in tokens if only_first and not token.normalized]
        normalized = [token.content for token in tokens if token.normalized and (only_first or normalizers)]
        if raw or normalized or only_first:
            lead = min((token for token in self._vocabulary.ids if len(token.strip()) == len(token) == 1), default="!")
            normalizers = [
                *(replace(mark, "\ufffd") for mark in (_MARK, _ZERO, _ONE, _START)),
                *self._aliases(lead, {token: token for token in raw}),
                *normalizers,
                *self._aliases(lead, {self._normalize(token): token for token in normalized}),
            ]
            if only_first:
                assert space is not None
                normalizers += [replace(space["replacement"], " "), prepend(_START)]
                normalizers += [replace(_START + start, start) for start in (" ", lead + _MARK, AFTER_BOS)]
                normalizers.append(replace(_START, " "))
            normalizers.append(replace(self._normalize(AFTER_BOS), ""))
            pre_tokenizers.insert(0, split(f".{_MARK}[{_ZERO}{_ONE}]+", "Isolated"))
        elif space:  # the engine would put a second one before a text that starts with the replacement
            normalizers.append(replace(space["replacement"], " "))
        if self.original.model.get("ignore_merges"):
            pre_tokenizers += self._mark_whole_words(bool(steps) and steps[-1]["type"] == "ByteLevel")
        return normalizers, pre_tokenizers

    def _aliases(self, lead: str, tokens: Mapping[str, str]) -> Iterator[bytes]:
        """Normalizers that turn each text into an alias of its token, the longest first."""
        for text in sorted(tokens, key=len, reverse=True):
            marked = _MARK + f"{len(self.aliased):b}".replace("0", _ZERO).replace("1", _ONE)
            self._vocabulary.add_alias(lead, marked, tokens[text])
            self.aliased.add(tokens[text])
            yield replace(text, lead + marked)

    def _mark_whole_words(self, is_byte_level: bool) -> list[bytes]:
        """With `ignore_merges`, a piece that is a token stays whole, even if no merges lead to it.

        One step marks every piece, and the next takes the mark off all but those.
        """
        model, added = self.original.tokenizer.model, {token.content for token in self.added.values()}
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
        return [metaspace(_WORD_LEAD + _MARK, prepends=True), split(others, "Removed")]


def _pre_tokenizers(step: Step) -> list[bytes]:
    match step:
        case {"type": "Split", "pattern": {"String": text}}:
            return [_pre_tokenizer({**step, "pattern": {"Regex": any_of([text])}})]
        case {"type": "Split", "pattern": {"Regex": pattern}} if caseless := without_case(pattern):
            words = _pre_tokenizer({**step, "pattern": {"Regex": caseless}})
            return [words, split(before_a_change_of_case(), "MergedWithPrevious")]
    return [_pre_tokenizer(step)]


def _pre_tokenizer(step: Step) -> bytes:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return bytes([1, step["use_regex"]])
        case {"type": "Digits"}:  # the engine's own knows only those of ASCII
            return split(r"\p{N}" if step["individual_digits"] else r"\p{N}+", "Isolated")
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior} if behavior in BEHAVIORS:
            return split(engine_pattern(pattern), behavior, step["invert"])
        case {"type": "Metaspace", "split": False, "prepend_scheme": scheme}:
            return metaspace(step["replacement"], prepends=scheme == "always")
    raise unsupported("pre_tokenizer", step)
