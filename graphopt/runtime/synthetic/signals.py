"""Sound that is a little like speech, its spectrogram, and features of no known meaning."""

import numpy as np
from numpy.random import Generator

from graphopt.mnn.values import Array

SAMPLE_RATE = 16000
_WINDOW, _HOP = 400, 160  # 25 ms and 10 ms, as nearly all speech models have
_DECADES = 8  # from the loudest of a spectrogram to its floor
# For each kind: the range of the voice's pitch in hertz, the length of a syllable, and the share of hisses.
_VOICES = ((80, 260, 2400, 0.25), (140, 400, 1600, 0.4), (70, 180, 3600, 0.15))


def waveform(random: Generator, kind: int, length: int) -> Array:
    """Vowels, hisses and pauses over a little noise, from -1 to 1."""
    low, high, syllable, hisses = _VOICES[kind]
    pitch, hertz = random.uniform(low, high), np.fft.rfftfreq(syllable, 1 / SAMPLE_RATE)
    parts = []
    for _ in range(length // syllable + 2):
        if random.random() < hisses:
            source, resonances, widths = random.normal(0, 0.03, syllable), random.uniform(2500, 7000, 2), 800
        else:
            glide = np.linspace(random.uniform(0.85, 1.15), random.uniform(0.85, 1.15), syllable)
            cycles = np.cumsum(pitch * glide) / SAMPLE_RATE
            source = np.diff(np.floor(cycles), prepend=0)
            resonances, widths = random.uniform([300, 900, 2300], [850, 2200, 3200]), 60
        response = (1 / (1 + 1j * (hertz[:, None] - resonances) / widths) * 500 / (500 + resonances)).sum(1)
        part = np.fft.irfft(np.fft.rfft(source) * response * (hertz > 50), syllable) * np.hanning(syllable) ** 0.5
        parts.append(part * random.uniform(0.3, 1) * (random.random() < 0.85))
    sound = np.concatenate(parts)
    sound *= random.uniform(0.1, 0.9) / (np.abs(sound).max() or 1)
    start = random.integers(syllable)
    return np.clip(sound[start : start + length] + random.normal(0, 10 ** random.uniform(-3.5, -2), length), -1, 1)


def spectrogram(random: Generator, kind: int, bands: int, frames: int) -> Array:
    """The logarithm of the power in mel bands, from about -1 to 1. The bands come first."""
    spoken = max(1, round(frames * random.uniform(0.3, 1))) if frames > 1000 else frames  # a long window is padded
    sound = waveform(random, kind, spoken * _HOP + _WINDOW)
    windows = np.lib.stride_tricks.sliding_window_view(sound, _WINDOW)[::_HOP][:spoken]
    power = np.abs(np.fft.rfft(windows * np.hanning(_WINDOW))) ** 2
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / SAMPLE_RATE) / 700)
    filters = np.maximum(1 - np.abs(mels / mels[-1] * (bands + 1) - np.arange(1, bands + 1)[:, None]), 1e-9)
    filters /= 40 * filters.sum(1, keepdims=True)
    levels = np.log10(np.pad(np.einsum("bf,tf->bt", filters, power), [(0, 0), (0, frames - spoken)]) + 1e-10)
    return np.asarray(np.maximum(levels, levels.max() - _DECADES) / 4 + 1)


def features(random: Generator, kind: int, shape: tuple[int, ...]) -> Array:
    """Of deviation about 1: normal, with heavy tails, or uniform."""
    if kind == 0:
        return np.asarray(random.standard_normal(shape))
    return np.asarray(random.laplace(0, 0.5**0.5, shape) if kind == 1 else random.uniform(-(3**0.5), 3**0.5, shape))
