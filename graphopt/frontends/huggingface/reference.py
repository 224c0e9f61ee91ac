"""A checkpoint's tokenizer and chat template as `tokenizers` and `jinja2` run them. The engine must do the same."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.llm.folder import read_json
from graphopt.llm.texts import Chat

_SETTINGS, _TEMPLATE, _PROCESSOR_TEMPLATE = "tokenizer_config.json", "chat_template.jinja", "chat_template.json"
_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_WORD_LIMIT = "max_input_chars_per_word"
_FLAGS = "special", "normalized", "lstrip", "rstrip", "single_word"


class Original:
    """`tokens` are the named ones, such as `bos_token`, and `model` is that part of `tokenizer.json`."""

    def __init__(self, checkpoint: ModelFolder, source: dict[str, Any] | None = None, rows: int | None = None) -> None:
        """`source` stands in for the file.

        An added token past the embedding table's `rows`, such as Gemma's for images, is `left_out` unless chats use it.
        """
        self.path = checkpoint.path("tokenizer.json")
        source = source or read_json(self.path)
        self.tokens: dict[str, str] = {}
        for name in ("special_tokens_map.json", _SETTINGS):
            settings = checkpoint.settings(name)
            with naming(checkpoint.path(name)):
                self.tokens |= {key: _content(settings[key], key) for key in _TOKEN_NAMES if settings.get(key)}
        template, path = _template_of(checkpoint, settings)
        with naming(path):
            self.template = ChatTemplate(template, self.tokens, path) if template else None

        self.left_out: list[str] = []
        self._rows, self._in_chats = (
            rows,
            [template, *(self.tokens.get(f"{name}_token", "") for name in ("bos", "eos"))],
        )
        with naming(self.path):
            self.tokenizer = _loaded(self._within_the_table(source))
        self.model: dict[str, Any] = source["model"]
        with naming(checkpoint.path(_SETTINGS)):
            self._add_tokens(settings.get("added_tokens_decoder") or {})

    def _within_the_table(self, source: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(added := source.get("added_tokens"), list):
            return source
        kept = []
        for token in added:
            match token:
                case {"id": int(number), "content": str(content)} if self._leaves_out(number, content):
                    continue
            kept.append(token)
        return source | {"added_tokens": kept}

    def _leaves_out(self, number: int, content: str) -> bool:
        if self._rows is None or number < self._rows or any(content in text for text in self._in_chats):
            return False
        if content not in self.left_out:
            self.left_out.append(content)
        return True

    def _add_tokens(self, listed: object) -> None:
        """Those that only the settings list, as transformers does."""
        if not isinstance(listed, dict) or not all(str(number).isdecimal() for number in listed):
            raise FormatError("`added_tokens_decoder` must map ids to tokens")
        known = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        for number in sorted(listed, key=int):
            token = listed[number]
            content = _content(token, "added_tokens_decoder")
            if content not in known and not self._leaves_out(int(number), content):
                flags = {flag: bool(token[flag]) for flag in _FLAGS if isinstance(token, dict) and flag in token}
                self.tokenizer.add_tokens([AddedToken(content, **flags)])

    def steps(self, part: str) -> list[dict[str, Any]]:
        """Of the `normalizer`, `pre_tokenizer`, `post_processor` or `decoder`, with all their defaults filled in."""
        whole = getattr(self.tokenizer, part)
        return [] if whole is None else _flattened(json.loads(whole.__getstate__()))

    def ids(self, text: str, *, is_prompt: bool = False) -> list[int]:
        """Nothing is put before a prompt, since its template says how it starts."""
        return list(self.tokenizer.encode(text, add_special_tokens=not is_prompt).ids)


def _loaded(source: dict[str, Any]) -> Tokenizer:
    if not isinstance(model := source.get("model"), dict):
        raise FormatError("it has no `model`")
    # Older files do not name the type.
    kind = model.setdefault("type", "Unigram" if "unk_id" in model else "WordPiece" if _WORD_LIMIT in model else "BPE")
    if kind not in ("BPE", "WordPiece", "Unigram"):
        raise UnsupportedError(f"its model is {kind}, and the engine has only BPE, WordPiece and Unigram")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if kind == "BPE" and model.get(key):
            raise UnsupportedError(f"its model has a `{key}`, which the engine lacks")
    # transformers cuts and pads a text only when asked to.
    whole = source | {"truncation": None, "padding": None}
    try:
        return Tokenizer.from_str(json.dumps(whole))
    except BaseException as error:  # it raises a plain Exception, or Rust's panic, which is not even that
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        cause = re.sub(r" at line \d+ column \d+$", "", str(error))  # which are not those of the file
        raise FormatError(f"the tokenizers package cannot read it: {cause:.200}") from error


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    (inner,) = (value for key, value in step.items() if key != "type")
    return [each for part in inner for each in _flattened(part)]


def _content(token: object, key: str) -> str:
    match token:
        case str(content) | {"content": str(content)} if not re.search("[\ud800-\udfff]", content):
            return content
    raise FormatError(f"`{key}` has {token!r:.80} where the text of a token belongs")


def _template_of(checkpoint: ModelFolder, settings: dict[str, Any]) -> tuple[str, Path]:
    """Its source, which may be empty, and its file. A multimodal model may have one only for its processor."""
    if own_file := checkpoint.text(_TEMPLATE):
        return own_file, checkpoint.path(_TEMPLATE)
    name = _SETTINGS if settings.get("chat_template") else _PROCESSOR_TEMPLATE
    found = (settings if name == _SETTINGS else checkpoint.settings(name)).get("chat_template")
    with naming(checkpoint.path(name)):
        return _default_template(found or ""), checkpoint.path(name)


def _default_template(value: object) -> str:
    """It may be one of several."""
    if isinstance(value, str):
        return value
    for each in value if isinstance(value, list) else ():
        match each:
            case {"name": "default", "template": str(template)}:
                return template
    raise FormatError("`chat_template` must be a text, or a list in which one has the name `default`")


class ChatTemplate:
    """In jinja2's sandbox, with the settings and the functions that transformers gives a template."""

    def __init__(self, source: str, tokens: dict[str, str], path: Path) -> None:
        self.path, self.tokens = path, tokens
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        jinja.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        jinja.globals |= {"raise_exception": _decline, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self.tree, self._template = jinja.parse(source), jinja.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise FormatError(f"its chat template is not valid Jinja: {error}") from error

    def render(self, chat: Chat) -> str | None:
        """Up to the start of a reply. None if the template declines such a chat, as some do a system message."""
        try:
            return self._template.render(
                messages=chat, tools=None, documents=None, add_generation_prompt=True, **self.tokens
            )
        except _Declined:
            return None
        except Exception as error:  # a template is a program, and can raise anything
            raise FormatError(f"{self.path}: its chat template fails in jinja2: {error}") from error


class _Declined(Exception):
    pass


def _decline(message: str) -> NoReturn:
    raise _Declined(message)


class _Generation(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (as jinja2 declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
