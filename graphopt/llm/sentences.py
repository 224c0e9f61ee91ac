"""The texts that an embedding model is calibrated and measured on. Each line is one."""

import tomllib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from graphopt.llm.samples import default_texts
from graphopt.llm.texts import Text, read_texts

_MOST_LINES, _MOST_CHARACTERS = 256, 2048  # of the user's
_FEWEST_TO_SPLIT, _MOST_HELD_OUT = 24, 48


class Sentences(NamedTuple):
    calibration: list[str]
    held_out: list[str]
    are_measured_on_given_text: bool = False


def default_sentences(use: Literal["calibration", "held_out"]) -> list[str]:
    short = tomllib.loads(files("graphopt.llm").joinpath("sentences.toml").read_text("utf-8"))[use]
    return _shuffled([*short, *_lines_of(default_texts(use))])


def sentences_in(path: Path) -> list[str]:
    """From all over the file or the folder."""
    return [line[:_MOST_CHARACTERS] for line in _shuffled(_lines_of(read_texts(path)))[:_MOST_LINES]]


def sentences_for(path: Path | None) -> Sentences:
    """A text that is too short to spare some lines is all used to calibrate."""
    given = default_sentences("calibration") if path is None else sentences_in(path)
    if path is None or len(given) < _FEWEST_TO_SPLIT:
        return Sentences(given, default_sentences("held_out"))
    held_out = min(len(given) // 3, _MOST_HELD_OUT)
    return Sentences(given[held_out:], given[:held_out], are_measured_on_given_text=True)


def _lines_of(texts: Iterable[Text]) -> list[str]:
    whole = (text if isinstance(text, str) else "\n".join(each["content"] for each in text) for text in texts)
    return list(dict.fromkeys(line for text in whole for line in text.split("\n") if line.strip()))


def _shuffled(lines: list[str]) -> list[str]:
    return [lines[at] for at in np.random.default_rng(0).permutation(len(lines))]
