"""Text to calibrate and to verify on."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path

from graphopt.errors import FormatError, LimitError, OptionError, file_errors, path_of

SELF = "self"
_SUFFIXES = ".txt", ".md", ".jsonl"
_MOST_BYTES = 64 << 20  # of a file; only the start of a larger one is read
_ROLES = {"human": "user", "gpt": "assistant"}

Chat = list[dict[str, str]]
Text = str | Chat


def is_text(samples: object) -> bool:
    """For a language model, whatever path does not hold arrays."""
    if not isinstance(samples, str | os.PathLike):
        return False
    path = path_of(samples, "the path of the text")
    return path.suffix.lower() not in (".npz", ".npy") and not (path.is_dir() and any(path.glob("*.npz")))


def read_texts(path: Path) -> list[Text]:
    """Of a text file, a JSONL file of texts or chats, or a folder of them at any depth."""
    files = [path]
    if path.is_dir():
        inside = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in _SUFFIXES and file.is_file())
        files = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    texts = [
        text for file in files for text in _texts_in(file) if text and not (isinstance(text, str) and text.isspace())
    ]
    if not texts:
        raise OptionError(f"{path} holds no text; give a file, or a folder of {', '.join(_SUFFIXES)} files")
    return texts


def _texts_in(path: Path) -> Iterator[Text]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    try:
        with file_errors("read", path), path.open("rb") as file:
            text = decoder.decode(file.read(_MOST_BYTES))
            if is_whole := not file.read(1):
                text += decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not text in UTF-8: {error}") from error
    if "\0" in text:
        raise FormatError(f"{path} is not text in UTF-8: it holds null bytes, as UTF-16 does")
    if path.suffix.lower() not in (".jsonl", ".json"):
        yield text
        return
    lines = text.split("\n")
    if not is_whole:
        lines.pop()  # it is cut short
        if not lines:
            raise LimitError(
                f"line 1 of {path} is over {_MOST_BYTES >> 20} MiB long; put one text or chat on each line"
            )
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _record(line, f"line {number} of {path}")


def _record(line: str, where: str) -> Text:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{where} is not JSON: {error}; each line must hold one whole text or chat") from error
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case list(messages) | {"messages": list(messages)} | {"conversations": list(messages)}:
            return [_message(message, where) for message in messages]
    raise FormatError(f'{where} must be a text, {{"text": ...}} or {{"messages": [...]}}')


def _message(message: object, where: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)} | {"from": str(role), "value": str(content)}:
            role = role.strip().lower()  # templates compare it exactly
            return {"role": _ROLES.get(role, role), "content": content}
    raise FormatError(f'{where} has a message that is not like {{"role": "user", "content": "..."}}')
