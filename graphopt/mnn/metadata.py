"""What a model says of itself: its business code, its version, and pairs of texts that a Module hands to the app."""

from collections.abc import Collection, Mapping

from graphopt.errors import OptionError, option
from graphopt.mnn.tables import Attribute, Extra, ExtraInfo, Net
from graphopt.mnn.version import NEWEST
from graphopt.storage.payload import Memory
from graphopt.wire.flatbuf.reader import read
from graphopt.wire.flatbuf.writer import to_bytes

FINGERPRINT_KEY = "graphopt.weights"


def read_metadata(net: Net) -> Extra | None:
    """The nested flatbuffer in `extraInfo`. Raises FormatError or LimitError if that holds something else."""
    return read(Extra, net.extraInfo.buffer.read()) if net.extraInfo and net.extraInfo.buffer else None


def metadata_of(net: Net) -> dict[str, str]:
    extra = read_metadata(net) or Extra()
    return {entry.key: entry.s for entry in extra.attr or () if entry.key and entry.s is not None}


def normalization_keys(name: str) -> tuple[str, str]:
    """Those that give the mean and the std of an input, each as numbers with commas."""
    return f"{name}.mean", f"{name}.std"


def remove_metadata(net: Net, keys: Collection[str]) -> None:
    if net.extraInfo and (extra := read_metadata(net)):
        extra.attr = [entry for entry in extra.attr or () if entry.key not in keys]
        net.extraInfo.buffer = Memory(to_bytes(extra))


def label(net: Net, biz_code: str | None, metadata: Mapping[str, str]) -> None:
    """Add to what it says. A model without a version gets that of the format which we write."""
    for key, text in metadata.items():
        if not (key and isinstance(key, str) and isinstance(text, str)) or key == FINGERPRINT_KEY:
            raise OptionError(
                f"{option('metadata')} cannot take the key {key!r}: it is empty or reserved, or its value is not text"
            )
    net.bizCode = net.bizCode if biz_code is None else biz_code
    info = net.extraInfo = net.extraInfo or ExtraInfo()
    info.version = info.version or str(NEWEST)
    if metadata:
        extra = read_metadata(net) or Extra()
        entries = {entry.key or "": entry for entry in extra.attr or ()}
        entries |= {key: Attribute(key=key, s=text) for key, text in metadata.items()}
        extra.attr = [entries[key] for key in sorted(entries)]
        info.buffer = Memory(to_bytes(extra))
