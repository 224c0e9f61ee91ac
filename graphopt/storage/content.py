"""Find the payloads that hold equal bytes, reading as little as possible."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from graphopt.storage.payload import Payload

_SAMPLE = 64


def sample(payload: Payload) -> Hashable:
    """Cheap to read, and the same for equal payloads. For small ones it settles the matter."""
    if payload.nbytes <= 64 * _SAMPLE:
        return payload.digest()
    last = payload.nbytes - _SAMPLE
    return b"".join(payload.slice(start, _SAMPLE).read() for start in (0, last // 2, last))


def _split(group: list[Payload], key: Callable[[Payload], Hashable]) -> Iterable[list[Payload]]:
    if len(group) == 1:
        return [group]
    parts: defaultdict[Hashable, list[Payload]] = defaultdict(list)
    for payload in group:
        parts[key(payload)].append(payload)
    return parts.values()


def content_numbers(payloads: Iterable[Payload]) -> dict[Hashable, int]:
    """Map each payload's `origin` to a number that it shares with exactly the payloads of equal bytes.

    Only payloads that agree in size and in three small samples are read whole.
    """
    distinct = list({payload.origin: payload for payload in payloads}.values())
    groups = [distinct] if distinct else []
    for key in (lambda payload: payload.nbytes, sample, Payload.digest):
        groups = [part for group in groups for part in _split(group, key)]
    return {payload.origin: number for number, group in enumerate(groups) for payload in group}
