"""The map of an import: where the values of some tensors come from. See docs/reference/weights.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphopt.errors import FormatError, OptionError, UnsupportedError, file_errors, naming
from graphopt.mnn.values import Array
from graphopt.storage.elements import MAX_AXES
from graphopt.weights.model_weights import as_numbers
from graphopt.weights.tensors import parse_json

VERSION = 1
_EXAMPLE = '{"version": 1, "tensors": {"NAME IN THE MODEL": "NAME IN THE SOURCE"}}'


@dataclass(frozen=True)
class MapEntry:
    """Each source is reshaped and then transposed; the results are joined. Or else there are literal `values`."""

    sources: list[str] = field(default_factory=list)
    reshape: list[int] | None = None
    transpose: list[int] | bool = False  # True reverses the axes
    values: Array | None = None


ImportMap = dict[str, MapEntry | None]  # None leaves the tensor as it is


def read_map(path: Path) -> ImportMap:
    with file_errors("read", path):
        data = path.read_bytes()
    with naming(path):
        match root := parse_json(data, "it"):
            case {"version": int(version)} if version > VERSION:
                raise UnsupportedError(f"it has version {version}, and this graphopt reads version {VERSION}; upgrade")
            case {"version": version} if version != VERSION:
                raise FormatError(f"its version must be the number {VERSION}, not {version!r}")
            case {"tensors": dict(entries)} if root.keys() <= {"version", "tensors"}:
                return map_of(entries)
        raise FormatError(f"it is not a map, which looks like {_EXAMPLE}")


def map_of(entries: Mapping[str, Any]) -> ImportMap:
    if not all(isinstance(target, str) for target in entries):
        raise OptionError("each key of the map must be the name of a tensor")
    return {target: None if entry is None else _entry(target, entry) for target, entry in entries.items()}


def _entry(target: str, entry: Any) -> MapEntry:
    def fault(problem: str) -> FormatError:
        return FormatError(f"the map's entry for '{target}' {problem}")

    entry = entry if isinstance(entry, Mapping) else {"from": entry}
    if unknown := entry.keys() - {"from", "reshape", "transpose", "values"}:
        raise fault(f"has the key '{min(unknown, key=str)}'; the keys are from, reshape, transpose and values")
    if "values" in entry:
        if len(entry) > 1:
            raise fault("has literal values, so it can have no other key")
        return MapEntry(values=as_numbers(entry["values"], f"the map's values for '{target}'"))
    sources = [entry["from"]] if isinstance(entry.get("from"), str) else entry.get("from")
    if not _is_list_of(str, sources) or not sources:
        raise fault('needs a name in quotes, a list of names, or {"values": ...}')
    reshape, transpose = entry.get("reshape"), entry.get("transpose", False)
    if reshape is not None and (
        not _is_list_of(int, reshape)
        or len(reshape) > MAX_AXES
        or [size for size in reshape if size < 1] not in ([], [-1])
    ):
        raise fault("needs a list of sizes for reshape, of which one may be -1")
    if not isinstance(transpose, bool) and not _is_list_of(int, transpose):
        raise fault("needs true or a list of axes for transpose")
    return MapEntry(list(sources), reshape, transpose)


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is kind for item in value)
