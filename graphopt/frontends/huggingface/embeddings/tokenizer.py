"""An embedding model's tokenizer in the engine's form, and the check that the engine gives the original's ids."""

import json
from typing import Any

from tokenizers import normalizers
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.frontends.huggingface.agreement import engine_for, probe_texts, refuse_other_ids, stripped_alike
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.frontends.huggingface.reference import Original
from graphopt.frontends.huggingface.settings import Settings
from graphopt.frontends.huggingface.tokenization.bpe import Bpe
from graphopt.frontends.huggingface.tokenization.pipeline import Pipeline
from graphopt.frontends.huggingface.tokenization.unigram import Unigram
from graphopt.frontends.huggingface.tokenization.wordpiece import WordPiece
from graphopt.frontends.huggingface.tokenization.words import keep_first_words
from graphopt.runtime.target import Target

_SETTINGS, _WORD_LIST = "tokenizer_config.json", "vocab.txt"
# For these classes transformers takes `tokenizer.json` as it is.
_AS_STORED = "PreTrainedTokenizerFast", "TokenizersBackend"
# The engine passes its `system_prompt`, if it has one, and then the text.
_MESSAGES = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_LONG_PROBE = 1024  # words


class SentenceTokenizer:
    """`data` is the file, and `jinja` the entry for the configuration.

    The engine puts `prefix` before each text, but has nothing that comes after one. So the template spells `suffix`.
    """

    def __init__(self, folder: ModelFolder, rows: int, max_length: int, lowers_case: bool) -> None:
        settings = Settings(folder.settings(_SETTINGS))
        self.original = original = Original(folder, _from_word_list(folder))
        self._max_length = max_length
        with naming(folder.path(_SETTINGS)):
            settings.refuse_other_values({"truncation_side": ("right",)})
            _follow_settings(original, settings)
        if lowers_case:
            _lower_case_first(original)
        with naming(original.path):
            self.pipeline = _pipeline(original, rows, max_length)
            self.prefix, self.suffix = self.pipeline.ids_around_a_text()
            if len(self.prefix) + len(self.suffix) >= max_length:
                raise FormatError(f"the maximum length, {max_length}, leaves no room beside its special tokens")
            if not (self.prefix or self.suffix):
                raise UnsupportedError("it adds no token to a text, and the engine cannot run on an empty one")
            template = _MESSAGES + "{{ eos_token }}" * bool(self.suffix)
            self.jinja = {"chat_template": template, "eos": self.pipeline.spelling(self.suffix)}
            self.data = self.pipeline.file((), self.prefix, "")

    def tokens_of_prompt(self, prompt: str) -> int:
        """With those before it, as sentence-transformers counts them."""
        return len(self.original.ids(prompt)) - bool(self.suffix) if prompt else 0

    def refuse_disagreement(self) -> None:
        with engine_for(self.original, self.data, self.jinja, Target()) as engine:
            for probe in [*probe_texts(self.pipeline), "a " * min(self._max_length + 1, _LONG_PROBE)]:
                text = stripped_alike(self.pipeline, probe)
                wanted, found = self.original.ids(text), engine.tokens([{"role": "user", "content": text}])
                if not (self.pipeline.is_as_good(wanted, found) or self._truncated(wanted) == self._truncated(found)):
                    refuse_other_ids(self.original, wanted, found, f"the text {text[:60]!r}")

    def _truncated(self, ids: list[int]) -> list[int]:
        """Those that the graph keeps."""
        end = len(ids) - len(self.suffix)
        return ids[: min(end, self._max_length - len(self.suffix))] + ids[end:]


def _from_word_list(folder: ModelFolder) -> dict[str, Any] | None:
    """What `tokenizer.json` would hold, for an older folder that has only BERT's list of words."""
    if folder.path("tokenizer.json").exists() or (text := folder.text(_WORD_LIST)) is None:
        return None
    with naming(folder.path(_SETTINGS)):
        classes = {"tokenizer_class": ("BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer")}
        Settings(folder.settings(_SETTINGS)).refuse_other_values(classes)
    words = {word: number for number, word in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [token for token in ("[CLS]", "[SEP]", "[UNK]") if token not in words]:
        raise FormatError(f"{folder.folder} has no tokenizer.json, and its {_WORD_LIST} lacks BERT's {missing[0]}")
    if folder.settings("added_tokens.json"):
        raise UnsupportedError(f"{folder.folder} has added_tokens.json but no tokenizer.json; save the model again")
    source: dict[str, Any] = json.loads(BertWordPieceTokenizer(words).to_str())
    return source


def _follow_settings(original: Original, settings: Settings) -> None:
    """For BERT's normalizer, transformers goes by these settings and not by `tokenizer.json`."""
    is_bert = [step["type"] for step in original.steps("normalizer")] == ["BertNormalizer"]
    if is_bert and settings.get("tokenizer_class") not in _AS_STORED:
        original.tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
            strip_accents=None if settings.get("strip_accents") is None else settings.flag("strip_accents"),
            lowercase=settings.flag("do_lower_case", True),
        )


def _lower_case_first(original: Original) -> None:
    own = original.tokenizer.normalizer
    original.tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *[own] * (own is not None)])


def _pipeline(original: Original, rows: int, max_length: int) -> Pipeline:
    if original.model["type"] != "BPE":
        return (WordPiece if original.model["type"] == "WordPiece" else Unigram)(original, rows, max_length)
    pipeline = Bpe(original, rows)
    if any(step["type"] == "ByteLevel" for step in original.steps("pre_tokenizer")):  # no token spans two words
        keep_first_words(pipeline, max_length)
    return pipeline
