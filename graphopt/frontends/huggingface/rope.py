"""Rotary position embeddings: the frequencies that `config.json` asks for, and their angles in a graph."""

import math
from dataclasses import dataclass

import numpy as np

from graphopt.errors import FormatError, UnsupportedError
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import concat, gather
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import reduce, to_float, to_int
from graphopt.mnn.values import Array

_FINE_POSITIONS, _LEAST_POSITIONS = 512, 1 << 17
_ORIGINAL = "original_max_position_embeddings"
# Any other key may change the angles in some way of its own.
_KEYS = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}

Angles = tuple[Tensor, Tensor]  # cosines and sines, [1, tokens, 1, the number of channels that turn]


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array  # in radians for each position; each turns two channels of a head
    positions: int
    amplitude: float = 1.0
    late: tuple[int, Array] | None = None  # the frequencies of a text that is longer than this many tokens

    def angles(self, positions: Tensor) -> Angles:
        """Float16 cannot hold an angle of thousands of radians. So each is the sum of a coarse and a fine one."""
        count = -(-max(self.positions, _LEAST_POSITIONS) // _FINE_POSITIONS)
        coarse = positions / _FINE_POSITIONS
        fine = positions - coarse * _FINE_POSITIONS
        coarse_table = np.outer(np.arange(count) * _FINE_POSITIONS, self.frequencies)
        fine_table = np.outer(np.arange(_FINE_POSITIONS), self.frequencies)
        if self.late:
            switch, late = self.late
            # Attention sees only differences of angles, so a constant phase changes nothing in a long text. This one
            # makes both sets agree at the switch, where the cache of a growing text still holds keys of the first.
            phase = switch * (self.frequencies - late)
            coarse_table = np.vstack([coarse_table, np.outer(np.arange(count) * _FINE_POSITIONS, late) + phase])
            fine_table = np.vstack([fine_table, np.outer(np.arange(_FINE_POSITIONS), late)])
            is_late = to_int(reduce("MAXIMUM", to_float(positions >= switch), [1]))
            coarse, fine = coarse + is_late * count, fine + is_late * _FINE_POSITIONS

        def looked_up(steps: Tensor, table: Array, amplitude: float) -> list[Tensor]:
            return [gather(constant(amplitude * wave(table[:, None])), steps, 0) for wave in (np.cos, np.sin)]

        cos_a, sin_a = looked_up(coarse, coarse_table, self.amplitude)
        cos_b, sin_b = looked_up(fine, fine_table, 1)
        cos, sin = cos_a * cos_b - sin_a * sin_b, sin_a * cos_b + cos_a * sin_b
        return concat([cos, cos], 3), concat([sin, sin], 3)


def rope_settings(config: Settings) -> Settings:
    """In one place, as transformers 5 has them. Older files spread them over several keys."""
    rope = config.part("rope_scaling") or config.part("rope_parameters")
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return Settings(outer | rope | ({_ORIGINAL: config[_ORIGINAL]} if config.get(_ORIGINAL) else {}))


def rope_type(rope: Settings) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def rope_of(rope: Settings, head_size: int, positions: int) -> Rope:
    width = int(head_size * rope.number("partial_rotary_factor", 1))
    if width % 2 or not 0 < width <= head_size:
        raise FormatError(f"RoPE must turn an even number of a head's {head_size} channels, not {width}")
    plain = np.asarray(rope.number("rope_theta", 10000) ** -(np.arange(0, width, 2) / width))
    match rope_type(rope):
        case "default":
            found = Rope(plain, positions)
        case "linear":
            found = Rope(plain / rope.number("factor"), positions)
        case "llama3":
            found = _llama3(rope, plain, positions)
        case "yarn":
            found = _yarn(rope, plain, positions)
        case "longrope":
            found = _longrope(rope, plain, positions)
        case other:
            raise UnsupportedError(
                f"its RoPE scaling is of the type {other!r:.80}, and graphopt has linear, llama3, yarn and longrope"
            )
    rope.refuse_other_values(dict.fromkeys(sorted(rope.keys() - _KEYS), ()))
    return found


def _slowed(plain: Array, kept: Array, factor: float) -> Array:
    """Fast waves are kept, slow ones are slowed by the factor, and those between are mixed."""
    return np.asarray(plain * (kept + (1 - kept) / factor))


def _llama3(rope: Settings, plain: Array, positions: int) -> Rope:
    turns = rope.number(_ORIGINAL, positions) * plain / (2 * math.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return Rope(_slowed(plain, kept, rope.number("factor")), positions)


def _yarn(rope: Settings, plain: Array, positions: int) -> Rope:
    original, base = rope.size(_ORIGINAL, positions), rope.number("rope_theta", 10000)
    factor = rope.number("factor", positions / original)
    if base <= 1:
        raise FormatError(f"`rope_theta` must be above 1, not {base}")

    def wave_that_turns(times: float) -> float:
        """Within the original length."""
        return len(plain) * math.log(original / (2 * math.pi * times), base)

    def gain(strength: float = 1) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = wave_that_turns(rope.number("beta_fast", 32)), wave_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = 1 - np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    has_ratio = rope.get("mscale") and rope.get("mscale_all_dim")
    amplitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")) if has_ratio else gain()
    reach = max(positions, int(min(original * factor, 2**24)))
    return Rope(_slowed(plain, kept, factor), reach, rope.number("attention_factor", amplitude))


def _longrope(rope: Settings, plain: Array, positions: int) -> Rope:
    if (original := rope.size(_ORIGINAL, positions)) == 1:
        raise FormatError(f"`{_ORIGINAL}` must be above 1")
    short, long = (plain / rope.numbers(f"{name}_factor", len(plain)) for name in ("short", "long"))
    amplitude = math.sqrt(1 + math.log(max(rope.number("factor", positions / original), 1), original))
    late = None if np.array_equal(short, long) else (original, long)
    return Rope(short, positions, rope.number("attention_factor", amplitude), late)
