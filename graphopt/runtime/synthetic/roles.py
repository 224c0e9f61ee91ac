"""What an input is for. A model does not say, so this goes by its type, its shape and its name."""

import math
import re
from collections.abc import Sequence
from enum import Enum

from graphopt.errors import OptionError
from graphopt.mnn.interface import Port
from graphopt.runtime.preprocessing import ImageInput

# An input this small is more likely settings, such as a speed or an amount of noise, than data.
MOST_SETTINGS = 4
_SMALLEST_SIDE = 8
_SMALLEST_VOCABULARY = 17  # a shorter table holds token types, or speakers
_SHORTEST_WAVEFORM = 4000
_MEL_BANDS = 40, 64, 80, 128

_STATE = {"state", "states", "past", "cache", "cached", "caches", "kv", "h", "c", "hn", "cn", "hx", "cx"}
_SOUND = {"audio", "wav", "wave", "waveform", "waveforms", "speech", "pcm", "signal"}
_SPECTRUM = {"mel", "mels", "fbank", "spec", "spectrogram", "logmel"}
_LENGTH = {"len", "lens", "length", "lengths"}


class Role(Enum):
    """The value is what a report calls it."""

    PICTURE = "pictures"
    TOKENS = "token ids"
    WAVEFORM = "sound"
    SPECTROGRAM = "spectrograms"
    FEATURES = "noise"
    INDEXES = "indexes"
    MASK = "masks"
    PADDING = "masks of padding"  # only running the model tells these from the others
    TOKEN_TYPES = "token types"
    POSITIONS = "positions"
    LENGTH = "lengths"
    STATE = "state"
    SAMPLE_RATE = "sample rate"
    SETTINGS = "settings"
    INTEGERS = "integers"

    @property
    def is_data(self) -> bool:
        """Whether it is what the model works on. The others go with such an input."""
        return self in (Role.PICTURE, Role.TOKENS, Role.WAVEFORM, Role.SPECTROGRAM, Role.FEATURES, Role.INDEXES)


def roles_of(ports: Sequence[Port]) -> dict[str, Role]:
    roles = {port.name: _role_of(port) for port in ports}
    if Role.SAMPLE_RATE in roles.values():
        for port in ports:
            if roles[port.name] == Role.FEATURES and len(port.dims or ()) <= 2:
                roles[port.name] = Role.WAVEFORM
    if not any(role.is_data for role in roles.values()):  # so the names misled, and nothing would vary
        roles |= {port.name: Role.FEATURES for port in ports if port.dtype == "float32"}
    return roles


def mel_axis(dims: Sequence[int]) -> int:
    """Which of the last two axes of a spectrogram holds the bands."""
    return -1 if dims[-1] in _MEL_BANDS or dims[-2] <= 0 or 0 < dims[-1] < dims[-2] else -2


def _role_of(port: Port) -> Role:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", port.name).lower()))
    is_small = not port.is_open and math.prod(port.dims or ()) <= MOST_SETTINGS
    if is_small and ("sr" in words or ("rate" in words and words & {"sample", "sampling"})):
        return Role.SAMPLE_RATE
    if port.dtype == "int32":
        return _integer_role(port, words)
    if port.dtype != "float32":
        return Role.PICTURE if _is_picture(port) else Role.FEATURES
    return Role.SETTINGS if is_small else _float_role(port, words)


def _integer_role(port: Port, words: set[str]) -> Role:
    if words & {"position", "positions", "pos"} and port.dims:
        return Role.POSITIONS
    if port.table_rows:
        if words & {"type", "types", "segment", "segments"}:
            return Role.TOKEN_TYPES
        return Role.TOKENS if port.table_rows >= _SMALLEST_VOCABULARY and port.dims else Role.INDEXES
    if words & _LENGTH and len(port.dims or ()) <= 1:
        return Role.LENGTH
    if "mask" in words:
        return Role.MASK
    return Role.PICTURE if len(port.dims or ()) == 4 and _is_picture(port) else Role.INTEGERS


def _float_role(port: Port, words: set[str]) -> Role:
    dims = port.dims or ()
    if "mask" in words and (words & {"attention", "attn"} or not _is_picture(port)):
        return Role.MASK
    if words & _STATE and "hidden" not in words:
        return Role.STATE
    if len(dims) >= 2 and words & _SPECTRUM:
        return Role.SPECTROGRAM
    if len(dims) == 3 and (80 in dims[1:] or (words & _SOUND and set(dims[1:]) & set(_MEL_BANDS))):
        return Role.SPECTROGRAM
    if _is_picture(port):
        return Role.PICTURE
    is_one_row = 1 <= len(dims) <= 3 and all(size <= 2 for size in dims[:-1])
    if is_one_row and (words & _SOUND or {"input", "values"} <= words or dims[-1] >= _SHORTEST_WAVEFORM):
        return Role.WAVEFORM
    return Role.FEATURES


def _is_picture(port: Port) -> bool:
    try:
        image = ImageInput.of(port)
    except OptionError:
        return False
    if not image.leading and (port.dims or ()).count(3) != 1:  # more likely a batch of sequences
        return False
    return all(side <= 0 or side >= _SMALLEST_SIDE for side in (image.height, image.width))
