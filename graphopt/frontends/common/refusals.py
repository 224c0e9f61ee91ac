"""Say why a model cannot be converted, and what can be done about it."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphopt.errors import UnsupportedError, option
from graphopt.text import some_names

_REASONS_SHOWN = 6
_OUTPUTS_SHOWN = 8


class Refused(NamedTuple):
    kind: str  # the op
    name: str
    reason: str


class NotConvertible(UnsupportedError):
    reasons: Sequence[str] = ()  # all of them, where the message has only the first few
    advice = ""


def not_convertible(refused: Iterable[Refused], ends: Sequence[str], hint: str = "") -> NotConvertible:
    """`ends` are the tensors up to which the model does convert. `hint` comes before the advice."""
    names: dict[tuple[str, str], list[str]] = {}
    for kind, name, reason in dict.fromkeys(refused):
        names.setdefault((kind, reason), []).append(name)
    reasons = [f"{kind} {some_names(nodes, 1)}: {reason}" for (kind, reason), nodes in names.items()]
    if any(word in kind for kind, _ in names for word in ("Quantize", "QLinear", "Integer", "NBits")):
        advice = f"Convert the float model that it was quantized from, with {option('bits')} or {option('int8')}"
    elif all("noise" in reason for _, reason in names):
        advice = "Export the model with its noise as an input"
    elif not ends and all("int32" in reason for _, reason in names):
        advice = "Change that in the model, and export it again"
    elif 0 < len(ends) <= _OUTPUTS_SHOWN:
        advice = f"To convert all that comes before, pass {option('outputs')} {shlex.join(ends)}"
    else:
        advice = f"Export it without those ops, or name earlier tensors with {option('outputs')}"
    advice = hint + advice
    shown = reasons[:_REASONS_SHOWN]
    if len(shown) < len(reasons):
        shown.append(f"and {len(reasons) - len(shown):,} more reasons, which `graphopt inspect` lists")
    error = NotConvertible(f"cannot be converted faithfully: {'; '.join(shown)}. {advice}")
    error.reasons, error.advice = reasons, advice
    return error
