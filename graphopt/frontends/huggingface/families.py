"""The architectures that can be converted, and what a checkpoint's `config.json` says of its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from graphopt.errors import FormatError, UnsupportedError
from graphopt.mnn.values import Array

_QKV = "q_proj", "k_proj", "v_proj"


class Family(NamedTuple):
    """How a decoder differs from the plainest Llama. Its tensors must have Llama's names."""

    architecture: str
    biases: tuple[str, ...] = ()  # the layers that always have one
    norms_each_head: bool = False  # of the queries and the keys
    head_size: int | None = None  # unless `head_dim` says; else the heads share the hidden size


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM", biases=_QKV),
    "qwen3": Family("Qwen3ForCausalLM", norms_each_head=True, head_size=128),
}
# Settings that would change the result, with the values that do not.
_MUST_BE: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": (),
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    vocabulary: int
    hidden: int
    intermediate: int
    blocks: int
    heads: int
    key_heads: int
    head_size: int
    positions: int
    epsilon: float
    frequencies: Array  # of RoPE, in radians for each position
    biases: frozenset[str]
    is_tied: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        family = _family_of(config)

        def size(key: str, default: int | None = None) -> int:
            value = default if config.get(key) is None else config[key]
            if type(value) is not int or not 0 < value < 2**24:
                raise FormatError(f"`{key}` must be a whole number above 0, not {value!r}")
            return value

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        key_heads, head_size = size("num_key_value_heads", heads), size("head_dim", family.head_size or hidden // heads)
        if heads % key_heads or head_size % 2:
            raise FormatError("`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even")
        biases = set(family.biases)
        biases |= {*_QKV, "o_proj"} if config.get("attention_bias") and not family.biases else set()
        biases |= {"gate_proj", "up_proj", "down_proj"} if config.get("mlp_bias") else set()
        return cls(
            model_type=config["model_type"],
            family=family,
            vocabulary=size("vocab_size"),
            hidden=hidden,
            intermediate=size("intermediate_size"),
            blocks=size("num_hidden_layers"),
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            positions=size("max_position_embeddings", 32768),
            epsilon=_number(config, "rms_norm_eps", 1e-6),
            frequencies=_frequencies(config, head_size),
            biases=frozenset(biases),
            is_tied=bool(config.get("tie_word_embeddings")),
        )


def _family_of(config: Mapping[str, Any]) -> Family:
    kind, names = config.get("model_type"), config.get("architectures")
    family = FAMILIES.get(str(kind))
    if family is None or names not in (None, [family.architecture]):
        known = ", ".join(each.architecture for each in FAMILIES.values())
        raise UnsupportedError(f"its architecture is {names or ''} of the type {kind!r}, and graphopt converts {known}")
    _refuse_other_values(config)
    if not isinstance(layers := config.get("layer_types") or [], list) or set(map(str, layers)) - {"full_attention"}:
        raise UnsupportedError("its `layer_types` are not all full_attention, which is not supported")
    return family


def _refuse_other_values(settings: Mapping[str, Any]) -> None:
    for key, harmless in _MUST_BE.items():
        if settings.get(key) not in (None, *harmless):
            raise UnsupportedError(f"its `{key}` is {str(settings[key])[:80]}, which is not supported")


def _number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = settings.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise FormatError(f"`{key}` must be a number above 0, not {value!r}")
    return value


def _frequencies(config: Mapping[str, Any], head_size: int) -> Array:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # as transformers 5 calls it
    if not isinstance(rope := config.get(key) or {}, dict):
        raise FormatError(f"`{key}` must be an object")
    _refuse_other_values(rope)
    base = _number({**config, **rope}, "rope_theta", 10000)
    plain = np.asarray(float(base) ** -(np.arange(0, head_size, 2) / head_size))
    match rope.get("rope_type", rope.get("type", "default")):
        case "default" if "mrope_section" not in rope:
            return plain
        case "linear":
            return plain / _number(rope, "factor")
        case "llama3":  # slow waves are slowed further, fast ones are kept, and those between are mixed
            low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
            turns = _number(rope, "original_max_position_embeddings") * plain / (2 * math.pi)
            kept = np.interp(turns, [low, high], [0, 1])
            return np.asarray(plain * (kept + (1 - kept) / _number(rope, "factor")))
        case other:
            raise UnsupportedError(f"its `{key}` is of the type {other!r}, and only llama3 and linear are supported")
