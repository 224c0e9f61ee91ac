"""A checkpoint's generation settings, as those of the engine's sampler that do what transformers does."""

import math
from collections.abc import Mapping
from typing import Any

from graphopt.errors import FormatError, UnsupportedError

_TOP_K = 50  # of transformers, where a checkpoint names none
_MOST_PENALTY = 10  # the engine's
# Settings that the engine lacks, with the value that does nothing. Its own `min_p` is a fixed chance, where
# that of transformers is a share of the best token's.
_LACKED_WHEN_SAMPLING = {"min_p": 0, "top_h": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_LACKED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def sampler_of(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Keys for `config.json`. The steps are listed in full, because the engine's own list cuts more than is asked."""
    if generation.get("do_sample") not in (None, True, False):
        raise FormatError(f"`do_sample` must be true or false, not {generation['do_sample']!r}")
    temperature = _number(generation, "temperature", 1.0) if generation.get("do_sample") else 0
    for key, harmless in (_LACKED | (_LACKED_WHEN_SAMPLING if temperature else {})).items():
        if generation.get(key) not in (None, harmless):
            raise UnsupportedError(
                f"the engine cannot apply `{key}` as transformers does; remove that key to convert without it"
            )

    steps, settings = list[str](), dict[str, Any]()
    if (penalty := _number(generation, "repetition_penalty", 1.0)) != 1:
        if not 1 < penalty <= _MOST_PENALTY:
            raise UnsupportedError(f"the engine takes a `repetition_penalty` from 1 to {_MOST_PENALTY}, not {penalty}")
        steps.append("penalty")
        settings["repetition_penalty"] = penalty
    if banned := token_ids(generation, "suppress_tokens"):
        settings["banned_tokens"] = banned
    if temperature:
        if (top_k := generation.get("top_k")) not in (0, -1):  # which both stand for all tokens
            steps.append("topK")
            settings["top_k"] = _TOP_K if top_k is None else math.ceil(_number(generation, "top_k", _TOP_K))
        for key, step, name in (("top_p", "topP", "top_p"), ("typical_p", "typical", "typical")):
            if (share := _number(generation, key, 1.0)) < 1:
                steps.append(step)
                settings[name] = share
        settings["temperature"] = temperature
    if settings:
        settings["mixed_samplers"] = [*steps, "temperature" if temperature else "greedy"]
    settings = {"sampler_type": "mixed" if settings else "greedy", **settings}
    if longest := _number(generation, "max_new_tokens", 0):
        settings["max_new_tokens"] = math.ceil(longest)
    return settings


def token_ids(settings: Mapping[str, Any], key: str) -> list[int]:
    """Of a key that holds one, several or none."""
    value = settings.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(number) is int and number >= 0 for number in ids):
        raise FormatError(f"`{key}` must be a token id or a list of them, not {str(value)[:80]}")
    return ids


def _number(settings: Mapping[str, Any], key: str, default: float) -> float:
    value = default if settings.get(key) is None else settings[key]
    if type(value) not in (int, float) or not 0 <= value < 2**31:
        raise FormatError(f"`{key}` must be a number of 0 or more, not {value!r:.80}")
    return float(value)
