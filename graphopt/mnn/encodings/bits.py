"""Streams of small integers, most significant bit first and with no padding between them."""

import numpy as np
from numpy.typing import NDArray


def unpack(data: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` values of `bits` bits each."""
    if bits == 8:
        return data[:count]
    if 8 % bits == 0:
        values = np.empty((data.size, 8 // bits), np.uint8)
        for place in range(8 // bits):
            values[:, place] = (data >> (8 - bits * (place + 1))) & ((1 << bits) - 1)
        return values.ravel()[:count]
    # Eight values fill `bits` bytes exactly, and fit one 64-bit word.
    groups = -(-count // 8)
    padded = np.zeros(groups * bits, np.uint8)
    padded[: data.size] = data[: padded.size]
    wide = np.zeros((groups, 8), np.uint8)
    wide[:, 8 - bits :] = padded.reshape(groups, bits)
    words = wide.view(">u8").astype(np.uint64).ravel()
    values = np.empty((groups, 8), np.uint8)
    for place in range(8):
        values[:, place] = (words >> np.uint64(bits * (7 - place))) & np.uint64((1 << bits) - 1)
    return values.ravel()[:count]


def pack(values: NDArray[np.uint8], bits: int) -> bytes:
    """The inverse of `unpack`. A last byte that is not full is padded with zeros."""
    if bits == 8:
        return values.tobytes()
    nbytes = (values.size * bits + 7) // 8
    padded = np.pad(values.ravel(), (0, -values.size % 8)) if values.size % 8 else np.ascontiguousarray(values).ravel()
    # Join neighbors three times over: bytes into 16-bit words, those into 32, those into 64.
    words = padded.view("<u2")
    words = (words & 0xFF) << bits | words >> 8
    if bits == 4:
        return bytes(words.astype(np.uint8)[:nbytes])
    doubles = words.astype("<u2", copy=False).view("<u4")
    doubles = (doubles & 0xFFFF) << (2 * bits) | doubles >> 16
    quads = doubles.astype("<u4", copy=False).view("<u8")
    quads = (quads & np.uint64(0xFFFFFFFF)) << np.uint64(4 * bits) | quads >> np.uint64(32)
    return bytes(quads.astype(">u8").view(np.uint8).reshape(-1, 8)[:, 8 - bits :].ravel()[:nbytes])
