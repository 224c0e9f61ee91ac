"""The token ids that a language model is calibrated and measured on."""

import tomllib
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from typing import Literal, NamedTuple

from graphopt.llm.engine import WINDOW, Engine
from graphopt.llm.texts import Text, read_texts

MOST_TOKENS = 1 << 14  # of the user's text
_HELD_OUT_TOKENS, _PROBE_TOKENS = 1 << 10, 1 << 8

Ids = list[int]


class Samples(NamedTuple):
    calibration: list[Ids]  # that the weights are rounded for
    probes: list[Ids]  # on which a search ranks the layers
    held_out: list[Ids]  # on which results are measured
    are_measured_on_given_text: bool = False


def default_texts(use: Literal["calibration", "probes", "held_out"]) -> list[Text]:
    pieces = tomllib.loads(files("graphopt.llm").joinpath("default_text.toml").read_text("utf-8"))[use]
    return [
        piece.get("text")
        or [{"role": role, "content": content} for role, content in zip(cycle(["user", "assistant"]), piece["chat"])]
        for piece in pieces
    ]


def default_ids(engine: Engine, use: Literal["calibration", "probes", "held_out"]) -> list[Ids]:
    return engine.windows(default_texts(use), MOST_TOKENS)


def default_samples(engine: Engine) -> Samples:
    probes = [ids[: _PROBE_TOKENS * 2 // 3] for ids in default_ids(engine, "probes")]
    return Samples(default_ids(engine, "calibration"), probes, default_ids(engine, "held_out"))


def samples_of(engine: Engine, text: Path) -> Samples:
    """A text that is too short to spare some is all used to calibrate. The default text then serves for the rest."""
    windows = engine.windows(read_texts(text), MOST_TOKENS + _HELD_OUT_TOKENS + WINDOW)
    # Every fourth is a candidate, in an order that reaches all over the text. What it repeats cannot be held out.
    spare = [ids for start in (3, 11, 7, 15) for ids in windows[start::16] if windows.count(ids) == 1]
    held_out = _taken(spare, _HELD_OUT_TOKENS, WINDOW // 2)
    probes = _taken(spare[len(held_out) :], _PROBE_TOKENS, _PROBE_TOKENS // 2)
    if not probes:
        return default_samples(engine)._replace(calibration=windows)
    set_aside = spare[: len(held_out) + len(probes)]
    return Samples([ids for ids in windows if ids not in set_aside], probes, held_out, True)


def _taken(windows: list[Ids], tokens: int, length: int) -> list[Ids]:
    """The starts of as many windows as make up that many tokens, or none if they fall short."""
    taken: list[Ids] = []
    for ids in windows:
        taken.append(ids[:length])
        if tokens_in(taken) >= tokens:
            return taken
    return []


def tokens_in(samples: list[Ids]) -> int:
    return sum(map(len, samples))
