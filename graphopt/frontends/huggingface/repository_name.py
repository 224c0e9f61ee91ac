"""Tell OWNER/NAME on the Hugging Face hub from a path. A mistyped path must not be sent there: it may be private."""

import os
import re
from difflib import get_close_matches

from graphopt.errors import FileError

_SCHEME = "hf://"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")  # and not a number, as in Qwen2.5-0.5B or Mistral-7B-v0.3
_USUAL_FOLDERS = re.compile(
    r"(adapter|artifact|asset|build|cache|checkpoint|ckpt|data|dist|download|experiment|export|fixture|home|input"
    r"|log|lora|model|out|output|result|run|saved?|src|temp|test|tmp|weight|work)s?([_-]?\d+|_\w+)?",
    re.IGNORECASE,
)


def has_form_of_name(given: object) -> bool:
    """Only a `str` can: a Path is always a path. What exists here is one too."""
    if not isinstance(given, str) or os.path.lexists(given):
        return False
    return given.startswith(_SCHEME) or bool(_NAME.fullmatch(given) and not _FILE_SUFFIX.search(given))


def repository_of(given: object) -> str | None:
    """None for a path. Raises FileError for what could be either."""
    if not has_form_of_name(given):
        return None
    name = str(given).removeprefix(_SCHEME)
    if not _NAME.fullmatch(name):
        raise FileError(f"cannot download {given}: a model on the hub is {_SCHEME}OWNER/NAME")
    if name == given and (sign := _sign_of_a_path(*name.split("/"))):
        raise FileError(
            f"cannot read {given}: No such file or directory. It was taken for a path, since {sign}; "
            f"if it is a model on the Hugging Face hub, write {_SCHEME}{name}"
        )
    return name


def _sign_of_a_path(first: str, last: str) -> str | None:
    if os.path.lexists(first):
        return f"{first} exists here"
    if _USUAL_FOLDERS.fullmatch(first):
        return f"{first} is a usual name for a folder"
    for near in get_close_matches(first, os.listdir() if os.access(".", os.R_OK) else []):
        if os.path.lexists(os.path.join(near, last)):
            return f"{near}/{last} exists here"
    return None
