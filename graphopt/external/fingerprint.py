"""The weight file's size and hash, kept in the model's metadata. docs/reference/fingerprint.md defines the format."""

import bisect
import json
from contextlib import suppress
from typing import NamedTuple

from graphopt.errors import FormatError, LimitError, UnsupportedError, option
from graphopt.mnn.metadata import FINGERPRINT_KEY as KEY
from graphopt.mnn.metadata import read_metadata
from graphopt.mnn.tables import Attribute, Blob, DataType, Extra, ExtraInfo, Net
from graphopt.storage.journal import is_plain_name
from graphopt.storage.payload import Memory
from graphopt.wire.flatbuf.compare import differences
from graphopt.wire.flatbuf.table import changed, has_unknown, present
from graphopt.wire.flatbuf.writer import to_bytes

VERSION = 1


class Fingerprint(NamedTuple):
    size: int
    xxh3_128: str


def stamped(net: Net, fingerprint: Fingerprint, shared_file: str | None = None) -> ExtraInfo | None:
    """The net's `extraInfo` with the fingerprint added, or None if its metadata is in a form that we can't extend."""
    info = net.extraInfo or ExtraInfo()
    text = json.dumps({"version": VERSION, **fingerprint._asdict()} | ({"file": shared_file} if shared_file else {}))
    attribute = Attribute(key=KEY, s=text, b=net.extraInfo is None)
    if info.buffer:
        # Encoding the same attributes again need not give the same bytes, and `inline` must.
        attribute.tensor = Blob(dims=[info.buffer.nbytes], dataType=DataType.DT_UINT8, uint8s=info.buffer)
    try:
        extra = read_metadata(net) or Extra()
        extra.attr = extra.attr or []
        bisect.insort(extra.attr, attribute, key=lambda other: other.key or "")
        result: ExtraInfo = changed(info, buffer=Memory(to_bytes(extra)))
    except (FormatError, LimitError, UnsupportedError):
        return None
    return result


def take_fingerprint(net: Net) -> str | None:
    """Undo `stamped`, and return the record's text for `parse`."""
    info, extra = net.extraInfo, None
    with suppress(FormatError, LimitError):
        extra = read_metadata(net)
    ours = next((attribute for attribute in extra.attr or () if attribute.key == KEY), None) if extra else None
    if info is None or extra is None or ours is None:
        return None
    extra.attr = [attribute for attribute in extra.attr or () if attribute.key != KEY]
    info.buffer = ours.tensor.uint8s if ours.tensor else None
    original = Extra()
    with suppress(FormatError, LimitError):
        original = read_metadata(net) or original
    if any(differences(changed(original, attr=original.attr or []), extra)):  # another tool has added to it since
        info.buffer = Memory(to_bytes(extra))
    if ours.b and not any(present(info)) and not has_unknown(info):
        net.extraInfo = None
    return ours.s or ""


def shared_file_of(net: Net) -> str | None:
    """Of a model as it is stored: the weight file that it shares with others in its folder."""
    with suppress(FormatError, LimitError, ValueError, KeyError, TypeError, RecursionError):
        for attribute in (read_metadata(net) or Extra()).attr or ():
            if attribute.key == KEY and is_plain_name(name := json.loads(attribute.s or "")["file"]):
                return str(name)
    return None


def parse(text: str) -> Fingerprint:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        record = json.loads(text)
        if record["version"] != VERSION:
            raise UnsupportedError(
                f"its fingerprint has version {record['version']!r}, and this graphopt reads version {VERSION}; "
                f"upgrade graphopt, or pass {option('ignore_fingerprint', True)}"
            )
        if isinstance(record["size"], int) and isinstance(record["xxh3_128"], str):
            return Fingerprint(record["size"], record["xxh3_128"])
    raise FormatError(
        f"its fingerprint is damaged; pass {option('ignore_fingerprint', True)} to use the weights unchecked"
    )
