"""Draw samples, once it is known what each input takes."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.options import Shapes
from graphopt.runtime.input_arrays import shape_to_fill
from graphopt.runtime.preprocessing import ImageInput, Preprocessing
from graphopt.runtime.process import Arrays
from graphopt.runtime.synthetic import signals
from graphopt.runtime.synthetic.adjustments import Adjustment
from graphopt.runtime.synthetic.feature_range import FeatureRange
from graphopt.runtime.synthetic.pictures import picture
from graphopt.runtime.synthetic.roles import Role, mel_axis
from graphopt.runtime.synthetic.tokens import Vocabulary
from graphopt.text import some_names

HELD_OUT = 8  # so many of a kind are enough to measure on
_STATE_DEVIATION = 0.3


@dataclass(frozen=True)
class SyntheticSamples:
    """Three kinds of samples with unlike statistics: 0 is to calibrate on, 1 to choose by, and 2 to measure on."""

    ports: Sequence[Port]
    roles: Mapping[str, Role]
    shapes: Shapes  # of the inputs that do not declare theirs
    scales: Mapping[str, Sequence[Preprocessing]]  # for each picture of floats, those to take in turn
    vocabularies: Mapping[str, Vocabulary]  # for each input of token ids
    adjustment: Adjustment = field(default_factory=Adjustment)
    short_shapes: Shapes | None = None  # for every other sample, since texts differ in length
    ranges: Mapping[str, FeatureRange] = field(default_factory=dict)  # of the features that are not near 0 and 1
    unknown_ranges: Sequence[str] = ()  # the inputs of features whose range the model does not show

    @property
    def is_range_known(self) -> bool:
        return not self.unknown_ranges

    @property
    def description(self) -> str:
        return f"made-up {self.contents}"

    @property
    def contents(self) -> str:
        phrases = dict.fromkeys(self._phrase(port) for port in self.ports if self.roles[port.name].is_data)
        # They may be the model's real data, such as ids that only a subgraph looks up.
        unknown = [port.name for port in self.ports if self.roles[port.name] == Role.INTEGERS]
        ones = [name for name in unknown if name not in self.adjustment.names]
        fixed = f", and ones for {some_names(ones)}" if ones else ""
        return f"{' and '.join(phrases) or 'inputs'}{self.adjustment.words}{fixed}"

    def of_kind(self, kind: int, count: int) -> list[Arrays]:
        """The same on every run. A longer list starts with the shorter one."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # each has its own seed
            return list(pool.map(partial(self.sample, kind), range(count)))

    def sample(self, kind: int, number: int) -> Arrays:
        if self.short_shapes and number % 2:
            return replace(self, shapes=self.short_shapes, short_shapes=None).sample(kind, number)
        sample = {}
        for place, port in enumerate(self.ports):
            random = np.random.default_rng([kind, number, place])
            values = np.asarray(self._values(port, random, kind, number))
            if port.name in self.ranges and not (number % 4 == 2 and self.ranges[port.name].is_faint):
                if self.roles[port.name] == Role.SPECTROGRAM:
                    values = (values - values.mean()) / (values.std() or 1)
                values = self.ranges[port.name].apply(values, random, kind)
            sample[port.name] = np.array(np.broadcast_to(values, self._shape(port)), port.dtype, order="C")
        return self.adjustment.of(sample)

    def at(self, shapes: Shapes) -> Arrays:
        """A sample to try these shapes with. The first has a state of zeros, which would show less."""
        return replace(self, shapes=shapes, short_shapes=None).sample(0, 1)

    def shortest(self) -> Arrays:
        return self.at(self.short_shapes or self.shapes)

    def _shape(self, port: Port) -> tuple[int, ...]:
        return shape_to_fill(port, self.shapes)

    def _values(self, port: Port, random: Generator, kind: int, number: int) -> ArrayLike:
        shape = self._shape(port)
        rows = range(math.prod(shape[:-1]))
        match self.roles[port.name]:
            case Role.PICTURE:
                return self._pictures(port, random, kind, number)
            case Role.TOKENS:
                vocabulary = self.vocabularies[port.name]
                return np.reshape([vocabulary.sentence(random, kind, shape[-1]) for _ in rows], shape)
            case Role.WAVEFORM:
                return np.reshape([signals.waveform(random, kind, shape[-1]) for _ in rows], shape)
            case Role.SPECTROGRAM if mel_axis(port.dims or shape) == -1:
                return signals.spectrogram(random, kind, shape[-1], shape[-2]).T
            case Role.SPECTROGRAM:
                return signals.spectrogram(random, kind, shape[-2], shape[-1])
            case Role.FEATURES if port.dtype == "float32":
                return signals.features(random, kind, shape)
            case Role.FEATURES:
                return random.integers(0, 256 if port.dtype == "uint8" else 128, shape)
            case Role.INDEXES:
                return random.integers(0, port.table_rows or 1, shape)
            case Role.POSITIONS:
                return np.arange(shape[-1]) % (port.table_rows or shape[-1])
            case Role.LENGTH:
                return self._length()
            case Role.STATE:  # every stream starts with zeros
                return signals.features(random, kind, shape) * _STATE_DEVIATION * (number % 4 > 0)
            case Role.SETTINGS:
                return random.uniform(0.5, 1.5, shape)
            case Role.SAMPLE_RATE:
                return signals.SAMPLE_RATE
            case Role.MASK if port.dtype == "float32" and len(shape) == 4:  # it is added to the attention's scores
                return 0
            case Role.TOKEN_TYPES | Role.PADDING:
                return 0
            case _:
                return 1

    def _pictures(self, port: Port, random: Generator, kind: int, number: int) -> Array:
        image = ImageInput.of(port, self._shape(port))
        twins = [other for other in self.ports if self._are_twins(port, other)]
        is_shifted = len(twins) > 1 and number // 2 % 2 == 0  # as stereo pairs and frames of a film are
        if is_shifted:
            random = np.random.default_rng([kind, number, self.ports.index(twins[0])])
        batch = [picture(random, kind, number, image.height, image.width) for _ in range(math.prod(image.leading))]
        pixels = np.reshape(batch, (*image.leading, image.height, image.width, 3))
        if is_shifted:
            pixels = np.roll(pixels, twins.index(port) * (1 + image.width // 64), -2)
        if image.channels == 1:
            pixels = pixels.mean(-1, keepdims=True)
        elif image.channels == 4:
            pixels = np.concatenate([pixels, np.full_like(pixels[..., :1], 255)], -1)
        signed = Preprocessing(mean=(128,) if port.dtype == "int8" else (0,))
        scales = self.scales.get(port.name, [signed])
        # The fourth sample of every four is writing, which must not always get the same range.
        return scales[(number + number // 4) % len(scales)].apply(pixels, image)

    def _are_twins(self, port: Port, other: Port) -> bool:
        return self.roles[other.name] == Role.PICTURE and self._shape(other) == self._shape(port)

    def _length(self) -> int:
        """That of the sequence that the model works on."""
        for port in self.ports:
            if self.roles[port.name].is_data and (shape := self._shape(port)):
                open_sizes = [size for size, declared in zip(shape, port.dims or (), strict=False) if declared <= 0]
                return max(open_sizes, default=shape[min(1, len(shape) - 1)])
        return 1

    def _phrase(self, port: Port) -> str:
        role, shape = self.roles[port.name], self._shape(port)
        if role != Role.PICTURE:
            if port.name in self.unknown_ranges and not self.adjustment.is_of_range:
                return f"{role.value} of unknown range"
            return f"{role.value}{' in the range that the first layer shows' * (port.name in self.ranges)}"
        image, scales = ImageInput.of(port, shape), self.scales.get(port.name)
        phrase = f"pictures of {image.width}x{image.height}"
        if scales is None or self.adjustment.is_of_range:
            return phrase
        ends = [((np.array([[0], [255]]) - scale.mean) / scale.std).mean(1) for scale in scales]
        return f"{phrase} " + " and ".join(f"from {low:.3g} to {high:.3g}" for low, high in ends)
