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

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_WORD_LIMIT = "max_input_chars_per_word"
_FLAGS = "special", "normalized", "lstrip", "rstrip", "single_word"


class Original:
    """`tokens` are the named ones, such as `bos_token`, and `model` is that part of `tokenizer.json`."""

    def __init__(self, checkpoint: ModelFolder, source: dict[str, Any] | None = None) -> None:
        """`source` stands in for the file."""
        self.path = checkpoint.path("tokenizer.json")
        source = source or read_json(self.path)
        with naming(self.path):
            self.tokenizer = _loaded(source)
        self.model: dict[str, Any] = source["model"]

        self.tokens: dict[str, str] = {}
        for name in ("special_tokens_map.json", _SETTINGS):
            settings = checkpoint.settings(name)
            with naming(checkpoint.path(name)):
                self.tokens |= {key: _content(settings[key], key) for key in _TOKEN_NAMES if settings.get(key)}
        with naming(checkpoint.path(_SETTINGS)):
            self._add_tokens(settings.get("added_tokens_decoder") or {})
        own_file = checkpoint.text(_TEMPLATE)
        path = checkpoint.path(_TEMPLATE if own_file else _SETTINGS)
        with naming(path):
            template = own_file or _default_template(settings.get("chat_template") or "")
            self.template = ChatTemplate(template, self.tokens, path) if template else None

    def _add_tokens(self, listed: object) -> None:
        """Those that only the settings list, as transformers does."""
        if not isinstance(listed, dict) or not all(str(number).isdecimal() for number in listed):
            raise FormatError("`added_tokens_decoder` must map ids to tokens")
        known = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        for number in sorted(listed, key=int):
            token = listed[number]
            if (content := _content(token, "added_tokens_decoder")) not in known:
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
